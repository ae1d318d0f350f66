import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import { FAMILIES } from '../../src/net/address.ts';
import { expect, HOSTS, NODE_MAC, POD_VETH, Rig, ROUTER_MAC, UPLINK } from './rig.ts';
import { answerTo, build, finishChecksum, icmp, type Segment, sourcePortOf } from './wire.ts';

const rig = await Rig.load();
beforeEach(() => rig.reset());
const TOO_BIG = { tooBigFor: 1280 };

for (const family of FAMILIES) {
  const { node, router, outsider, pod, near, far, service } = HOSTS[family];
  const ipHeader = family === 'IPv4' ? 20 : 40;

  for (const protocol of ['TCP', 'UDP'] as const) {
    describe(`${protocol} over ${family}`, () => {
      const payload = Buffer.alloc(101, 'holdfast');
      const request: Segment = { protocol, from: [pod, 40000], to: [service, 80], payload };
      const inner: Segment = { ...request, to: [far, 8080] };

      test('a Service with no endpoints answers "port unreachable"', async () => {
        await rig.expose({ protocol, frontend: request.to, backends: [] });
        for (const extras of [0, 2]) {
          const sent = build({ ...request, extras });
          const result = rig.ingress(POD_VETH, sent);
          const quoted = sent.subarray(0, ipHeader + 8 * extras + 20);
          expect(result, 'redirect', icmp(service, pod, 'port unreachable', quoted));
          assert.equal(result.link, ROUTER_MAC + NODE_MAC);
        }
        assert.equal(await rig.tupleCount(), 0);
      });

      test('that error stays valid if a device then finishes the quoted checksum', async () => {
        await rig.expose({ protocol, frontend: request.to, backends: [] });
        const { packet } = rig.ingress(POD_VETH, { ...request, checksum: 'unfinished' });
        const sent = finishChecksum(packet, 2 * ipHeader + 8, protocol === 'TCP' ? 16 : 6);
        assert.deepEqual(sent, icmp(service, pod, 'port unreachable', sent.subarray(ipHeader + 8)));
      });

      for (const [name, length] of [
        ['all of it', Infinity],
        ['eight bytes', ipHeader + 8],
      ] as const) {
        test(`an error about a request, quoting ${name}, reaches the client as it sent it`, async () => {
          await rig.expose({ protocol, frontend: request.to, backends: [inner.to] });
          rig.ingress(POD_VETH, request);
          const error = icmp(router, pod, TOO_BIG, build(inner).subarray(0, length));
          const shown = icmp(service, pod, TOO_BIG, build(request).subarray(0, length));
          expect(rig.ingress(UPLINK, error), 'next', error);
          expect(rig.egress(POD_VETH, error), 'next', shown);
        });
      }

      test('errors cross a masquerade in both directions', async () => {
        await rig.exposeNodePort(protocol, family, 30080, [[near, 8080]]);
        const sent: Segment = { protocol, from: [outsider, 40000], to: [node, 30080], payload };
        const middle: Segment = { ...sent, to: [near, 8080] };
        rig.ingress(UPLINK, sent);
        const wire: Segment = {
          ...middle,
          from: [node, sourcePortOf(rig.egress(POD_VETH, middle).packet)],
        };
        const about = (segment: Segment) =>
          icmp(segment.to[0], segment.from[0], TOO_BIG, build(segment));

        expect(rig.ingress(POD_VETH, about(wire)), 'next', about(middle));
        expect(rig.egress(UPLINK, about(middle)), 'next', about(sent));
        const fromRouter = icmp(router, node, TOO_BIG, build(answerTo(sent)));
        expect(rig.ingress(UPLINK, fromRouter), 'next', about(answerTo(middle)));
        expect(rig.egress(POD_VETH, about(answerTo(middle))), 'next', about(answerTo(wire)));
      });

      test('a redirect that names the backend of a flow is dropped', async () => {
        const redirect = icmp(node, pod, 'redirect', build(inner));
        expect(rig.egress(POD_VETH, redirect), 'next', redirect);
        await rig.expose({ protocol, frontend: request.to, backends: [inner.to] });
        rig.ingress(POD_VETH, request);
        assert.equal(rig.egress(POD_VETH, redirect).verdict, 'drop');
      });

      test('a redirect that would turn a client away from a frontend is dropped', async () => {
        const redirect = icmp(node, pod, 'redirect', build(request));
        expect(rig.egress(POD_VETH, redirect), 'next', redirect);
        await rig.expose({ protocol, frontend: request.to, backends: [inner.to] });
        assert.equal(rig.egress(POD_VETH, redirect).verdict, 'drop');
      });

      test('an error that is not addressed to the quoted sender is left alone', async () => {
        await rig.expose({ protocol, frontend: request.to, backends: [inner.to] });
        rig.ingress(POD_VETH, request);
        const error = icmp(router, near, TOO_BIG, build(inner));
        expect(rig.egress(POD_VETH, error), 'next', error);
      });
    });
  }
}
