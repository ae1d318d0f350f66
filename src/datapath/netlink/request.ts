import { inTurns } from '../../turns.ts';
import { addon } from '../bpf/addon.ts';
import {
  addToAnswer,
  type Answer,
  message,
  messagesIn,
  NETLINK_ROUTE,
  NLM_F_ACK,
  NLM_F_DUMP,
  NLM_F_REQUEST,
  parseAnswer,
} from './message.ts';

const DUMP_ATTEMPTS = 20;

export async function request(type: number, flags: number, ...parts: Buffer[]): Promise<void> {
  parseAnswer(
    await addon.netlinkRequest(
      NETLINK_ROUTE,
      message(type, NLM_F_REQUEST | NLM_F_ACK | flags, parts),
    ),
  );
}

export function dump(type: number, ...parts: Buffer[]): Promise<Buffer[]> {
  return dumpFrom(NETLINK_ROUTE, type, ...parts);
}

/** Never returns a dump that may have a gap: what is missing from one gets detached or deleted. */
export async function dumpFrom(
  protocol: number,
  type: number,
  ...parts: Buffer[]
): Promise<Buffer[]> {
  const question = message(type, NLM_F_REQUEST | NLM_F_DUMP, parts);
  for (let attempt = 0; attempt < DUMP_ATTEMPTS; attempt++) {
    const answer: Answer = { payloads: [], interrupted: false };
    const bytes = await addon.netlinkRequest(protocol, question);
    await inTurns(messagesIn(bytes), (each) => addToAnswer(answer, each));
    if (!answer.interrupted) return answer.payloads;
  }
  throw new Error('the network configuration kept changing while it was being read');
}
