// kube-proxy's settings: each one's flag, its field in the configuration file, and its default.
import type { Flag, FlagValues } from './flags.ts';
import { cidrPerFamily, featureGates, listenAddress } from './kube-proxy-values.ts';
import { nodePortSelector } from './node-port-addresses.ts';
import {
  boolean,
  cidr,
  decimal,
  duration,
  integer,
  ipAddress,
  listOf,
  oneOf,
  orEmpty,
  period,
  text,
  type ValueType,
} from './values.ts';

export interface Setting<T = unknown> extends Flag<T> {
  readonly default: T;
  /** The dotted path in a KubeProxyConfiguration. */
  readonly field: string;
  /** In a file, zero normally stands for the default. For this field only null does. */
  readonly keepsZero?: boolean;
  /** Accepted, and has no effect. */
  readonly ignored?: boolean;
}

export const HEALTHZ_PORT = 10256;
export const METRICS_PORT = 10249;

const SECOND = 1000;
const HOUR = 3600 * SECOND;

function honoured<T>(
  field: string,
  type: ValueType<T>,
  initial: NoInfer<T>,
  help: string,
): Setting<T> {
  return { field, type, default: initial, help, group: "kube-proxy's flags" };
}

function nullable<T>(...setting: Parameters<typeof honoured<T>>): Setting<T> {
  return { ...honoured(...setting), keepsZero: true };
}

function ignored<T>(field: string, type: ValueType<T>, initial: NoInfer<T>): Setting<T> {
  return { field, type, default: initial, help: '', hidden: true, ignored: true };
}

