// What a Service's fields mean, as they change under a real API server.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { both, endpointSlice, eventually, FAMILIES, service, tcp } from '../lab/index.ts';
import { TRANSPORTS, udp, WAN } from '../lab/index.ts';
import { restartProxy } from '../lab/packets/conditions.ts';
import { assertResult, checkEach, exposeGuarded, resultOf } from '../lab/packets/ways.ts';
import { probeAfresh, startScene, waysTo } from '../lab/packets/ways.ts';

const scene = await startScene({ source: 'api' });
const { lab, node, clients, backends } = scene;
const { pod, outside } = clients;
const { local, remote } = backends;
const farNode = lab.nodes[1];
const ALL = Object.values(backends);

const DRAINING = { ready: false, serving: true, terminating: true };
const EVICTED = { ready: false, serving: false, terminating: true };
/** For a probe that should be dropped. */
const BRIEFLY = { timeoutMs: 300 };

/** Enough probes that missing one of two backends is a chance in a thousand million. */
async function assertServedBy(from, target, ...expected) {
  const options = expected[0] === 'dropped' ? BRIEFLY : {};
  const probes = Array.from({ length: 32 }, () => probeAfresh(from, target, options));
  const seen = [...new Set((await Promise.all(probes)).map(resultOf))].sort();
  assert.deepEqual(seen, expected, `${from.name} to ${JSON.stringify(target)} gave ${seen}`);
}

describe('ClientIP affinity', () => {
  const sticky = (name, timeoutSeconds, options) =>
    exposeGuarded(scene, name, {
      backends: ALL,
      sessionAffinity: 'ClientIP',
      sessionAffinityConfig: { clientIP: { timeoutSeconds } },
      ...options,
    });

  /** Each client's ways to one port of the Service, which share one memory of its backend. */
  const portsOf = (web) =>
    [pod, node, outside].flatMap((from) =>
      TRANSPORTS.flatMap((protocol) =>
        FAMILIES.map((family) => {
          const targets = [web.clusterIP, web.externalIP, web.loadBalancer]
            .map((frontend) => frontend.call(web, protocol, family))
            .concat(web.nodePort(node, protocol, family));
          /** The distinct backends that new sockets reach, one after another. */
          const reached = async (rounds = 2) => {
            const seen = new Set();
            for (let round = 0; round < rounds; round++) {
              for (const target of targets) {
                seen.add(
                  resultOf(await probeAfresh(from, target, { unconnected: round % 2 === 1 })),
                );
              }
            }
            return [...seen];
          };
          return { name: `${from.name}, ${protocol} ${family}`, reached };
        }),
      ),
    );

  async function onlyBackend({ reached }) {
    const seen = await reached();
    assert.ok(seen.length === 1 && seen[0] in backends, `it reached ${seen}`);
    return seen[0];
  }

  test('holds across frontends and a restart, and is each client’s own', async () => {
    const ports = portsOf(await sticky('sticky', 3600));
    const chosen = [];
    await checkEach(ports, async (port, index) => (chosen[index] = await onlyBackend(port)));
    assert.notEqual(new Set(chosen).size, 1);
    await restartProxy(node);
    await checkEach(ports, async (port, i) => assert.equal(await onlyBackend(port), chosen[i]));
  });

  test('can be switched off and on', async () => {
    const web = await sticky('switched', 3600);
    await checkEach(portsOf(web), onlyBackend);
    await web.update({ sessionAffinity: 'None', sessionAffinityConfig: undefined });
    await checkEach(portsOf(web), async ({ reached }) => assert.ok((await reached(4)).length > 1));
    await web.update({ sessionAffinity: 'ClientIP' });
    await checkEach(portsOf(web), onlyBackend);
  });

  test('leaves a backend that is no longer ready, and does not go back to it', async () => {
    const web = await sticky('leaving', 3600, { backends: [local] });
    const assertAllAt = (name) =>
      checkEach(portsOf(web), async (port) => assert.equal(await onlyBackend(port), name));
    await assertAllAt('local');
    await web.update({ backends: [{ host: local, conditions: DRAINING }, remote] });
    await assertAllAt('remote');
    await web.update({ backends: [local, remote] });
    await assertAllAt('remote');
  });

  test('lasts while new connections come, and ends after its timeout', async () => {
    const SECONDS = 2;
    const ways = (await Promise.all([0, 1].map((i) => sticky(`timed${i}`, SECONDS))))
      .flatMap((web) => waysTo(scene, web))
      .filter(({ name, unconnected }) => !unconnected && !name.includes('balancer'));
    const visit = async () => {
      const began = performance.now();
      const outcomes = await Promise.all(ways.map(({ from, target }) => probeAfresh(from, target)));
      for (const { verdict } of outcomes) assert.equal(verdict, 'answered');
      return { began, ended: performance.now(), backends: outcomes.map(resultOf) };
    };

    // Two visits prove something only if a loaded machine has not let the timeout pass between them.
    let last = await visit();
    for (let held = 0, visits = 0; held < 1.25 * SECONDS * 1000; visits++) {
      assert.ok(visits < 200, 'the machine is too slow to keep the affinity alive');
      await sleep(200);
      const next = await visit();
      const inTime = next.ended - last.began < 0.9 * SECONDS * 1000;
      if (inTime) assert.deepEqual(next.backends, last.backends);
      held = inTime ? held + next.began - last.began : 0;
      last = next;
    }

    await sleep(SECONDS * 1000 + 100);
    const { backends: later } = await visit();
    const moved = ways.filter((_, index) => later[index] !== last.backends[index]);
    // A client has eight ports here, and each draws its old backend one time in five.
    assert.deepEqual(new Set(moved.map(({ from }) => from)), new Set([pod, node, outside]));
  });
});

