// The lab's own guarantees: the sandbox is closed, and the proxy's account has only its own rights.
import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { test } from 'node:test';
import {
  ApiClient,
  CGROUP_ROOT,
  ControlPlane,
  endpointSlice,
  Namespace,
  node,
  run,
  service,
} from '../lab/index.ts';

test('the sandbox has no route and sees none of the machine’s cgroups', async () => {
  assert.equal(await run(['ip', 'route']), '');
  assert.equal(await run(['findmnt', '-nt', 'cgroup,cgroup2', '-o', 'TARGET']), `${CGROUP_ROOT}\n`);
  assert.ok(readdirSync(CGROUP_ROOT).includes('cgroup.kill'), 'only a child cgroup has this file');
});

test('a namespace runs commands in its own network and cgroup, and takes them with it', async () => {
  const namespace = await Namespace.create('box');
  await namespace.ip('link add br0 type bridge');
  assert.match(await namespace.run(['ip', 'link']), /br0/);
  assert.doesNotMatch(await run(['ip', 'link']), /br0/);
  assert.match(await namespace.run(['cat', '/proc/self/cgroup']), /^0::\/box$/m);

  const sleeper = namespace.spawn(['sh', '-c', 'echo started; exec sleep 600']);
  await sleeper.waitForOutput(/started/);
  await namespace.destroy();
  assert.equal((await sleeper.exited()).signal, 'SIGKILL');
});

test('the proxy’s account can list objects, but not write them or read pods', async () => {
  const plane = await ControlPlane.start();
  await plane.api.apply(service('web', { type: 'LoadBalancer', ingress: ['203.0.113.1'] }));
  await plane.api.apply(endpointSlice('web', { endpoints: ['10.244.1.2'] }));
  await plane.api.apply(node('a', { addresses: ['192.168.50.11'], podCIDRs: ['10.244.1.0/24'] }));

  const ca = readFileSync(plane.certificates.caFile, 'utf8');
  const proxy = new ApiClient(plane.url, ca, plane.accounts.proxyToken);
  const [web] = await proxy.list('/api/v1/services?fieldSelector=metadata.name=web');
  assert.equal(web.status.loadBalancer.ingress[0].ip, '203.0.113.1');
  assert.equal((await proxy.get(node('a'))).status.addresses[0].address, '192.168.50.11');
  await assert.rejects(proxy.apply(service('web')), /403/);
  await assert.rejects(proxy.list('/api/v1/pods'), /403/);
  await plane.stop();
});
