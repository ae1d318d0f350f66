import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import fc from 'fast-check';
import { FAMILIES } from '../../src/net/address.ts';
import { expect, HOSTS, POD_VETH, Rig, UPLINK } from './rig.ts';
import { answerTo, build, fragmentIdOf, fragmentsOf, type Segment, sourcePortOf } from './wire.ts';

const rig = await Rig.load();
beforeEach(() => rig.reset());

for (const family of FAMILIES) {
  const { node, outsider, pod, near, far, service, other } = HOSTS[family];

  for (const protocol of ['TCP', 'UDP', 'SCTP'] as const) {
    describe(`${protocol} over ${family}`, () => {
      const request: Segment = { protocol, from: [pod, 40000], to: [service, 80] };
      const expose = (backend = far) =>
        rig.expose({ protocol, frontend: request.to, backends: [[backend, 8080]] });

      test('a pod’s request and its answer are translated, whatever they carry', async () => {
        await expose();
        let port = 2000;
        const property = fc.property(
          fc.uint8Array({ maxLength: 1200, size: 'max' }),
          fc.nat(5),
          (bytes, extras) => {
            const sent: Segment = {
              ...request,
              from: [pod, port++],
              payload: Buffer.from(bytes),
              extras,
            };
            const inner: Segment = { ...sent, to: [far, 8080] };
            expect(rig.ingress(POD_VETH, sent), 'next', inner);
            expect(rig.egress(UPLINK, inner), 'next', inner);
            expect(rig.ingress(UPLINK, answerTo(inner)), 'next', answerTo(inner));
            expect(rig.egress(POD_VETH, answerTo(inner)), 'next', answerTo(sent));
          },
        );
        fc.assert(property, { seed: 1, numRuns: 40 });
      });

      test('the stack sees a masqueraded flow as client to backend, both ways', async () => {
        await rig.exposeNodePort(protocol, family, 30080, [[near, 8080]]);
        const sent: Segment = { protocol, from: [outsider, 40000], to: [node, 30080] };
        const inner: Segment = { ...sent, to: [near, 8080] };
        expect(rig.ingress(UPLINK, sent), 'next', inner);

        const leaving = rig.egress(POD_VETH, inner);
        const wire: Segment = { ...inner, from: [node, sourcePortOf(leaving.packet)] };
        expect(leaving, 'next', wire);
        expect(rig.ingress(POD_VETH, answerTo(wire)), 'next', answerTo(inner));
        expect(rig.egress(UPLINK, answerTo(inner)), 'next', answerTo(sent));
        // Policy routing chose another device, and has the last word.
        expect(rig.egress(POD_VETH, answerTo(inner)), 'next', answerTo(sent));
      });

      test('a pod that reaches itself is masqueraded', async () => {
        await expose(pod);
        const inner: Segment = { ...request, to: [pod, 8080] };
        expect(rig.ingress(POD_VETH, request), 'next', inner);
        const leaving = rig.egress(POD_VETH, inner);
        expect(leaving, 'next', { ...inner, from: [node, sourcePortOf(leaving.packet)] });
      });

      test('the node’s own packet is taken at egress and sent straight on', async () => {
        await expose();
        const sent: Segment = { ...request, from: [node, 40000] };
        const leaving = rig.egress(UPLINK, sent, { from: 0 });
        const wire: Segment = {
          protocol,
          from: [node, sourcePortOf(leaving.packet)],
          to: [far, 8080],
        };
        expect(leaving, 'redirect', wire);
        expect(rig.egress(UPLINK, wire, { from: 1 }), 'next', wire);
        expect(rig.ingress(UPLINK, answerTo(wire)), 'redirect', answerTo(sent));
      });

      test('traffic that is no Service’s is untouched and leaves no state', async () => {
        await expose();
        for (const to of [
          [other, 80],
          [service, 81],
          [node, 30080],
        ] as const) {
          expect(rig.ingress(POD_VETH, { ...request, to }), 'next', { ...request, to });
          expect(rig.egress(UPLINK, { ...request, to }), 'next', { ...request, to });
        }
        assert.equal(await rig.tupleCount(), 0);
      });

      for (const [name, to] of [
        ['another frontend', [other, 80]],
        ['the backend itself', [far, 8080]],
      ] as const) {
        test(`the same port, used next for ${name}, is remapped`, async () => {
          await expose();
          await rig.expose({ protocol, frontend: [other, 80], backends: [[far, 8080]] });
          const first: Segment = { ...request, to: [far, 8080] };
          expect(rig.ingress(POD_VETH, request), 'next', first);

          const arriving = rig.ingress(POD_VETH, { ...request, to });
          const second: Segment = { ...first, from: [pod, sourcePortOf(arriving.packet)] };
          expect(arriving, 'next', second);
          expect(rig.egress(POD_VETH, answerTo(first)), 'next', answerTo(request));
          expect(rig.egress(POD_VETH, answerTo(second)), 'next', answerTo({ ...request, to }));
        });
      }

      test('a socket of the node that picks a masquerade port is remapped', async () => {
        await rig.exposeNodePort(protocol, family, 30080, [[near, 8080]]);
        const inner = rig.ingress(UPLINK, { protocol, from: [outsider, 40000], to: [node, 30080] });
        const taken = sourcePortOf(rig.egress(POD_VETH, inner.packet).packet);

        const own: Segment = { protocol, from: [node, taken], to: [near, 8080] };
        const leaving = rig.egress(POD_VETH, own, { from: 0 });
        const wire: Segment = { ...own, from: [node, sourcePortOf(leaving.packet)] };
        assert.notEqual(wire.from[1], taken);
        expect(leaving, 'next', wire);
        expect(rig.ingress(POD_VETH, answerTo(wire)), 'next', answerTo(own));
      });
    });
  }

  describe(family, () => {
    const request: Segment = { protocol: 'UDP', from: [pod, 40000], to: [service, 53] };
    const inner: Segment = { ...request, to: [far, 5353] };
    const expose = (protocol = request.protocol) =>
      rig.expose({ protocol, frontend: request.to, backends: [inner.to] });

    for (const protocol of ['UDP', 'SCTP'] as const) {
      test(`an absent ${protocol} checksum stays absent`, async () => {
        await expose(protocol);
        const rest = { protocol, checksum: 'none' } as const;
        expect(rig.ingress(POD_VETH, { ...request, ...rest }), 'next', { ...inner, ...rest });
      });
    }

    test('a UDP checksum that comes to zero is written as all ones', async () => {
      await expose();
      const payload = build({ ...inner, payload: Buffer.alloc(2) }).subarray(-4, -2);
      assert.equal(
        build({ ...inner, payload })
          .subarray(-4, -2)
          .toString('hex'),
        'ffff',
      );
      expect(rig.ingress(POD_VETH, { ...request, payload }), 'next', { ...inner, payload });
    });

    test('every fragment follows the first', async () => {
      await expose();
      const payload = Buffer.alloc(3000, 'holdfast');
      const results = fragmentsOf({ ...request, payload }, 7, 1200).map((fragment) =>
        rig.ingress(POD_VETH, fragment),
      );
      const expected = fragmentsOf({ ...inner, payload }, fragmentIdOf(results[0].packet), 1200);
      results.forEach((result, i) => expect(result, 'next', expected[i]));
    });

    test('datagrams with one ID do not merge when translation makes their addresses equal', async () => {
      await expose();
      await rig.expose({ protocol: 'UDP', frontend: [other, request.to[1]], backends: [inner.to] });
      const payload = Buffer.alloc(3000);
      const ids = [service, other].map((address) => {
        const [first] = fragmentsOf(
          { ...request, to: [address, request.to[1]], payload },
          11,
          1200,
        );
        return fragmentIdOf(rig.ingress(POD_VETH, first).packet);
      });
      assert.notEqual(ids[0], ids[1]);
    });

    test('a fragment that comes early is held, and translated once the first has come', async () => {
      await expose();
      const payload = Buffer.alloc(2000, 'holdfast');
      const [first, second] = fragmentsOf({ ...request, payload }, 8, 1200);
      expect(rig.ingress(POD_VETH, second), 'next', second);
      // The last thing that the first fragment's buffer carried back to the hook was the held copy.
      expect(rig.ingress(POD_VETH, first), 'stolen', second);
      const result = rig.ingress(POD_VETH, second);
      expect(
        result,
        'next',
        fragmentsOf({ ...inner, payload }, fragmentIdOf(result.packet), 1200)[1],
      );
    });

    test('fragments that are no Service’s pass once, in any order', () => {
      const fragments = fragmentsOf({ ...inner, payload: Buffer.alloc(3000) }, 9, 1200);
      for (const fragment of fragments.reverse())
        expect(rig.ingress(POD_VETH, fragment), 'next', fragment);
    });

    test('a fragmented SCTP packet whose port would change is dropped, and counted', async () => {
      await expose('SCTP');
      const before = rig.count('DROP_SCTP_FRAGMENT');
      const fragments = fragmentsOf(
        { ...request, protocol: 'SCTP', payload: Buffer.alloc(2000) },
        10,
        1200,
      );
      for (const fragment of fragments)
        assert.equal(rig.ingress(POD_VETH, fragment).verdict, 'drop');
      assert.equal(rig.count('DROP_SCTP_FRAGMENT'), before + 1);
    });
  });
}
