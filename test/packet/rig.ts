// The compiled programs, attached to nothing and run one packet at a time. The devices here only give
// them routes to look up.
import assert from 'node:assert/strict';

import { builtFile } from '../../src/datapath/bpf/addon.ts';
import { BpfObject, type LoadedObject } from '../../src/datapath/bpf/object.ts';
import type { Generation } from '../../src/datapath/loader/generation.ts';
import { loadGeneration } from '../../src/datapath/loader/load.ts';
import { clearFlowTable, importFlows } from '../../src/datapath/loader/maintenance.ts';
import { planUpgrade } from '../../src/datapath/loader/upgrade-plan.ts';
import { type Codec, encode, u32 } from '../../src/datapath/maps/codec.ts';
import * as layout from '../../src/datapath/maps/layout.gen.ts';
import { type Tables, tablesOf } from '../../src/datapath/maps/table.ts';
import { type Family, familyOf, type Protocol, PROTOCOL_NUMBERS } from '../../src/net/address.ts';
import { run } from '../lab/index.ts';
import { build, type End, type Segment } from './wire.ts';

export const UPLINK = 10;
export const POD_VETH = 20;
export const NODE_MAC = '020000000001';
export const ROUTER_MAC = '020000000002';
/** The MTU of the route to `far`. */
export const FAR_MTU = 1300;

export const HOSTS = {
  IPv4: {
    node: '192.0.2.1',
    router: '192.0.2.254',
    outsider: '198.51.100.7',
    pod: '10.244.1.5',
    near: '10.244.1.6',
    far: '10.244.2.6',
    service: '10.96.0.10',
    other: '10.96.0.11',
    any: '0.0.0.0',
  },
  IPv6: {
    node: '2001:db8:1::1',
    router: '2001:db8:1::fe',
    outsider: '2001:db8:2::7',
    pod: 'fd00:244:1::5',
    near: 'fd00:244:1::6',
    far: 'fd00:244:2::6',
    service: 'fd00:96::10',
    other: 'fd00:96::11',
    any: '::',
  },
};

const zeroed = <T>(codec: Codec<T>) => codec.read(Buffer.alloc(codec.size), 0);
const mac = (hex: string) => hex.replace(/(..)(?!$)/g, '$1:');
await run(['sysctl', '-qw', 'net.ipv4.ip_forward=1', 'net.ipv6.conf.all.forwarding=1']);
await run(['ip', '-batch', '-'], {
  input: [
    ...Object.entries({ uplink: UPLINK, pod: POD_VETH }).flatMap(([name, index]) => [
      `link add ${name} index ${index} address ${mac(NODE_MAC)} type veth peer ${name}-far index ${index + 1}`,
      `link set ${name}-far up`,
      `link set ${name} up`,
    ]),
    ...Object.values(HOSTS).flatMap(({ node, router, near, far }) => [
      `address add ${node}/${familyOf(node) === 'IPv4' ? '24' : '64 nodad'} dev uplink`,
      `neighbour add ${router} lladdr ${mac(ROUTER_MAC)} dev uplink`,
      `route add default via ${router}`,
      `route add ${far} via ${router} mtu lock ${FAR_MTU}`,
      `route add ${near} dev pod`,
    ]),
    '',
  ].join('\n'),
});

/** The words of `struct __sk_buff`. */
const SKB = { mark: 2, priority: 8, ingressIfindex: 9, ifindex: 10, gsoSize: 44 };
const CLIENT_KEY = 1;
const TC_VERDICTS = { '-1': 'next', 2: 'drop', 4: 'stolen', 7: 'redirect' };
const XDP_VERDICTS = { 1: 'drop', 2: 'next', 3: 'transmit', 4: 'redirect' };
const object = new BpfObject(builtFile('holdfast.bpf.o'));

export interface Result {
  verdict: string;
  packet: Buffer;
  /** The destination and source, in hex. */
  link: string;
  /** Zero at XDP. */
  priority: number;
  nanoseconds: number;
}

interface Context {
  /** The device that the packet came in by; 0 if the node made it. */
  from?: number;
  mark?: number;
  priority?: number;
  segmentSize?: number;
}

export interface ServiceSpec {
  protocol: Protocol;
  frontend: End;
  backends: readonly End[];
  kind?: number;
  id?: bigint;
}

const FEATURES = new Set(['bpf-nat', 'raw-devices'] as const);

