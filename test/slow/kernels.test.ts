// Runs the guests in vm/ on Debian's own kernels, which are older than the machine's, have modules
// that it may lack, and can be booted with any option.
import './vm/arm64-kernel.ts';
import './vm/kernels.ts';
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { runInMachine } from './vm/machine.ts';

/** Two more virtio cards, on one hub. */
const WIRED_CARDS = [1, 2].flatMap((nth) => [
  ...['-netdev', `hubport,id=wire${nth},hubid=1`],
  ...['-device', `virtio-net-pci,netdev=wire${nth},mac=02:f3:00:00:00:0${nth},addr=0x1${nth}`],
]);

const MACHINES = [
  { guest: 'guest', series: '6.1', hasApi: true },
  { guest: 'guest', series: '6.12', hasApi: true },
  { guest: 'dsr', series: '6.1', hasApi: true },
  { guest: 'fast-path', series: '6.1', hasApi: true, devices: WIRED_CARDS },
  { guest: 'fast-path', series: '6.12', hasApi: true, devices: WIRED_CARDS },
  { guest: 'ipvs', series: '6.12', hasApi: true },
  { guest: 'hardened', series: '6.1', boot: 'ipv6.disable=1 lockdown=confidentiality' },
  { guest: 'arm64', series: 'arm64' },
];

describe('under QEMU', { concurrency: 2 }, () => {
  for (const machine of MACHINES) {
    test(`${machine.guest}.ts on ${machine.series}`, async (t) => {
      const { status, report, console } = await runInMachine(machine);
      assert.equal(status, '0', `${report}\n${console}`);
      assert.match(report, /^# pass [1-9]/m);
      assert.doesNotMatch(console, /BUG:|Oops|WARNING: CPU/);
      for (const [, name] of report.matchAll(/^ok \d+ - (.*)/gm)) t.diagnostic(name);
    });
  }
});
