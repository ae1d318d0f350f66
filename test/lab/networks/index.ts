import { awsVpc } from '../cnis/aws.ts';
import { calico } from '../cnis/calico.ts';
import { flannel } from '../cnis/flannel.ts';
import { k3s } from '../cnis/k3s.ts';
import { gke, kindnet } from '../cnis/masquerade-agent.ts';
import { bridged } from './bridge.ts';
import { cniPlugin } from './cni.ts';
import { routed } from './routed.ts';
import { tun } from './tun.ts';
import { twoUplinks } from './two-uplinks.ts';
import { vxlan } from './vxlan.ts';

/** One for each kind of device and route, with the fewest rules that make it work. */
const PLAIN = {
  routed,
  bridge: bridged({ netfilter: true }),
  'bridge-no-netfilter': bridged({ netfilter: false }),
  vxlan,
  'two-uplinks': twoUplinks,
  tun,
  'cni-ptp': cniPlugin('ptp'),
  'cni-bridge': cniPlugin('bridge'),
};

/** The devices, routes, rules and filters that a real CNI leaves on a node. */
const CNIS = {
  calico: calico('none'),
  'calico-vxlan': calico('vxlan'),
  'aws-vpc': awsVpc,
  flannel,
  k3s,
  kindnet,
  gke,
};

export const NETWORK_STYLES = { ...PLAIN, ...CNIS };

export type Network = keyof typeof NETWORK_STYLES;
export const NETWORKS = Object.keys(NETWORK_STYLES) as Network[];
export const PLAIN_NETWORKS = Object.keys(PLAIN) as Network[];
