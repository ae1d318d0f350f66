import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import { FAMILIES } from '../../src/net/address.ts';
import { eventually } from '../lab/index.ts';
import { expect, FAR_MTU, HOSTS, NODE_MAC, POD_VETH, Rig, ROUTER_MAC, UPLINK } from './rig.ts';
import { answerTo, build, fragmentsOf, icmp, type Segment, sourcePortOf, TCP } from './wire.ts';

const rig = await Rig.load();
beforeEach(() => rig.reset());

for (const family of FAMILIES) {
  const { node, outsider, far } = HOSTS[family];

  for (const protocol of ['TCP', 'UDP'] as const) {
    describe(`${protocol} over ${family}`, () => {
      const first: Segment = { protocol, from: [outsider, 40000], to: [node, 30080] };
      const next: Segment = { ...first, flags: TCP.ACK, payload: Buffer.from('holdfast!') };
      const inner: Segment = { ...next, to: [far, 8080] };

      /** Sends the first packet across the stack. Returns `next` as it should look on the wire. */
      async function open(device = UPLINK, mark = 0): Promise<Segment> {
        await rig.exposeNodePort(protocol, family, 30080, [inner.to]);
        const arrived = rig.ingress(UPLINK, first);
        assert.equal(arrived.verdict, 'next');
        const { packet } = rig.egress(device, arrived.packet, { mark });
        return { ...inner, from: [node, sourcePortOf(packet)] };
      }

      test('after the first packet, tc forwards both directions by itself', async () => {
        const wire = await open();
        expect(rig.ingress(UPLINK, answerTo(wire)), 'redirect', { ...answerTo(next), hops: 63 });
        // Now and then a packet is handed to the neighbour subsystem, which adds the link header.
        await eventually(() => {
          const result = rig.ingress(UPLINK, next);
          expect(result, 'redirect', { ...wire, hops: 63 });
          assert.equal(result.link, ROUTER_MAC + NODE_MAC);
        });
      });

      test('so does XDP', async () => {
        const wire = await open();
        const answer = { flags: TCP.ACK };
        await eventually(() => {
          rig.ingress(UPLINK, next);
          const result = rig.xdp(next);
          expect(result, 'transmit', { ...wire, hops: 63 });
          assert.equal(result.link, ROUTER_MAC + NODE_MAC);
          expect(
            rig.xdp(answerTo(wire, answer)),
            'transmit',
            answerTo(next, { ...answer, hops: 63 }),
          );
        });
      });

      test('XDP passes up, unchanged, whatever it cannot finish', async () => {
        await open();
        rig.ingress(UPLINK, next);
        const hard = [
          build({ ...next, from: [outsider, 40001] }),
          build({ ...next, hops: 1 }),
          build({ ...next, checksum: 'unfinished' }),
          build({ ...next, payload: Buffer.alloc(FAR_MTU) }),
          ...fragmentsOf({ ...next, payload: Buffer.alloc(100) }, 1, 64),
        ];
        for (const packet of hard) expect(rig.xdp(packet), 'next', packet);
      });

      test('a packet that is too big is answered in place', async () => {
        await open();
        const big = build({ ...next, payload: Buffer.alloc(FAR_MTU) });
        const quoted = big.subarray(0, family === 'IPv4' ? 40 : 60);
        expect(
          rig.ingress(UPLINK, big),
          'redirect',
          icmp(node, outsider, { tooBigFor: FAR_MTU }, quoted),
        );
      });

      test('a GSO packet is measured by its segments', async () => {
        const wire = await open();
        const payload = Buffer.alloc(3000);
        const result = rig.ingress(UPLINK, { ...next, payload }, { segmentSize: 1000 });
        expect(result, 'redirect', { ...wire, payload, hops: 63 });
      });

      test('fragments take it too, if the first one fits', async () => {
        const wire = await open();
        const payload = Buffer.alloc(100);
        const expected = fragmentsOf({ ...wire, payload, hops: 63 }, 2, 64);
        fragmentsOf({ ...next, payload }, 2, 64).forEach((fragment, i) => {
          expect(rig.ingress(UPLINK, fragment), 'redirect', expected[i]);
        });
      });

      test('larger fragments, and dying packets, are left to the stack', async () => {
        await open();
        expect(rig.ingress(UPLINK, { ...next, hops: 1 }), 'next', { ...inner, hops: 1 });
        const payload = Buffer.alloc(1500);
        const expected = fragmentsOf({ ...inner, payload }, 3, 1400);
        fragmentsOf({ ...next, payload }, 3, 1400).forEach((fragment, i) => {
          expect(rig.ingress(UPLINK, fragment), 'next', expected[i]);
        });
      });

      for (const [reason, prepare] of Object.entries({
        'the first packet never came out unchanged': async () => {
          await rig.exposeNodePort(protocol, family, 30080, [inner.to]);
          rig.ingress(UPLINK, first);
        },
        'netfilter marked it': () => open(UPLINK, 0x80),
        'the stack routed it another way': () => open(POD_VETH),
        'it is switched off': () => {
          rig.configure({ flags: 0 });
          return open();
        },
      })) {
        test(`there is no short cut if ${reason}`, async () => {
          await prepare();
          expect(rig.ingress(UPLINK, next), 'next', inner);
          expect(rig.xdp(next), 'next', next);
        });
      }
    });
  }
}
