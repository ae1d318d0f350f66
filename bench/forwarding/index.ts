import { type Host, Lab } from '../../test/lab/index.ts';
import { type Contender, CONTENDERS } from '../contenders.ts';
import { inTurns, type Measure, type Trials } from '../measure.ts';
import { Rig } from './rig.ts';

const FLOWS = 1024;
const BARE_HOOKS = { holdfast: 'tc', xdp: 'xdp' } as const;

export const forwarding: Measure = async (session) => {
  // A process carries tun's packets, and would drop some of a burst.
  for (const network of session.networks.filter((each) => each !== 'tun')) {
    const lab = await Lab.start({ nodes: 0, proxy: 'none', network });
    const client = await lab.addOutsider('client');
    const idle = await Rig.addTo(lab, client);
    const net = async (cost: Promise<number>): Promise<number> =>
      (await cost) - (await idle.generatorCost(FLOWS));

    const trials = new Map<Contender, Trials>();
    const more = network === 'routed' ? (['iptables', 'stack', 'xdp'] as const) : [];
    for (const contender of session.among('nftables', 'holdfast', 'bpf', ...more)) {
      const { nodePort, pod } = await setUp(lab, client, contender);
      trials.set(contender, {
        'from a NodePort, ns': () => net(nodePort()),
        ...(contender !== 'xdp' && { 'from a pod, ns': () => net(pod()) }),
      });
    }
    for (const contender of network === 'routed' ? session.among('holdfast', 'xdp') : []) {
      const bounce = await setUpBare(lab, client, BARE_HOOKS[contender]);
      const bare = { 'sent back by an empty program, ns': () => net(bounce()) };
      trials.set(contender, { ...trials.get(contender), ...bare });
    }
    await inTurns({ ...session, rounds: Math.ceil(session.rounds / 2) }, network, trials);
    await lab.stop();
  }
};

/** Nanoseconds for each packet, the generator's cost included. */
type Cost = () => Promise<number>;

async function setUp(
  lab: Lab,
  client: Host,
  contender: Contender,
): Promise<{ nodePort: Cost; pod: Cost }> {
  const rig = await Rig.addTo(lab, client);
  await rig.node.useProxy(CONTENDERS[contender].proxy, CONTENDERS[contender].flags);
  await lab.synced();
  const [outside, inside] = [await rig.frames(FLOWS), await rig.podFlows(FLOWS)];
  // Turns are far apart, and nothing answers during them.
  await rig.node.sysctl({
    'net.netfilter.nf_conntrack_udp_timeout': 600,
    'net.netfilter.nf_conntrack_udp_timeout_stream': 600,
  });
  await rig.establish(outside);
  await rig.establish(inside.frames, inside.pod);
  return {
    nodePort: () =>
      contender === 'xdp' ? rig.forwardingCostToXdpSink(outside) : rig.forwardingCost(outside),
    pod: () => rig.forwardingCost(inside.frames, undefined, inside.pod),
  };
}

async function setUpBare(lab: Lab, client: Host, hook: 'tc' | 'xdp'): Promise<Cost> {
  const rig = await Rig.addTo(lab, client);
  await rig.bounce(hook);
  const frames = await rig.frames(FLOWS);
  return () => (hook === 'xdp' ? rig.forwardingCostToXdpSink(frames) : rig.forwardingCost(frames));
}
