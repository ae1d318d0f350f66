import { once } from 'node:events';
import { period } from '../../config/values.ts';
import { inspectEndpoint } from '../../diagnose/namespaces.ts';
import { withTap } from '../../diagnose/tap.ts';
import { HoldfastError } from '../../errors.ts';
import { defineCommand } from '../command.ts';
import { untilStopped } from '../hang-up.ts';
import { print, toJson } from '../output.ts';
import { parseSocketAddress, PROBE_FLAGS, PROTOCOLS, watchSections } from '../probe.ts';
import { printSections } from '../report.ts';

export default defineCommand({
  flags: {
    for: { type: period, default: 60_000, help: 'Stop after this long' },
    ...PROBE_FLAGS,
  },
  args: [{ name: 'ADDR:PORT', optional: true, repeated: true }],
  details: `Says that it is watching, and waits for a line of input. It then lists the devices of this node that
the probe crossed, and what is listening at each of the endpoints given.

Example:
  holdfast probe watch --token 123456789 10.244.2.5:8080`,

  async run({ flags, args }) {
    if (flags.token === undefined) throw new HoldfastError('usage', '--token is needed');
    const given = args.map(parseSocketAddress);
    const [, sightings] = await withTap(flags.token, async () => {
      await print(flags.json ? toJson({ watching: true }) : 'Watching. Press Enter to end.');
      await Promise.race([
        once(process.stdin, 'data'),
        once(untilStopped(flags.for), 'abort'),
        once(process.stdin, 'end'),
      ]);
      process.stdin.destroy();
    });
    const endpoints = given.map((endpoint) =>
      inspectEndpoint(endpoint, PROTOCOLS[flags.proto], flags['netns-dir']),
    );
    const report = { sightings, endpoints };
    await (flags.json ? print(toJson(report)) : printSections(watchSections(report)));
  },
});
