import { openAttachments } from '../../datapath/attach/attachment.ts';
import { requireThisNetns } from '../../datapath/loader/generation.ts';
import { PinnedDatapath } from '../../datapath/loader/pinned.ts';
import { listInterfaces } from '../../datapath/netlink/interfaces.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { printRows } from '../output.ts';

export default defineCommand({
  flags: JSON_FLAG,
  details: `Asks the kernel what each of Holdfast's links and tc filters runs, so it works while the agent is
down. Exits with 1 unless every STATE is "attached":
  detached   it runs nothing; its device may be gone
  outdated   it runs a program that is not the pinned one, as in mid-upgrade
A running agent repairs both within seconds.`,

  async run({ flags }) {
    const pinned = new PinnedDatapath(flags['bpf-root']);
    requireThisNetns(pinned.folder, pinned.manifest);
    const { programs } = pinned.manifest;
    const programNames = new Map(programs.map((name) => [pinned.programInfo(name).id, name]));
    const deviceNames = new Map((await listInterfaces()).map(({ index, name }) => [index, name]));

    const rows = [];
    for (const attachment of pinned.read(() => openAttachments(pinned.folder))) {
      const { mechanism, point, target } = attachment.place;
      const programId = await attachment.runningProgram();
      const program = programId === undefined ? undefined : programNames.get(programId);
      const state = program ? 'attached' : programId === undefined ? 'detached' : 'outdated';
      const place =
        mechanism === 'cgroup'
          ? { cgroupId: target }
          : { ifindex: target, device: deviceNames.get(target) };
      rows.push({ mechanism, point, ...place, program, programId, state });
    }
    rows.sort((a, b) => (a.ifindex ?? 0) - (b.ifindex ?? 0));

    await printRows(
      rows,
      {
        TARGET: (row) =>
          row.ifindex ? `${row.device ?? '?'}(${row.ifindex})` : `cgroup(${row.cgroupId ?? 0})`,
        TYPE: (row) => row.mechanism,
        POINT: (row) => row.point,
        PROGRAM: (row) => row.program,
        'PROG-ID': (row) => row.programId,
        STATE: ({ state }) => (state === 'attached' ? state : { text: state, style: 'red' }),
      },
      flags,
    );
    if (rows.some(({ state }) => state !== 'attached')) process.exitCode = 1;
  },
});
