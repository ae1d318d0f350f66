// The lab that these tests share.
import { everyWay, webWithClients } from '../../lab/agent.ts';
import { Lab } from '../../lab/index.ts';

export const NETFILTER = ['--nat=netfilter'];
export const lab = await Lab.start({ source: 'manifests', flags: NETFILTER });
export const clients = await webWithClients(lab);
export const { pod, node, outsider, web } = clients;
export const agent = node.holdfast;
export const [one, two] = await Promise.all([
  lab.addPod('one', node),
  lab.addPod('two', lab.nodes[1]),
]);

export const clusterIPs = (service) => everyWay((...way) => service.clusterIP(...way));
export const balancers = (service) => everyWay((...way) => service.loadBalancer(...way));

export async function addRules(t, chains) {
  await node.nft(`table inet guest {\n${chains}\n}`);
  t.after(() => node.nft('delete table inet guest'));
}

/** The distinct results of several probes of each target. */
export async function reach(from, targets, options = {}) {
  const results = await Promise.all(targets.map((target) => from.survey(target, 24, options)));
  return [...new Set(results.flat())].sort();
}