describe('choosing endpoints', () => {
  const hinted = (host, zone, onNode) => ({
    host,
    hints: { forZones: [{ name: zone }], forNodes: onNode && [{ name: onNode.name }] },
  });

  /** Nodes come through a watch of their own, which the lab cannot wait for. */
  async function moveTo(zone, target, ...expected) {
    await node.register({ zone });
    await eventually(() => assertServedBy(pod, target, ...expected));
  }

  test('zone hints follow the node’s label, and give way when the zone has no endpoint', async () => {
    const web = await lab.expose('zoned', {
      backends: [hinted(local, 'east'), hinted(remote, 'west')],
    });
    await assertServedBy(pod, web.clusterIP(), 'local', 'remote');
    await moveTo('east', web.clusterIP(), 'local');
    await moveTo('west', web.clusterIP(), 'remote');
    await web.update({ backends: [hinted(local, 'east')] });
    await assertServedBy(pod, web.clusterIP(), 'local');
    await web.update({ backends: [local, hinted(remote, 'west')] });
    await assertServedBy(pod, web.clusterIP(), 'local', 'remote');
  });

  test('node hints prefer the node, then the zone, then anywhere, and come back', async () => {
    const here = hinted(local, 'east', node);
    const near = hinted(remote, 'east', farNode);
    const far = hinted(backends['remote-host'], 'west', farNode);
    const web = await lab.expose('same-node', { backends: [near, far] });
    await moveTo('east', web.clusterIP(), 'remote');
    for (const some of [[here, near, far], [near, far], [far], [here, near, far]]) {
      await web.update({ backends: some });
      for (const from of [pod, node])
        await assertServedBy(from, web.clusterIP(), some[0].host.name);
    }
  });

  for (const policy of ['Cluster', 'Local']) {
    test(`under the ${policy} policies, terminating endpoints are the last resort`, async () => {
      const web = await lab.expose(`last-${policy.toLowerCase()}`, {
        internalTrafficPolicy: policy,
        externalTrafficPolicy: policy,
      });
      const UNREADY = { ready: false, serving: true };
      for (const [here, there, expected] of [
        [DRAINING, {}, { Cluster: ['remote'], Local: ['local'] }],
        [DRAINING, DRAINING, { Cluster: ['local', 'remote'], Local: ['local'] }],
        [EVICTED, DRAINING, { Cluster: ['remote'], Local: ['dropped'] }],
        [EVICTED, UNREADY, { Cluster: ['refused'], Local: ['refused'] }],
      ]) {
        await web.update({
          backends: [
            { host: local, conditions: here },
            { host: remote, conditions: there },
          ],
        });
        await Promise.all([
          assertServedBy(pod, web.clusterIP('UDP'), ...expected[policy]),
          assertServedBy(outside, web.nodePort(node, 'UDP'), ...expected[policy]),
        ]);
      }
    });
  }

  test('unready and terminating pods are reached only with publishNotReadyAddresses', async () => {
    // For such a Service the controller says that every endpoint is ready, and the truth otherwise.
    const endpoints = (ready) => [
      { host: local, conditions: { ready, serving: false } },
      { host: remote, conditions: { ...EVICTED, ready } },
    ];
    const web = await lab.expose('unready', { backends: endpoints(false) });
    await assertServedBy(pod, web.clusterIP('UDP'), 'refused');

    await web.update({ publishNotReadyAddresses: true, backends: endpoints(true) });
    for (const protocol of TRANSPORTS)
      await assertServedBy(pod, web.clusterIP(protocol), 'local', 'remote');
  });

  test('ports are matched by name and protocol, and may differ between slices', async () => {
    await remote.serve({ name: 'remote-admin', port: 9001 });
    await local.serve({ name: 'local-admin', port: 9002 });
    const address = '10.96.2.1';
    const port = (name, protocol, number) => ({ name, protocol, port: number });
    const slice = (host, ...ports) =>
      endpointSlice('named', { name: host.name, endpoints: [host.address.IPv4], ports });
    const ports = [port('web', 'TCP', 80), port('admin', 'TCP', 81), port('dns', 'UDP', 80)];
    await lab.apply(
      service('named', { clusterIPs: [address], ports }),
      slice(remote, port('admin', 'TCP', 9001), port('web', 'TCP', 8080), port('dns', 'TCP', 8080)),
      slice(local, port('admin', 'TCP', 9002), port('dns', 'UDP', 8080), port('web', 'TCP')),
    );
    await lab.synced();
    await assertServedBy(pod, tcp(address, 80), 'remote');
    await assertServedBy(pod, tcp(address, 81), 'local-admin', 'remote-admin');
    await assertServedBy(pod, udp(address, 80), 'local');
  });
});

