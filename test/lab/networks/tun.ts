import { both, CLUSTER_CIDRS, hostIn } from '../addresses.ts';
import { addAddresses } from '../links.ts';
import { attachRouted } from './routed.ts';
import { masqueradePods, type NetworkStyle } from './style.ts';

const MTU = 1420;
const BASE_PORT = 51_800;

/** As WireGuard: nodes are joined by devices with no Ethernet header. socat carries the packets. */
export const tun: NetworkStyle = {
  setUp: (node) => masqueradePods(node, [CLUSTER_CIDRS]),

  async join(node, peer) {
    const device = `tun${peer.number}`;
    await node.ip(
      `tuntap add ${device} mode tun`,
      `link set ${device} mtu ${MTU} txqueuelen 10000 up`,
      ...addAddresses(device, hostIn(node.podCidrs, 1)),
      ...both(peer.podCidrs).map((cidr) => `route add ${cidr} dev ${device}`),
    );
    const [near, far] = [BASE_PORT + peer.number, BASE_PORT + node.number];
    const relay = node.spawn([
      'socat',
      `UDP4-DATAGRAM:${peer.address.IPv4}:${far},bind=:${near},rcvbuf=4000000`,
      `TUN,tun-name=${device},iff-no-pi`,
    ]);
    await relay.waitFor('to open its device', async () =>
      (await node.ip(`link show ${device}`)).includes('state UP'),
    );
  },

  attach: (pod) => attachRouted(pod, MTU),
};
