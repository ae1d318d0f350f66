import { setImmediate as nextTurn } from 'node:timers/promises';
import { attribute, Attributes } from '../../../datapath/netlink/message.ts';
import { NFT } from '../../../datapath/netlink/nft-messages.ts';
import { type NftTable, nftFamilyNumber } from '../nft-tables.ts';
import type { Slice } from './model.ts';
import { type Element, type Range, Values, type Verdict } from './values.ts';
import { attributesOf, get, list } from '../../../datapath/netlink/nfnetlink.ts';
import { inTurns } from '../../../turns.ts';
import { valueIn } from './nft-registers.ts';
import { decodeVerdict } from './nft-rule.ts';

const SET = { TABLE: 1, NAME: 2, FLAGS: 3, ELEMENTS: 3, DATA_TYPE: 6, EXPRESSIONS: [17, 18] };
const SET_FLAG = { ANONYMOUS: 0x1, INTERVAL: 0x4, CONCATENATED_RANGES: 0x80 };
const ELEMENT = { KEY: 1, DATA: 2, FLAGS: 3, KEY_END: 10, EXPRESSIONS: [7, 9, 11] };
const VERDICT_TYPE = 0xffffff00;
/** A larger one is left unread. */
const MOST_ELEMENTS = 16_384;
const INTERVAL_END = 1;

interface Entry {
  /** Undefined in the catch-all element. */
  readonly key: Buffer | undefined;
  readonly keyEnd: Buffer | undefined;
  readonly endsInterval: boolean;
  readonly verdict: Verdict | undefined;
}

/** The elements of an anonymous set or of a verdict map. Of another set, only whether it is stateful. */
export async function readNftSet(
  table: NftTable,
  name: string,
  slices: readonly Slice[],
): Promise<Values> {
  const which = [
    nftFamilyNumber(table),
    attribute(SET.TABLE, table.name),
    attribute(SET.NAME, name),
  ] as const;
  const set = await get(NFT.GETSET, ...which);
  if (SET.EXPRESSIONS.some((type) => set.bytes(type))) return Values.STATEFUL;
  const flags = set.bigEndian(SET.FLAGS) ?? 0;
  const isWanted = flags & SET_FLAG.ANONYMOUS || set.bigEndian(SET.DATA_TYPE) === VERDICT_TYPE;

  const entries: Entry[] = [];
  for (const payload of await list(NFT.GETSETELEM, ...which)) {
    if (hasStatefulElement(payload)) return Values.STATEFUL;
    if (isWanted && entries.length <= MOST_ELEMENTS)
      entries.push(...attributesOf(payload).list(SET.ELEMENTS).map(entryOf));
    await nextTurn();
  }
  if (!isWanted || entries.length > MOST_ELEMENTS) return Values.UNREAD;

  const hasBounds = flags & SET_FLAG.INTERVAL && !(flags & SET_FLAG.CONCATENATED_RANGES);
  const elements: Element[] = [];
  const keyed = entries.flatMap((entry) => (entry.key ? { ...entry, key: entry.key } : []));
  // An interval is two elements: its first key, and the first key after it.
  if (hasBounds)
    keyed.sort((a, b) => a.key.compare(b.key) || Number(b.endsInterval) - Number(a.endsInterval));
  await inTurns(keyed.entries(), ([i, { key, keyEnd = key, endsInterval, verdict }]) => {
    const rangeOf = (slice: Slice): Range => {
      if (!hasBounds || slice.length === 0) return [valueIn(key, slice), valueIn(keyEnd, slice)];
      const next = keyed[i + 1]?.key;
      return [
        valueIn(key, slice),
        (next ? valueIn(next, slice) : 1n << BigInt(8 * slice.length)) - 1n,
      ];
    };
    if (!endsInterval) elements.push({ ranges: slices.map(rangeOf), verdict });
  });
  const catchAll = entries.find(({ key }) => !key);
  if (catchAll) elements.push({ ranges: slices.map(() => undefined), verdict: catchAll.verdict });
  return new Values(elements);
}

/** For a message that lists elements. One may have a counter, limit or quota of its own. */
export function hasStatefulElement(payload: Buffer): boolean {
  return attributesOf(payload)
    .list(SET.ELEMENTS)
    .some((element) => ELEMENT.EXPRESSIONS.some((type) => element.bytes(type)));
}

function entryOf(element: Attributes): Entry {
  return {
    key: element.nested(ELEMENT.KEY).bytes(1),
    keyEnd: element.nested(ELEMENT.KEY_END).bytes(1),
    endsInterval: ((element.bigEndian(ELEMENT.FLAGS) ?? 0) & INTERVAL_END) !== 0,
    verdict: decodeVerdict(element.nested(ELEMENT.DATA))?.verdict,
  };
}
