// Puts every leg of a Service connection on the fast path, on any network.
import assert from 'node:assert/strict';
import type { Family } from '../../../src/net/address.ts';
import { FAMILIES } from '../addresses.ts';
import type { Host } from '../host.ts';
import type { Lab } from '../lab.ts';
import type { LabNode, Pod } from '../node.ts';
import { kernelCount } from '../packets/conditions.ts';
import type { LabService } from '../service.ts';
import { TRANSPORTS } from '../traffic/types.ts';
import { eventually } from '../wait.ts';
import { crossings, speedUp, talkOn } from './index.ts';

export interface Legs {
  readonly nodes: readonly [LabNode, LabNode];
  readonly client: Pod;
  readonly near: Pod;
  readonly far: Pod;
  readonly outsider: Host;
  readonly toNear: LabService;
  readonly toFar: LabService;
}

export async function setUpLegs(lab: Lab): Promise<Legs> {
  const [node1, node2] = lab.nodes;
  assert.ok(node1 && node2);
  const [client, near, far, outsider] = await Promise.all([
    lab.addPod('client', node1),
    lab.addPod('near', node1),
    lab.addPod('far', node2),
    lab.addOutsider('outsider'),
  ]);
  const toNear = await lab.expose('near', { backends: [near] });
  const toFar = await lab.expose('far', { backends: [far] });
  return { nodes: [node1, node2], client, near, far, outsider, toNear, toFar };
}

/** `outerOnStack` has the families that go through a tunnel whose outer packets the kernel handles. */
export async function checkEveryLeg(
  legs: Legs,
  outerOnStack: readonly Family[] = [],
): Promise<void> {
  const { nodes, client, near, far, outsider, toNear, toFar } = legs;
  for (const protocol of TRANSPORTS) {
    for (const family of FAMILIES) {
      const ways = [
        [client, toFar.clusterIP(protocol, family), true],
        [client, toNear.clusterIP(protocol, family), false],
        [outsider, toFar.nodePort(nodes[0], protocol, family), true],
        [outsider, toNear.nodePort(nodes[0], protocol, family), false],
      ] as const;
      for (const [from, target, isRemote] of ways) {
        const what = `${protocol} from ${from.name} to ${target.address}:${target.port}`;
        const connection = await from.connect(target);
        const talk = talkOn(connection);
        await speedUp(nodes, talk, what, Number(isRemote && outerOnStack.includes(family)));
        await talkOn(connection, { bytes: protocol === 'TCP' ? 1_000_000 : 1200 })(3);
        const { source, sourcePort } = await connection.request();
        assert.deepEqual(
          [source, sourcePort],
          [connection.first.source, connection.first.sourcePort],
        );
        await connection.close();
      }
    }
  }
  for (const host of [client, near, far, outsider, ...nodes]) {
    assert.equal(await kernelCount(host, /InCsumErrors$|InHdrErrors$/), 0, host.name);
  }
}

/** Of a TCP connection, only the handshake and the end cross the stack; of a UDP exchange, the query. */
export async function checkShortFlows(legs: Legs): Promise<void> {
  const { nodes, client, outsider, toNear, toFar } = legs;
  for (const protocol of TRANSPORTS) {
    for (const family of FAMILIES) {
      for (const [from, target] of [
        [client, toFar.clusterIP(protocol, family)],
        [outsider, toNear.nodePort(nodes[0], protocol, family)],
      ] as const) {
        const ask = async (count: number): Promise<void> => {
          while (count-- > 0) assert.equal((await from.probe(target)).verdict, 'answered');
        };
        const most = protocol === 'TCP' ? 4.5 : 1.5;
        let seen: number[] = [];
        for (let round = 0; round < 30; round++) {
          seen = await crossings(nodes, ask);
          if (Math.max(...seen) < most) break;
        }
        assert.ok(
          Math.max(...seen) < most,
          `${protocol} to ${target.address}: ${seen.join(' and ')}`,
        );
      }
    }
  }
}

/** Over VXLAN, each node's netfilter sees a query, but neither its answer nor an outer packet. */
export async function checkQueries({ nodes, client, toFar }: Legs): Promise<void> {
  const ask = async (count: number): Promise<void> => {
    while (count-- > 0) assert.equal((await client.probe(toFar.clusterIP('UDP'))).backend, 'far');
  };
  await eventually(
    async () => {
      for (const seen of await crossings(nodes, ask)) assert.ok(seen >= 1 && seen < 1.5, `${seen}`);
    },
    { timeoutMs: 20_000 },
  );
}