// prettier-ignore
export const SETTINGS = {
  'kubeconfig': honoured('clientConnection.kubeconfig', text('FILE'), '',
    "Credentials for the API server; without it, the pod's service account"),
  'kube-api-qps': honoured('clientConnection.qps', decimal, 5,
    'Requests a second to the API server'),
  'kube-api-burst': honoured('clientConnection.burst', integer(0), 10,
    'Requests allowed in a burst'),
  'hostname-override': honoured('hostnameOverride', text('NAME'), '',
    "This Node's name, if it is not the host name"),
  'bind-address': honoured('bindAddress', ipAddress, '0.0.0.0',
    "Overrides the Node's primary IP; nothing is bound to it"),
  'healthz-bind-address': honoured('healthzBindAddress', orEmpty(listenAddress(HEALTHZ_PORT)),
    { address: '0.0.0.0', port: HEALTHZ_PORT },
    'Where /healthz, /livez and /readyz are served; empty for nowhere'),
  'metrics-bind-address': honoured('metricsBindAddress', orEmpty(listenAddress(METRICS_PORT)),
    { address: '127.0.0.1', port: METRICS_PORT },
    'Where /metrics is served; empty for nowhere'),
  'bind-address-hard-fail': honoured('bindAddressHardFail', boolean, false,
    'Exit, rather than wait, when one of those two cannot be bound'),
  'proxy-mode': honoured('mode', orEmpty(oneOf('iptables', 'ipvs', 'nftables')), 'iptables',
    'The kube-proxy mode whose defaults apply'),
  'cluster-cidr': honoured('clusterCIDR', cidrPerFamily, [],
    "The pods' address range, in each family"),
  'detect-local-mode': honoured('detectLocalMode',
    orEmpty(oneOf('ClusterCIDR', 'NodeCIDR', 'BridgeInterface', 'InterfaceNamePrefix')), 'ClusterCIDR',
    "How a pod's traffic is told from other traffic"),
  'pod-bridge-interface': honoured('detectLocal.bridgeInterface', text('NAME'), '',
    "The pods' bridge, for BridgeInterface"),
  'pod-interface-name-prefix': honoured('detectLocal.interfaceNamePrefix', text('PREFIX'), '',
    "How the names of the pods' devices begin, for InterfaceNamePrefix"),
  'nodeport-addresses': honoured('nodePortAddresses', listOf(nodePortSelector), [],
    'The local addresses that serve NodePorts (default all; primary in nftables mode)'),
  'iptables-localhost-nodeports': nullable('iptables.localhostNodePorts', boolean, true,
    'Serve NodePorts on 127.0.0.0/8, in iptables mode'),
  'masquerade-all': honoured('iptables.masqueradeAll', boolean, false,
    'Rewrite the source of all traffic to ClusterIPs'),
  'iptables-masquerade-bit': nullable('iptables.masqueradeBit', integer(0, 31), 14,
    'The bit of the packet mark that netfilter NAT sets on what it will masquerade'),
  'iptables-sync-period': honoured('iptables.syncPeriod', period, 30 * SECOND,
    'A change left unapplied for twice this long makes the agent unhealthy'),
  'ipvs-sync-period': honoured('ipvs.syncPeriod', period, 30 * SECOND,
    'The same, in ipvs mode'),
  'ipvs-exclude-cidrs': honoured('ipvs.excludeCIDRs', listOf(cidr), [],
    'IPVS virtual servers that the take-over leaves alone'),
  'conntrack-max-per-core': nullable('conntrack.maxPerCore', integer(0), 32768,
    "The kernel's conntrack entries for each CPU; 0 leaves the limit alone"),
  'conntrack-min': nullable('conntrack.min', integer(0), 131072,
    "The least that the kernel's conntrack limit is set to"),
  'conntrack-tcp-timeout-established': nullable('conntrack.tcpEstablishedTimeout', duration, 24 * HOUR,
    'Idle limit of an established TCP connection'),
  'conntrack-tcp-timeout-close-wait': nullable('conntrack.tcpCloseWaitTimeout', duration, HOUR,
    'Idle limit of a half-closed TCP connection'),
  'conntrack-udp-timeout': honoured('conntrack.udpTimeout', duration, 0,
    'Idle limit of an unanswered UDP flow'),
  'conntrack-udp-timeout-stream': honoured('conntrack.udpStreamTimeout', duration, 0,
    'Idle limit of an answered UDP flow'),
  'conntrack-tcp-be-liberal': honoured('conntrack.tcpBeLiberal', boolean, false,
    "Relax the kernel's tracking of TCP windows"),
  'ipvs-scheduler': honoured('ipvs.scheduler', text('NAME'), '',
    'In ipvs mode, stands for --algorithm: rr (default), wrr, lc, wlc, sh or mh'),
  'oom-score-adj': nullable('oomScoreAdj', integer(-1000, 1000), -999,
    "The agent's oom_score_adj"),
  'feature-gates': honoured('featureGates', featureGates, {},
    'AllowServiceExternalIPs and PreferSameTrafficDistribution have an effect; others are logged'),
  'logging-format': honoured('logging.format', oneOf('text', 'json'), 'text',
    'The format of the log'),
  'v': { short: 'v', ...honoured('logging.verbosity', integer(0), 0,
    'Verbosity: 3 adds debug messages and 5 trace messages') },

  'kube-api-content-type': ignored('clientConnection.contentType', text('TYPE'),
    'application/vnd.kubernetes.protobuf'),
  'config-sync-period': ignored('configSyncPeriod', period, 900 * SECOND),
  'iptables-min-sync-period': ignored('iptables.minSyncPeriod', duration, SECOND),
  'ipvs-min-sync-period': ignored('ipvs.minSyncPeriod', duration, SECOND),
  'ipvs-strict-arp': ignored('ipvs.strictARP', boolean, false),
  'ipvs-tcp-timeout': ignored('ipvs.tcpTimeout', duration, 0),
  'ipvs-tcpfin-timeout': ignored('ipvs.tcpFinTimeout', duration, 0),
  'ipvs-udp-timeout': ignored('ipvs.udpTimeout', duration, 0),
  'profiling': ignored('enableProfiling', boolean, false),
  'show-hidden-metrics-for-version': ignored('showHiddenMetricsForVersion', text('VERSION'), ''),
} as const satisfies Record<string, Setting>;

export type Settings = FlagValues<typeof SETTINGS>;
export type SettingName = keyof typeof SETTINGS;

export const SETTING_ENTRIES = Object.entries(SETTINGS) as [SettingName, Setting][];

/** In nftables mode, the section `nftables` supplies what `iptables` otherwise would. */
export function fieldInMode({ field }: Setting, mode: unknown): string {
  return mode === 'nftables' ? field.replace(/^iptables\.(?!localhost)/, 'nftables.') : field;
}

/** Fields that have no flag of the same form, and no meaning here. */
export const IGNORED_FIELDS = [
  'clientConnection.acceptContentTypes',
  'logging.flushFrequency',
  'logging.options',
  'logging.vmodule',
  'portRange',
  'windowsRunAsService',
  'winkernel',
];
