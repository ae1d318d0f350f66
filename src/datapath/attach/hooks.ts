// Which program belongs where.
import type { AgentConfig } from '../../config/agent-config.ts';
import type { Interface, Network } from './network.ts';

/** From `enum bpf_attach_type`. The program for each is named `sock_` and then the call. */
export const SOCKET_CALLS = {
  ops: 3,
  recvmsg4: 19,
  recvmsg6: 20,
  getpeername4: 29,
  getpeername6: 30,
  sendmsg4: 14,
  sendmsg6: 15,
  connect4: 10,
  connect6: 11,
} as const;

/** For devices with no Ethernet header. They take half of the verifier's time, and few nodes have one. */
export const RAW_PROGRAMS = ['tc_ingress_raw', 'tc_egress_raw'];

/** A place for one program. `target` is an ifindex, or a cgroup's id. */
export type Place = { readonly target: number } & (
  | { readonly mechanism: 'tcx' | 'clsact'; readonly point: 'ingress' | 'egress' }
  | { readonly mechanism: 'xdp'; readonly point: 'native' | 'generic' }
  | { readonly mechanism: 'cgroup'; readonly point: keyof typeof SOCKET_CALLS }
);

export type Hook = Place & {
  readonly program: string;
  /** The device's name, or the cgroup's path. */
  readonly targetName: string;
};

export interface HookOptions {
  readonly tc: 'tcx' | 'clsact';
  readonly xdp: AgentConfig['xdp'];
  readonly cgroup: { readonly id: number; readonly path: string };
}

/** In the order to attach them: whatever undoes a translation comes before whatever makes one. */
export function planHooks(network: Network, { tc, xdp, cgroup }: HookOptions): Hook[] {
  const edges = network.interfaces.filter((device) => network.isEdge(device));
  const on = ({ index, name }: Interface): Pick<Hook, 'target' | 'targetName'> => ({
    target: index,
    targetName: name,
  });
  const tcHook = (device: Interface, point: 'ingress' | 'egress'): Hook => ({
    mechanism: tc,
    point,
    program:
      device.framing === 'loopback' && point === 'ingress'
        ? 'tc_loopback'
        : `tc_${point}${device.framing === 'raw' ? '_raw' : ''}`,
    ...on(device),
  });

  const hooks = [
    ...edges.map((device) => tcHook(device, 'egress')),
    ...edges.map((device) => tcHook(device, 'ingress')),
  ];
  if (xdp !== 'off') {
    for (const device of edges.filter((each) => network.isUplink(each))) {
      hooks.push({ mechanism: 'xdp', point: xdp, program: 'xdp_ingress', ...on(device) });
    }
  }
  for (const point of Object.keys(SOCKET_CALLS) as (keyof typeof SOCKET_CALLS)[]) {
    const program = `sock_${point}`;
    hooks.push({ mechanism: 'cgroup', point, program, target: cgroup.id, targetName: cgroup.path });
  }
  return hooks;
}

/** The name of the place's pin. */
export function nameOfPlace({ mechanism, point, target }: Place): string {
  return `${mechanism}-${point}-${target}`;
}

export function parsePlace(name: string): Place | undefined {
  const [, mechanism, point, target] = /^(tcx|clsact|xdp|cgroup)-(\w+)-(\d+)$/.exec(name) ?? [];
  return mechanism ? ({ mechanism, point, target: Number(target) } as Place) : undefined;
}
