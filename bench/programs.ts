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

  const { pod, far, service } = HOSTS.IPv4;
  const backends = [[far, 8080]] as const;
  const syn: Segment = { protocol: 'TCP', from: [pod, 40_000], to: [service, 80] };
  await rig.expose({ protocol: 'TCP', frontend: syn.to, backends });
  rig.ingress(POD_VETH, syn);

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
  time('tc_ingress: TCP that is no Service’s', 'next', () => rig.ingress(POD_VETH, otherTcp));
  time('tc_ingress: UDP that is no Service’s', 'next', () => rig.ingress(POD_VETH, otherUdp));
  time('tc_egress: TCP that is no Service’s', 'next', () => rig.egress(UPLINK, otherTcp));
  time('tc_egress: UDP that is no Service’s', 'next', () => rig.egress(UPLINK, otherUdp));
  time('tc_ingress: a new flow', 'next', (i) =>
    rig.ingress(POD_VETH, { ...syn, from: [pod, 1024 + i] }),
  );
  time('tc_ingress: a request', 'next', () => rig.ingress(POD_VETH, request));
  time('tc_egress: a reply', 'next', () => rig.egress(POD_VETH, reply));
};
