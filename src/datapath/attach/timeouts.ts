// The flow table's timeouts are conntrack's: those of the configuration, or else of the node.
import { readFileSync } from 'node:fs';
import type { FlowTimeouts } from '../../config/agent-config.ts';
import type { TcpTimeouts } from '../maps/layout.gen.ts';

export type Timeouts = FlowTimeouts & TcpTimeouts;

/** Each one's sysctl, and the kernel's default, for a node that has no conntrack. */
const SYSCTLS: Readonly<Record<keyof Timeouts, readonly [string, number]>> = {
  tcpEstablished: ['tcp_timeout_established', 432_000],
  tcpCloseWait: ['tcp_timeout_close_wait', 60],
  udp: ['udp_timeout', 30],
  udpStream: ['udp_timeout_stream', 120],
  synSent: ['tcp_timeout_syn_sent', 120],
  synRecv: ['tcp_timeout_syn_recv', 60],
  unacknowledged: ['tcp_timeout_unacknowledged', 300],
  finWait: ['tcp_timeout_fin_wait', 120],
  timeWait: ['tcp_timeout_time_wait', 120],
  close: ['tcp_timeout_close', 10],
};

/** In seconds. A zero in the configuration leaves that timeout to the node. */
export function readTimeouts(configured: Partial<Timeouts>): Timeouts {
  const entries = Object.entries(SYSCTLS).map(([name, [sysctl, fallback]]) => {
    const seconds = configured[name as keyof Timeouts] ?? 0;
    return [name, seconds > 0 ? seconds : (readSysctl(sysctl) ?? fallback)];
  });
  return Object.fromEntries(entries) as Timeouts;
}

function readSysctl(name: string): number | undefined {
  try {
    return Number(readFileSync(`/proc/sys/net/netfilter/nf_conntrack_${name}`, 'utf8'));
  } catch {
    return undefined;
  }
}
