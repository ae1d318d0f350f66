// Cases that a policy decides. Each says what the policy means, so that one that is not in force shows.
import { addHostEndpoint } from '../cnis/calico-host.ts';
import type { Host } from '../host.ts';
import type { LabNode, Pod } from '../node.ts';
import type { LabService } from '../service.ts';
import { type Case, caseOf, type Dial, type Scene } from './scene.ts';
import { DIALS, type Row } from './table.ts';

/**
 * Adds a pod on each node that only the client `pod` may call, and one that may call only the
 * backend `remote`. Returns the ways to and from them.
 */
export async function networkPolicyCases(scene: Scene, table: readonly Row[]): Promise<Case[]> {
  const { lab, node, clients, backends } = scene;
  const [near, far, confined] = await Promise.all([
    lab.addPod('guarded-near', node),
    lab.addPod('guarded-far', lab.nodes[1] as LabNode),
    lab.addPod('confined', node),
  ]);
  const clusterIPs = table
    .filter(({ place }) => place === 'remote')
    .map(({ service }) => service.clusterIPs);
  await Promise.all([
    lab.isolate(near, { ingress: [clients.pod as Pod] }),
    lab.isolate(far, { ingress: [clients.pod as Pod] }),
    lab.isolate(confined, {
      egress: [backends.remote as Pod],
      clusterIPs: [...new Set(clusterIPs)],
    }),
  ]);
  const services = await Promise.all([
    lab.expose('guarded-near', { backends: [near] }),
    lab.expose('guarded-far', { backends: [far] }),
    lab.expose('guarded-external-local', { backends: [near], externalTrafficPolicy: 'Local' }),
  ]);

  // Elsewhere the verdict depends on SNAT, and on whether the engine trusts the node's address.
  const mayEnter = ({ origin, frontend }: Dial, service: LabService): boolean | undefined => {
    if (origin === 'outside' && service === services[2]) return false;
    if (frontend === 'clusterIP' && origin === 'pod') return true;
    if (frontend === 'clusterIP' && origin === 'backend') return false;
    return undefined;
  };
  const inbound = services.flatMap((service) =>
    DIALS.map((dial) => ({ ...caseOf(scene, service, dial), allowed: mayEnter(dial, service) })),
  );

  const from = (client: Host, mayCall: (place: Row['place']) => boolean | undefined): Case[] =>
    table
      .filter(({ origin, policy }) => origin === 'pod' && policy === 'cluster')
      .map((row) => ({
        ...row,
        name: row.name.replace('pod', client.name),
        from: client,
        allowed: row.frontend === 'clusterIP' ? mayCall(row.place) : undefined,
      }));
  return [
    ...inbound,
    // AWS sends a Service's traffic for a backend beyond the VPC out of the wrong interface.
    ...from(near, (place) => (place === 'off-cluster' ? undefined : place !== 'nowhere')),
    ...from(confined, (place) => place === 'remote'),
  ];
}

/**
 * Protects the entry node with a Calico host endpoint. Outside clients may use the NodePorts of the
 * `local` and `remote-host` backends only, and no address of `remote`'s. The node may not call
 * `off-cluster`. Returns the table with those verdicts.
 */
export async function hostEndpointCases(scene: Scene, table: readonly Row[]): Promise<Row[]> {
  const servicesAt = (...places: string[]): LabService[] => [
    ...new Set(table.filter(({ place }) => places.includes(place)).map(({ service }) => service)),
  ];
  const [open, closed] = [servicesAt('local', 'remote-host'), servicesAt('remote')];
  await addHostEndpoint(scene.node, {
    forbidden: scene.backends['off-cluster'].address,
    openNodePorts: open.map(({ nodePortNumber }) => nodePortNumber),
    closedAddresses: closed.flatMap((each) => [each.loadBalancerIPs, each.externalIPs]),
  });

  const allows = ({ origin, frontend, place, service }: Row): boolean | undefined => {
    if (origin === 'node' && place === 'off-cluster') return false;
    if (origin !== 'outside' || frontend === 'clusterIP') return undefined;
    if (frontend === 'nodePort') return open.includes(service);
    return closed.includes(service) ? false : undefined;
  };
  return table.map((row) => (row.policy === 'cluster' ? { ...row, allowed: allows(row) } : row));
}
