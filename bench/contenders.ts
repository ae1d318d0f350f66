import type { ProxyKind } from '../test/lab/proxies/proxy.ts';

export const CONTENDERS = {
  none: { label: 'No proxy', proxy: 'none', flags: [] },
  iptables: { label: 'kube-proxy iptables', proxy: 'iptables', flags: [] },
  nftables: { label: 'kube-proxy nftables', proxy: 'nftables', flags: [] },
  holdfast: { label: 'Holdfast', proxy: 'holdfast', flags: [] },
  netfilter: { label: 'Holdfast, netfilter NAT', proxy: 'holdfast', flags: ['--nat=netfilter'] },
  stack: {
    label: 'Netfilter NAT, no fast path',
    proxy: 'holdfast',
    flags: ['--nat=netfilter', '--short-cut=off'],
  },
  xdp: { label: 'Holdfast, XDP', proxy: 'holdfast', flags: ['--xdp=native'] },
} as const satisfies Record<string, { label: string; proxy: ProxyKind; flags: readonly string[] }>;

export type Contender = keyof typeof CONTENDERS;
