// The little that a hand-back asks of nftables. It goes over netlink, so that it does not matter
// whether `nft` is installed, or can print the node's rules.
import { closeSync } from 'node:fs';
import { addon } from '../../datapath/bpf/addon.ts';
import {
  attribute,
  message,
  nested,
  NETLINK_NETFILTER,
  NLM_F_CREATE,
  NLM_F_REQUEST,
  parseAnswer,
} from '../../datapath/netlink/message.ts';
import * as nft from '../../datapath/netlink/nft-expressions.ts';
import { HOOKS, transaction } from '../../datapath/netlink/nft-messages.ts';
import { dumpFrom } from '../../datapath/netlink/request.ts';
import { hasErrno, messageOf } from '../../errors.ts';
import { type Family, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { NFT } from '../nftables.ts';

const NFPROTO = { inet: 1, IPv4: 2, IPv6: 10 };
const AFTER_CONNTRACK = -199;
const NFT_TABLE_F_OWNER = 2;
const GUARD_TABLE = 'holdfast-hand-back';

const headerOf = (family: keyof typeof NFPROTO): Buffer => Buffer.from([NFPROTO[family], 0, 0, 0]);

export async function chainHasRules(
  family: Family,
  table: string,
  chain: string,
): Promise<boolean> {
  const question = [headerOf(family), attribute(1, table), attribute(2, chain)];
  try {
    return (await dumpFrom(NETLINK_NETFILTER, NFT.GETRULE, ...question)).length > 0;
  } catch (error) {
    // A kernel without nftables.
    if (hasErrno(error, 'EINVAL', 'EPROTONOSUPPORT')) return false;
    throw error;
  }
}

/**
 * Replacing a conntrack entry takes several steps. A TCP segment that came between two would be
 * picked up as a new connection, get another port, and draw a reset. So while `work` runs, such
 * segments are dropped, to be sent again. The table belongs to a socket, and goes if we are killed.
 */
export async function withoutTcpPickUp<T>(
  work: () => Promise<T>,
  onUnguarded: (reason: string) => void,
): Promise<T> {
  const { fd } = addon.netlinkOpen(NETLINK_NETFILTER);
  try {
    try {
      parseAnswer(addon.netlinkExchange(fd, transaction(guardTable())));
    } catch (error) {
      onUnguarded(messageOf(error));
    }
    return await work();
  } finally {
    closeSync(fd);
  }
}

function guardTable(): Buffer[] {
  const create = (type: number, ...attributes: Buffer[]): Buffer =>
    message(type, NLM_F_REQUEST | NLM_F_CREATE, [
      headerOf('inet'),
      attribute(1, GUARD_TABLE),
      ...attributes,
    ]);
  return [
    create(NFT.NEWTABLE, nft.bigEndian(2, NFT_TABLE_F_OWNER)),
    ...(['prerouting', 'output'] as const).flatMap((chain) => {
      const hook = nested(4, nft.bigEndian(1, HOOKS[chain]), nft.bigEndian(2, AFTER_CONNTRACK));
      return [
        create(NFT.NEWCHAIN, attribute(3, chain), hook),
        create(NFT.NEWRULE, attribute(2, chain), nested(4, ...dropPickUp())),
      ];
    }),
  ];
}

/** `ct status ! confirmed meta l4proto tcp tcp flags & ack == ack drop` */
function dropPickUp(): nft.Expression[] {
  const [NFT_REG32_00, NFT_CT_STATUS, IPS_CONFIRMED] = [8, 2, 8];
  const [TCP_FLAGS_OFFSET, ACK] = [13, Buffer.of(0x10)];
  const status = nested(2, nft.bigEndian(1, NFT_REG32_00), nft.bigEndian(2, NFT_CT_STATUS));
  return [
    nested(1, attribute(1, 'ct'), status),
    nft.bitwise(IPS_CONFIRMED),
    nft.compare('==', 0),
    nft.loadMeta('l4proto'),
    nft.compare('==', Buffer.of(PROTOCOL_NUMBERS.TCP)),
    nft.loadPayload('transport', TCP_FLAGS_OFFSET, 1),
    nft.bitwise(ACK),
    nft.compare('==', ACK),
    nft.drop(),
  ];
}
