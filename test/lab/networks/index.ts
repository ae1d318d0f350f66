import { bridged } from './bridge.ts';
import { cniPlugin } from './cni.ts';
import { routed } from './routed.ts';
import { tun } from './tun.ts';
import { twoUplinks } from './two-uplinks.ts';
import { vxlan } from './vxlan.ts';

export const NETWORK_STYLES = {
  routed,
  bridge: bridged({ netfilter: true }),
  'bridge-no-netfilter': bridged({ netfilter: false }),
  vxlan,
  'two-uplinks': twoUplinks,
  tun,
  'cni-ptp': cniPlugin('ptp'),
  'cni-bridge': cniPlugin('bridge'),
};

export type Network = keyof typeof NETWORK_STYLES;
export const NETWORKS = Object.keys(NETWORK_STYLES) as Network[];
