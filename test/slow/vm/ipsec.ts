// Policy-based IPsec between two nodes, as flannel's ipsec back end or strongSwan leaves it.
import { randomBytes } from 'node:crypto';
import { CLUSTER_CIDRS, FAMILIES, forBothFamilies, run } from '../../lab/index.ts';

const CIPHER = 'rfc4106(gcm(aes))';

/** Requires ESP for all that one node or its pods exchange with the other's pods. */
export async function encryptBetween(first, second) {
  await run(['modprobe', '--all', 'xfrm_user', 'esp4', 'esp6']);
  const directions = [
    [first, second],
    [second, first],
  ];
  for (const family of FAMILIES) {
    for (const [from, to] of directions) {
      const ends = `src ${from.address[family]} dst ${to.address[family]} proto esp`;
      const mode = 'mode tunnel reqid 1';
      const key = `0x${randomBytes(20).toString('hex')}`;
      const state = `xfrm state add ${ends} spi ${0x100 + from.number} ${mode} aead ${CIPHER} ${key} 128`;
      const selectors = [
        [from.podCidrs, to.podCidrs],
        [from.address, to.podCidrs],
        [from.podCidrs, to.address],
      ].map(([source, destination]) => `src ${source[family]} dst ${destination[family]}`);
      const policies = (direction) =>
        selectors.map(
          (selector) => `xfrm policy add ${selector} dir ${direction} tmpl ${ends} ${mode}`,
        );
      await from.ip(state, ...policies('out'));
      await to.ip(state, ...policies('in'), ...policies('fwd'));
    }
  }
}

/** Starts to count, on the nodes' network, ESP packets and those that show a pod's address. */
export async function watchWire(router) {
  await router.nft(`
    table bridge wire {
      counter encrypted {}
      counter clear {}
      chain watch {
        type filter hook prerouting priority 0
        meta l4proto esp counter name encrypted
        ${forBothFamilies(
          (ip, family) => `
            meta l4proto { tcp, udp } ${ip} saddr ${CLUSTER_CIDRS[family]} counter name clear
            meta l4proto { tcp, udp } ${ip} daddr ${CLUSTER_CIDRS[family]} counter name clear`,
        )}
      }
    }`);
  const count = async (name) =>
    Number(
      /packets (\d+)/.exec(
        await router.run(['nft', 'reset', 'counter', 'bridge', 'wire', name]),
      )[1],
    );
  return async () => ({ esp: await count('encrypted'), clear: await count('clear') });
}