export class Rig {
  readonly tables: Tables;
  readonly programs: LoadedObject['programs'];
  readonly maps: LoadedObject['maps'];
  /** It takes effect with the next `configure` or `reset`. */
  nat: 'bpf' | 'netfilter' = 'bpf';
  readonly #loaded: Generation;
  #lastId = 0n;
  #changes = 0n;
  #tags = 0;

  private constructor(loaded: Generation) {
    this.#loaded = loaded;
    this.programs = loaded.programs;
    this.maps = loaded.maps;
    this.tables = tablesOf((name) => loaded.maps.get(name));
  }

  static async load(maxFlows = 1024) {
    const plan = planUpgrade(object.description.maps, {}, maxFlows, {});
    const rig = new Rig(await loadGeneration(object, maxFlows, undefined, plan, FEATURES));
    const source = [HOSTS.IPv4.node, HOSTS.IPv6.node];
    rig.tables.devices.set(
      { ifindex: UPLINK },
      {
        source,
        flags: layout.DeviceFlags.UPLINK | layout.DeviceFlags.XDP,
        ownVlan: 0,
        peerNetns: -1,
      },
    );
    rig.tables.devices.set(
      { ifindex: POD_VETH },
      { source, flags: layout.DeviceFlags.POD, ownVlan: 0, peerNetns: -1 },
    );
    for (const address of source)
      rig.tables.addresses.set(address, { flags: layout.AddressFlags.NODE_PORTS });
    rig.configure();
    return rig;
  }

