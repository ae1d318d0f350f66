import { HOSTS, POD_VETH, type Result, Rig, UPLINK } from '../test/packet/rig.ts';
import { answerTo, build, type Segment, TCP } from '../test/packet/wire.ts';
import type { Measure } from './measure.ts';
import { median } from './report/results.ts';

const RUNS = 20_000;

/** Each program by itself, through BPF_PROG_TEST_RUN. */
export const programs: Measure = async ({ record }) => {
  const rig = await Rig.load(2 * RUNS);
  for (const [name, { info }] of rig.programs) {
    record(`${name}: instructions verified`, 'holdfast', info.verifiedInstructions);
  }

  const { node, outsider, pod, far, service } = HOSTS.IPv4;
  const backends = [[far, 8080]] as const;
  const syn: Segment = { protocol: 'TCP', from: [pod, 40_000], to: [service, 80] };
  const outside: Segment = { protocol: 'UDP', from: [outsider, 40_000], to: [node, 30_080] };
  await rig.expose({ protocol: 'TCP', frontend: syn.to, backends });
  await rig.exposeNodePort('UDP', 'IPv4', 30_080, backends);
  rig.ingress(POD_VETH, syn);
  rig.egress(UPLINK, rig.ingress(UPLINK, outside).packet);

  const time = (row: string, verdict: string, run: (i: number) => Result): void => {
    const results = Array.from({ length: RUNS }, (_, i) => run(i)).filter(
      (each) => each.verdict === verdict,
    );
    if (results.length < RUNS / 2) throw new Error(`${row}: most runs did not end in ${verdict}`);
    record(`${row}, ns`, 'holdfast', median(results.map(({ nanoseconds }) => nanoseconds)));
  };
  const other: Segment = { ...syn, to: [far, 81], flags: TCP.ACK };
  const [otherTcp, otherUdp] = [build(other), build({ ...other, protocol: 'UDP' })];
  const request = build({ ...syn, flags: TCP.ACK });
  const reply = build(answerTo({ ...syn, to: backends[0] }, { flags: TCP.ACK }));
  const datagram = build(outside);
  time('tc_ingress: TCP that is no Service’s', 'next', () => rig.ingress(POD_VETH, otherTcp));
  time('tc_ingress: UDP that is no Service’s', 'next', () => rig.ingress(POD_VETH, otherUdp));
  time('tc_egress: TCP that is no Service’s', 'next', () => rig.egress(UPLINK, otherTcp));
  time('tc_egress: UDP that is no Service’s', 'next', () => rig.egress(UPLINK, otherUdp));
  time('tc_ingress: a new flow', 'next', (i) =>
    rig.ingress(POD_VETH, { ...syn, from: [pod, 1024 + i] }),
  );
  time('tc_ingress: a request', 'next', () => rig.ingress(POD_VETH, request));
  time('tc_egress: a reply', 'next', () => rig.egress(POD_VETH, reply));
  time('tc_ingress: the short cut', 'redirect', () => rig.ingress(UPLINK, datagram));
  time('xdp_ingress: the short cut', 'transmit', () => {
    const result = rig.xdp(datagram);
    // Once a second, a packet must go through tc to keep the neighbour fresh.
    return result.verdict === 'next' ? rig.ingress(UPLINK, datagram) : result;
  });
};
