// The lab as the guest builds it: with the API server outside, and at first with no netfilter.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadAll } from 'js-yaml';
import { ApiClient, Lab, PROJECT_ROOT, writeKubeconfig } from '../../lab/index.ts';
import { joinDirectly } from '../../lab/networks/style.ts';
import { LabNode } from '../../lab/node.ts';

const CA = '/run/shared/ca.crt';
const { API_PORT, BUNDLES, ADMIN_TOKEN, PROXY_TOKEN } = process.env;

/** Two routed nodes. The lab's own would have a masquerade rule, which loads nf_conntrack. */
export async function startGuestLab() {
  const source = {
    port: API_PORT,
    api: new ApiClient(`https://127.0.0.1:${API_PORT}`, readFileSync(CA, 'utf8'), ADMIN_TOKEN),
    kubeconfig: (server) => writeKubeconfig(server, CA, PROXY_TOKEN),
  };
  const lab = await Lab.start({ nodes: 0, proxy: 'none', source });
  for (const number of [1, 2]) {
    const node = await LabNode.start(`node${number}`, number, lab.router, lab.source);
    node.holdfast.program = [
      ...withShippedCapabilities(),
      process.execPath,
      join(BUNDLES, 'holdfast.js'),
    ];
    lab.nodes.push(node);
  }
  const [node1, node2] = lab.nodes;
  await Promise.all([joinDirectly(node1, node2), joinDirectly(node2, node1)]);
  return lab;
}

function withShippedCapabilities() {
  const manifest = loadAll(readFileSync(join(PROJECT_ROOT, 'deploy/holdfast.yaml'), 'utf8'));
  const [agent] = manifest.find((each) => each?.kind === 'DaemonSet').spec.template.spec.containers;
  const kept = agent.securityContext.capabilities.add.map((name) => `+${name.toLowerCase()}`);
  return ['setpriv', `--bounding-set=-all,${kept}`];
}