describe('what is left alone', () => {
  test('the service-proxy-name label switches a Service off and on', async () => {
    const web = await lab.expose('labelled', { backends: [remote] });
    await web.update({ labels: { 'service.kubernetes.io/service-proxy-name': '' } });
    assertResult(await pod.probe(web.clusterIP()), 'unreachable');
    await web.update({ labels: undefined });
    assertResult(await pod.probe(web.clusterIP()), 'remote');
  });

  test('the headless label switches a slice off and on, and an FQDN slice counts for nothing', async () => {
    const web = await lab.expose('sliced', { backends: [remote] });
    const [, slice] = web.objects();
    const names = {
      ...endpointSlice('sliced', { name: 'names', ports: slice.ports }),
      addressType: 'FQDN',
      endpoints: [{ addresses: ['backend.lab.test'] }],
    };
    const labels = { ...slice.metadata.labels, 'service.kubernetes.io/headless': '' };
    await lab.apply(names, { ...slice, metadata: { ...slice.metadata, labels } });
    await lab.synced();
    assertResult(await pod.probe(web.clusterIP()), 'refused');
    await web.update({});
    await assertServedBy(pod, web.clusterIP(), 'remote');
  });

  test('a Service can become an ExternalName, and come back', async () => {
    const web = await lab.expose('renamed', { type: 'NodePort', backends: [remote] });
    const targets = [web.clusterIP(), web.nodePort(node)];
    const results = async () =>
      (await Promise.all(targets.map((target) => outside.probe(target)))).map(resultOf);
    await lab.apply(service('renamed', { type: 'ExternalName', externalName: 'lab.test' }));
    await lab.synced();
    assert.deepEqual(await results(), ['unreachable', 'refused']);
    await web.update({});
    assert.deepEqual(await results(), ['remote', 'remote']);
  });

  test('a single-stack Service has no NodePort in the other family', async () => {
    for (const [family, other] of [FAMILIES, FAMILIES.toReversed()]) {
      const options = { backends: [remote], families: [family] };
      const web = await lab.expose(`only-${family.toLowerCase()}`, options);
      assertResult(await outside.probe(web.nodePort(node, 'TCP', family)), 'remote');
      assertResult(await outside.probe(web.nodePort(node, 'TCP', other)), 'refused');
    }
  });
});

