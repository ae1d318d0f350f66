// The hosts and Services that the guest's tests share. Only the first node has a proxy.
import assert from 'node:assert/strict';
import { disableOffloads, FAMILIES, run } from '../../lab/index.ts';
import { checkEach } from '../../lab/packets/ways.ts';
import { startGuestLab } from './guest-lab.ts';
import * as ways from './ways.ts';

export { hold, SLOWLY } from './ways.ts';
export const { SERIES } = process.env;

export const lab = await startGuestLab();
export const [node1, node2] = lab.nodes;
export const pod1 = await lab.addPod('pod1', node1);
export const pod2 = await lab.addPod('pod2', node2);
export const outsider = await lab.addOutsider('outsider', node1);
// XDP leaves a packet whose checksum is unfinished to tc.
await disableOffloads([outsider, 'eth0']);
await node1.holdfast.start(['--take-over=off', '--nat=bpf']);
export const [far, near] = await Promise.all([
  lab.expose('far', { backends: [pod2] }),
  lab.expose('near', { backends: [pod1] }),
]);

/** From the log, since the status API needs WebAssembly, which the guest's `--jitless` takes away. */
export function natStatus() {
  const choices = node1.holdfast.output().matchAll(/Chose the NAT mode mode=(\w+)/g);
  return { mode: [...choices].at(-1)[1] };
}

export const waysVia = (node, pod, service) => ways.waysVia(node, pod, service, outsider);

const socat = (address) => (address.includes(':') ? ['6', `[${address}]`] : ['4', address]);
let sctpService;

async function serveSctp() {
  await run(['modprobe', 'sctp']);
  const ports = [{ name: 'sctp', protocol: 'SCTP', port: 2905, nodePort: 32_000 }];
  const service = await lab.expose('sctp', { backends: [pod2], ports, targetPort: 9000 });
  for (const family of FAMILIES) {
    const [version, address] = socat(pod2.address[family]);
    const listen = `SCTP${version}-LISTEN:9000,bind=${address},fork`;
    await pod2.spawn(['socat', '-d', '-d', listen, 'PIPE']).waitForOutput(/listening on/);
  }

  return service;
}

/** Real associations from a pod, the node and outside, in both families. */
export async function checkSctp() {
  const service = await (sctpService ??= serveSctp());
  const cases = FAMILIES.flatMap((family) =>
    [
      [pod1, service.clusterIPs[family], 2905],
      [node1, service.clusterIPs[family], 2905],
      [outsider, node1.address[family], 32_000],
    ].map(([host, to, port]) => ({ name: `${host.name} to ${to}`, host, family, to, port })),
  );
  // Several packets' worth. The echo ends the client; SCTP cannot close one direction alone.
  const input = 'x'.repeat(4000);
  await checkEach(cases, async ({ host, family, to, port }) => {
    const [version, address] = socat(to);
    // An association announces every address that it is bound to, and NAT cannot follow that.
    const bind = `bind=${socat(host.address[family])[1]}`;
    const connect = `SCTP${version}-CONNECT:${address}:${port},${bind},connect-timeout=120`;
    const command = ['socat', '-T120', 'STDIO,ignoreeof', `${connect},readbytes=${input.length}`];
    assert.equal(await host.run(command, { input }), input);
  });
  for (const host of [pod1, pod2, node1, outsider]) {
    assert.match(await host.run(['cat', '/proc/net/sctp/snmp']), /SctpChecksumErrors\s+0\n/);
  }
}
