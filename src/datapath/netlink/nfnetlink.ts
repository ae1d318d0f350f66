// Requests to netfilter's netlink subsystems.
import { closeSync } from 'node:fs';
import { addon } from '../bpf/addon.ts';
import {
  Attributes,
  message,
  NETLINK_NETFILTER,
  NFGENMSG_BYTES,
  NLM_F_ACK,
  NLM_F_REQUEST,
  parseAnswer,
} from './message.ts';
import { transaction, trialOf } from './nft-messages.ts';
import { dumpFrom } from './request.ts';

export function nfgenmsg(family: number): Buffer {
  return Buffer.from([family, 0, 0, 0]);
}

export function attributesOf(payload: Buffer): Attributes {
  return new Attributes(payload, NFGENMSG_BYTES);
}

export function list(type: number, family: number, ...attributes: Buffer[]): Promise<Buffer[]> {
  return dumpFrom(NETLINK_NETFILTER, type, nfgenmsg(family), ...attributes);
}

export async function get(
  type: number,
  family: number,
  ...attributes: Buffer[]
): Promise<Attributes> {
  const question = message(type, NLM_F_REQUEST | NLM_F_ACK, [nfgenmsg(family), ...attributes]);
  const [payload = Buffer.alloc(0)] = parseAnswer(
    await addon.netlinkRequest(NETLINK_NETFILTER, question),
  ).payloads;
  return attributesOf(payload);
}

/** All of the changes take effect, or none. */
export function commitNftables(changes: readonly Buffer[]): void {
  exchange(transaction(changes));
}

/** Fails if the kernel would refuse the changes, and makes none of them. */
export function checkNftables(changes: readonly Buffer[]): void {
  exchange(trialOf(changes));
}

function exchange(batch: Buffer): void {
  const { fd } = addon.netlinkOpen(NETLINK_NETFILTER);
  try {
    parseAnswer(addon.netlinkExchange(fd, batch));
  } finally {
    closeSync(fd);
  }
}
