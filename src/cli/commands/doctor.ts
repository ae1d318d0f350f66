import { AGENT_FLAGS } from '../../config/agent-flags.ts';
import { loadConfigLikeAgent } from '../../config/load.ts';
import { path } from '../../config/values.ts';
import { writeBundle } from '../../doctor/bundle.ts';
import { examine, type Result } from '../../doctor/examine.ts';
import { printable } from '../../printable.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { wrap } from '../help.ts';
import { paint, print, printJson, type Style, warn } from '../output.ts';

const STYLES: Readonly<Record<Result['status'], Style>> = {
  ok: 'green',
  warn: 'yellow',
  fail: 'red',
  skip: 'dim',
};
const WIDTH = 100;

const group = "The agent's flags";

export default defineCommand({
  flags: {
    bundle: {
      type: path('FILE'),
      help: 'Also write a support archive, a .tar.gz with no credentials in it',
    },
    ...JSON_FLAG,
    config: { ...AGENT_FLAGS.config, group, help: 'A KubeProxyConfiguration' },
    'pod-config': { ...AGENT_FLAGS['pod-config'], group },
    kubeconfig: { ...AGENT_FLAGS.kubeconfig, group },
    master: { ...AGENT_FLAGS.master, group },
    'hostname-override': { ...AGENT_FLAGS['hostname-override'], group },
    manifests: { ...AGENT_FLAGS.manifests, group },
    nat: { ...AGENT_FLAGS.nat, group },
    'cgroup-root': { ...AGENT_FLAGS['cgroup-root'], group },
  },
  details: `Changes nothing on the node. Exits with 1 if a check fails; warnings do not count.

Example:
  holdfast doctor --kubeconfig /etc/kubernetes/kubelet.conf --bundle node1.tar.gz`,

  async run({ flags, given }) {
    const { config } = await loadConfigLikeAgent(given, flags);
    const results = await examine(config);
    await (flags.json ? printJson(results) : print(format(results)));
    if (results.some(({ status }) => status === 'fail')) process.exitCode = 1;

    if (flags.bundle === undefined) return;
    await writeBundle(flags.bundle, results, config);
    warn(`wrote ${flags.bundle}. It holds this node's addresses, firewall rules and Service names`);
  },
});

function format(results: readonly Result[]): string {
  const nameWidth = Math.max(...results.map(({ check }) => check.length));
  const margin = ' '.repeat('warn  '.length + nameWidth + 2);
  const lines = results.map((result) => {
    const paragraphs =
      result.status === 'ok' ? [result.detail] : [result.detail, `fix: ${result.fix}`];
    const text = paragraphs.flatMap((each) => wrap(printable(each), WIDTH - margin.length));
    const status = paint(STYLES[result.status], result.status.padEnd('warn'.length));
    return `${status}  ${result.check.padEnd(nameWidth)}  ${text.join(`\n${margin}`)}`;
  });
  return lines.join('\n');
}
