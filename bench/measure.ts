import type { ProxyKind } from '../test/lab/proxies/proxy.ts';

export interface Contender {
  readonly name: string;
  readonly proxy: ProxyKind;
  readonly flags: readonly string[];
}

export const CONTENDERS: readonly Contender[] = [
  { name: 'kube-proxy-iptables', proxy: 'iptables', flags: [] },
  { name: 'kube-proxy-nftables', proxy: 'nftables', flags: [] },
  { name: 'holdfast', proxy: 'holdfast', flags: [] },
  { name: 'holdfast-xdp', proxy: 'holdfast', flags: ['--xdp=native'] },
];

/** One cost to compare among the proxies. Less is better. */
export interface Measure {
  readonly title: string;
  readonly unit: string;
  readonly method: string;
  start(): Promise<Sampler>;
}

export interface Sampler {
  beginRound(): Promise<void>;
  /** Throws rather than report a figure for work that was not done. */
  sample(contender: Contender): Promise<number>;
  stop(): Promise<void>;
}