  /** The programs that the agent would load next, to move the flows to a table of another size. */
  async successor(maxFlows: number) {
    const shapes = Object.fromEntries(
      [...this.#loaded.maps].map(([name, map]) => [name, map.info]),
    );
    const plan = planUpgrade(object.description.maps, shapes, maxFlows, {});
    return new Rig(await loadGeneration(object, maxFlows, this.#loaded, plan, FEATURES));
  }

  importFlows() {
    return importFlows(this.#loaded, () => Promise.resolve());
  }

  configure(settings: Partial<layout.Settings> = {}, tcp: Partial<layout.TcpTimeouts> = {}) {
    const long = { synSent: 600, synRecv: 600, unacknowledged: 600, finWait: 600, timeWait: 600 };
    this.tables.tcp_timeouts.set(0, { ...long, close: 600, ...tcp });
    const families = Object.values(HOSTS).map(({ node }) => ({
      ...zeroed(layout.familySettingsCodec),
      node,
      detector: layout.Detector.DEVICE,
    }));
    const timeouts = {
      tcpEstablishedSeconds: 600,
      tcpCloseWaitSeconds: 600,
      udpSeconds: 600,
      udpStreamSeconds: 600,
    };
    this.tables.settings.set(0, {
      nodeNetns: 0n,
      families,
      flags: this.nat === 'netfilter' ? layout.SettingsFlags.NETFILTER : 0,
      ...timeouts,
      ...settings,
    });
  }

  /** Forgets every flow and Service. */
  async reset() {
    const { services } = this.tables;
    await clearFlowTable(this.tables);
    services.delete((await services.dump()).map(({ key }) => key));
    this.configure();
  }

  /** Adds a Service port or, given its id, changes its backends. */
  async expose({
    protocol,
    frontend,
    backends,
    kind = layout.FrontendKind.CLUSTER_IP,
    id = ++this.#lastId,
  }: ServiceSpec) {
    const { services, ports, members } = this.tables;
    members.delete((await members.dump()).map(({ key }) => key).filter((key) => key.id === id));
    backends.forEach(([address, port], index) => {
      const onNode = address !== HOSTS[familyOf(address)].far;
      const backend = { address, port, flags: onNode ? layout.BackendFlags.ON_NODE : 0 };
      this.tables.tags.set(
        { id, address, port },
        { priority: layout.TagBits.PREFIX + (++this.#tags << 8) },
      );
      members.set({ id, address, port }, { flags: layout.MemberFlags.CLUSTER });
      this.tables.backends.set({ id, scope: layout.Scope.CLUSTER, index }, { backend, weight: 0 });
    });
    this.tables.member_removals.set(0, { count: ++this.#changes });
    ports.set({ id }, { ...zeroed(layout.portCodec), clusterCount: backends.length });
    services.set(
      { address: frontend[0], port: frontend[1], protocol: PROTOCOL_NUMBERS[protocol] },
      { id, kind },
    );
    return id;
  }

  tagOf(id: bigint, [address, port]: End) {
    return this.tables.tags.get({ id, address, port })!.priority;
  }

  exposeNodePort(protocol: Protocol, family: Family, port: number, backends: readonly End[]) {
    const kind = layout.FrontendKind.NODE_PORT;
    return this.expose({ protocol, frontend: [HOSTS[family].any, port], backends, kind });
  }

  ingress(device: number, packet: Segment | Buffer, context: Context = {}) {
    return this.#runTc('tc_ingress', device, packet, { from: device, ...context });
  }

  egress(device: number, packet: Segment | Buffer, context: Context = {}) {
    return this.#runTc('tc_egress', device, packet, { from: UPLINK, ...context });
  }

  xdp(packet: Segment | Buffer) {
    const frame = frameOf(packet);
    const [data, dataEnd, meta, queue, egress] = [0, frame.length, 0, 0, 0];
    const context = new Uint32Array([data, dataEnd, meta, UPLINK, queue, egress]);
    return this.#run('xdp_ingress', frame, context, XDP_VERDICTS);
  }

  descriptorOf(program: string): number {
    return this.programs.get(program)!.fd;
  }

  startExpiry() {
    assert.equal(this.programs.get('start_expiry')?.run(Buffer.alloc(64)).verdict, 0);
  }

  count(outcome: keyof typeof layout.Outcome) {
    const perCpu = this.tables.counters.getPerCpu(layout.Outcome[outcome]);
    return perCpu.reduce((total, { count }) => total + Number(count), 0);
  }

  /** The flow that a client's segment belongs to. */
  flowOf({ protocol, from, to }: Segment) {
    const wanted = [...from, ...to, PROTOCOL_NUMBERS[protocol]].join();
    for (let page = 0; ; page++) {
      const bytes = this.tables.flows.map.lookup(encode(u32, page));
      if (!bytes) return undefined;
      const found = layout.flowPageCodec.read(bytes, 0).flows.find((flow) => {
        const { client, clientPort, destination, destinationPort } = flow;
        const key = [client, clientPort, destination, destinationPort, flow.protocol].join();
        return key === wanted && flow.keys & CLIENT_KEY;
      });
      if (found) return found;
    }
  }

  /** The keys in the flow table's index. */
  async tupleCount() {
    const buckets = await this.tables.flow_index.dump();
    return buckets.flatMap(({ value }) => value.slots.filter(Boolean)).length;
  }

  #runTc(name: string, device: number, packet: Segment | Buffer, given: Context) {
    const context = new Uint32Array(48);
    context[SKB.mark] = given.mark ?? 0;
    context[SKB.ingressIfindex] = given.from ?? 0;
    context[SKB.priority] = given.priority ?? 0;
    context[SKB.ifindex] = device;
    context[SKB.gsoSize] = given.segmentSize ?? 0;
    return this.#run(name, frameOf(packet), context, TC_VERDICTS);
  }

  #run(
    name: string,
    frame: Buffer,
    context: Uint32Array,
    verdicts: Record<number, string>,
  ): Result {
    const program = this.programs.get(name)!;
    const {
      verdict,
      data,
      nanoseconds,
      context: after,
    } = program.run(frame, {
      context: Buffer.from(context.buffer),
    });
    const link = data.toString('hex', 0, 12);
    const priority = name.startsWith('tc_') ? u32.read(after, 4 * SKB.priority) : 0;
    return { verdict: verdicts[verdict]!, packet: data.subarray(14), link, priority, nanoseconds };
  }
}

/** A buffer whose `family` is set goes out under that EtherType, whatever it holds. */
export function frameOf(packet: Segment | (Buffer & { family?: Family })) {
  const bytes = Buffer.isBuffer(packet) ? packet : build(packet);
  const ipv6 = 'family' in packet ? packet.family === 'IPv6' : bytes.readUInt8(0) >> 4 === 6;
  return Buffer.concat([
    Buffer.from(NODE_MAC + ROUTER_MAC + (ipv6 ? '86dd' : '0800'), 'hex'),
    bytes,
  ]);
}

/** Asserts the verdict, and every byte of the packet. */
export function expect(result: Result, verdict: string, packet: Segment | Buffer) {
  const bytes = Buffer.isBuffer(packet) ? packet : build(packet);
  assert.deepEqual(
    { verdict: result.verdict, packet: result.packet.toString('hex') },
    { verdict, packet: bytes.toString('hex') },
  );
}