describe('load balancers', () => {
  test('an address is left to its balancer while its ipMode is Proxy', async () => {
    const web = await lab.expose('proxied', { backends: [remote] });
    for (const [ipMode, expected] of [
      ['Proxy', 'unreachable'],
      ['VIP', 'remote'],
    ]) {
      await web.update({ ingress: both(web.loadBalancerIPs).map((ip) => ({ ip, ipMode })) });
      for (const from of [pod, node]) {
        assertResult(await from.probe(web.loadBalancer('UDP')), expected, from.name);
      }
    }
  });

  test('source ranges guard only the balancer’s address, and each only its own family', async () => {
    const web = await lab.expose('ranged', { backends: [remote] });
    const stranger = backends['off-cluster'];
    const [narrow4, narrow6] = [`${outside.address.IPv4}/32`, ` ${outside.address.IPv6}/128 `];
    for (const [ranges, guarded] of [
      [[narrow4], ['IPv4']],
      [[narrow4, narrow6], FAMILIES],
      [[narrow4], ['IPv4']],
      [[narrow4, '0.0.0.0/0', WAN.IPv6, '::/0'], []],
    ]) {
      await web.update({ loadBalancerSourceRanges: ranges });
      const cases = [outside, stranger, pod, node].flatMap((from) =>
        FAMILIES.map((family) => ({ name: `${from.name}, ${family}, ${ranges}`, from, family })),
      );
      await checkEach(cases, async ({ from, family }) => {
        const barred = from !== outside && guarded.includes(family);
        const outcome = await from.probe(web.loadBalancer('TCP', family), barred ? BRIEFLY : {});
        assertResult(outcome, barred ? 'dropped' : 'remote');
        assertResult(await from.probe(web.externalIP('TCP', family)), 'remote', 'the external IP');
      });
    }
  });

  test('the NodePort and the health check follow the external policy', async () => {
    const web = await lab.expose('checked', { backends: [remote] });
    const health = (host) =>
      outside.get(`http://${host.address.IPv4}:${web.healthCheckNodePort}/healthz`).then(
        ({ status }) => status,
        ({ message }) => /ECONNREFUSED/.exec(message)?.[0],
      );
    const assertHealth = (...expected) =>
      eventually(async () => assert.deepEqual(await Promise.all(lab.nodes.map(health)), expected));

    await web.update({ externalTrafficPolicy: 'Local' });
    await assertHealth(503, 200);
    assertResult(await outside.probe(web.nodePort(node), BRIEFLY), 'dropped');
    assert.equal((await outside.probe(web.nodePort(farNode))).source, outside.address.IPv4);

    await web.update({ externalTrafficPolicy: 'Cluster' });
    await assertHealth('ECONNREFUSED', 'ECONNREFUSED');
    assertResult(await outside.probe(web.nodePort(node)), 'remote');
  });

  test('one with no NodePorts is served at its own address', async () => {
    const ports = [{ name: 'tcp', protocol: 'TCP', port: 80 }];
    const options = { backends: [remote], allocateLoadBalancerNodePorts: false, ports };
    const web = await lab.expose('portless', options);
    assertResult(await outside.probe(web.loadBalancer()), 'remote');
  });
});

describe('two Services that claim one frontend', () => {
  const assertGoesTo = (target, backend) =>
    Promise.all(
      [pod, node, clients['far-pod'], farNode].map((from) => assertServedBy(from, target, backend)),
    );

  test('the older one wins on every node, with a warning, until it lets go', async () => {
    // Ages are in whole seconds, and the name settles a tie.
    const older = await lab.expose('claimant-a', { backends: [local] });
    const externalIPs = both(older.externalIPs);
    const newer = await lab.expose('claimant-b', { backends: [remote], externalIPs });
    await assertGoesTo(older.externalIP(), 'local');
    await assertGoesTo(newer.clusterIP(), 'remote');
    await eventually(async () => {
      const events = await lab.controlPlane.api.holdfastEvents();
      const warning = events.find(({ regarding }) => regarding.name === newer.name);
      assert.deepEqual([warning?.type, warning?.reason], ['Warning', 'FrontendConflict']);
      assert.match(warning.note, /goes to default\/claimant-a/);
    });
    await older.delete();
    await assertGoesTo(older.externalIP(), 'remote');
  });

  test('an external IP cannot take a ClusterIP, even if it was there first', async () => {
    const target = tcp('10.96.2.2', 80);
    await lab.expose('a-squatter', { backends: [local], externalIPs: [target.address] });
    const families = ['IPv4'];
    await lab.expose('owner', { backends: [remote], families, clusterIPs: [target.address] });
    await assertGoesTo(target, 'remote');
  });
});
