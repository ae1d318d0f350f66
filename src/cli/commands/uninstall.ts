import { boolean, duration } from '../../config/values.ts';
import { counted } from '../../counted.ts';
import { handBack } from '../../migrate/hand-back.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { print, printJson, warn } from '../output.ts';

export default defineCommand({
  flags: {
    'drain-timeout': {
      type: duration,
      default: 300_000,
      help: 'How long open connections have to end before they are cut',
    },
    force: { type: boolean, default: false, help: 'Go ahead although kube-proxy is not serving' },
    ...JSON_FLAG,
  },
  details: `Start kube-proxy and stop the agent first. New connections are left to kube-proxy at once. When the
ones that Holdfast carries have ended, its programs, maps and routes are removed.

It is safe to interrupt: run it again to finish, or start the agent to go back to Holdfast.`,

  async run({ flags }) {
    const result = await handBack({
      bpfRoot: flags['bpf-root'],
      force: flags.force,
      drainTimeoutMs: flags['drain-timeout'],
      onProgress: warn,
    });
    if (flags.json) return printJson(result);
    if (!result.removed) return print(`Nothing of Holdfast's is pinned in ${flags['bpf-root']}.`);
    const cut = result.connectionsCut
      ? `, cutting ${counted(result.connectionsCut, 'connection')}`
      : '';
    await print(`Removed Holdfast from this node${cut}.`);
  },
});
