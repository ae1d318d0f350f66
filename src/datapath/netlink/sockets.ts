// The node's UDP sockets, through sock_diag.
import { type Address, readAddress } from '../../net/address.ts';
import { addon } from '../bpf/addon.ts';
import { be16, u32 } from '../maps/codec.ts';
import { AF_INET, AF_INET6, message, NLM_F_ACK, NLM_F_REQUEST, parseAnswer } from './message.ts';
import { dumpFrom } from './request.ts';

const NETLINK_SOCK_DIAG = 4;
const SOCK_DIAG_BY_FAMILY = 20;
const SOCK_DESTROY = 21;
const IPPROTO_UDP = 17;
/** Offsets in `struct inet_diag_sockid`, which starts at byte 4 of an answer. */
const ID = { PORT: 0, PEER: 20, COOKIE: 40, END: 48 };

export interface UdpSocket {
  readonly cookie: bigint;
  readonly port: number;
  /** Unspecified unless the socket is connected. */
  readonly peer: Address;
  /** Disconnects the socket, whose owner then gets ECONNABORTED. */
  abort(): Promise<void>;
}

export async function listUdpSockets(): Promise<UdpSocket[]> {
  const sockets = [];
  for (const family of [AF_INET, AF_INET6]) {
    const everyState = Buffer.from([family, IPPROTO_UDP, 0, 0, 0xff, 0xff, 0xff, 0xff]);
    const any = Buffer.alloc(ID.END);
    for (const answer of await dumpFrom(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, everyState, any)) {
      const id = answer.subarray(4, 4 + ID.END);
      const destroy = message(SOCK_DESTROY, NLM_F_REQUEST | NLM_F_ACK, [everyState, id]);
      sockets.push({
        cookie: BigInt(u32.read(id, ID.COOKIE)) | (BigInt(u32.read(id, ID.COOKIE + 4)) << 32n),
        port: be16.read(id, ID.PORT),
        peer:
          family === AF_INET
            ? id.subarray(ID.PEER, ID.PEER + 4).join('.')
            : readAddress(id, ID.PEER),
        abort: async () => void parseAnswer(await addon.netlinkRequest(NETLINK_SOCK_DIAG, destroy)),
      });
    }
  }
  return sockets;
}
