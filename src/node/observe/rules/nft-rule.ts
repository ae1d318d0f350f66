// Decodes the expressions of one nftables rule. Attribute numbers are those of nf_tables.h.
import type { Attributes } from '../../../datapath/netlink/message.ts';
import { FAMILIES, type Family } from '../../../net/address.ts';
import {
  ACCEPT,
  type Action,
  DROP,
  equals,
  ETHER_TYPES,
  FAMILY_NUMBERS,
  type Match,
  RETURN,
  type Rule,
  transfer,
  UNKNOWN_OF_FLOW,
  varying,
} from './model.ts';
import { type Range, Values } from './values.ts';
import { type Part, partsOfHeader, Registers, valueIn } from './nft-registers.ts';
import {
  derivedFrom,
  Expression,
  isOfFlow,
  loadOf,
  type Protocols,
  VERDICT_REGISTER,
} from './nft-loads.ts';
import { assemble, canVary, COUNTER, type Step } from './per-packet.ts';
import { cString, decodeMatch, decodeTarget, type Extension } from './xt.ts';

const RULE = { CHAIN: 2, EXPRESSIONS: 4, USERDATA: 7 };
const DATA_VERDICT = 2;
const META = { PRIORITY: 2, MARK: 3 };
const CT_MARK = 3;
const CT_HELPER_OBJECT = 3;
const TCP = 6n;
/** Loading one of conntrack's addresses ends the rule for a packet of the other family. */
const CT_KEY_FAMILIES: Readonly<Record<number, Family>> = {
  19: 'IPv4',
  20: 'IPv4',
  21: 'IPv6',
  22: 'IPv6',
};

/** The statements that need no decoding. Any that is not here or in `Decoder` counts as stateful. */
const ACTIONS: Readonly<Record<string, Omit<Action, 'name'>>> = {
  reject: DROP,
  masq: ACCEPT,
  nat: ACCEPT,
  redir: ACCEPT,
  tproxy: {},
  notrack: {},
  queue: { ...ACCEPT, isPerPacket: true },
  fwd: { ...ACCEPT, isPerPacket: true },
};

export function decodeVerdict(data: Attributes): Action | undefined {
  const verdict = data.nested(DATA_VERDICT);
  const chain = verdict.text(2) ?? '';
  const byCode: Readonly<Record<number, Action>> = {
    0: DROP,
    1: ACCEPT,
    [-3]: transfer('jump', chain),
    [-4]: transfer('goto', chain),
    [-5]: RETURN,
  };
  const code = verdict.bytes(1)?.readInt32BE();
  return code === undefined ? undefined : byCode[code];
}

/** `family` is undefined in a table that has both. */
export function decodeRule(rule: Attributes, number: number, family: Family | undefined): Rule {
  const decoder = new Decoder(family);
  for (const expression of rule.list(RULE.EXPRESSIONS)) decoder.add(new Expression(expression));
  const { steps, verdictMap, comment = commentIn(rule.bytes(RULE.USERDATA)) } = decoder;
  return { chain: rule.text(RULE.CHAIN) ?? '', number, comment, ...assemble(steps, verdictMap) };
}

/** User data is a list of type, length and value, where a comment has type 0 and comes first. */
function commentIn(userData: Buffer | undefined): string | undefined {
  return userData?.[0] === 0 ? cString(userData.subarray(2)) : undefined;
}

class Decoder {
  readonly steps: Step[] = [];
  verdictMap: Match | undefined;
  comment: string | undefined;
  readonly #registers = new Registers();
  readonly #protocols: Protocols;

  constructor(family: Family | undefined) {
    this.#protocols = { family, isTcp: false };
  }

  add(e: Expression): void {
    const load = loadOf(e, this.#registers, this.#protocols);
    if (load) this.#registers.load(...load);
    else this.steps.push(...this.#stepsOf(e));
    const family = e.name === 'ct' ? CT_KEY_FAMILIES[e.number(2)] : undefined;
    if (family) this.steps.push(equals({ field: 'family' }, FAMILY_NUMBERS[family]));
  }

  #stepsOf(e: Expression): Step[] {
    const read = (type: number): Part[] => this.#registers.read(e.number(type));
    const set = (source: number, isRepeated: boolean): Step[] => [
      ...(read(source).some(isOfFlow) ? [UNKNOWN_OF_FLOW] : []),
      { name: `${e.name} set`, isPerPacket: !isRepeated || canVary(derivedFrom(read(source))) },
    ];
    switch (e.name) {
      case 'cmp':
        return [this.#compare(read(1), e.number(2), e.constant(3))];
      case 'range':
        return [
          test(read(1), e.number(2) === 1, (part) => [
            valueIn(e.constant(3), part),
            valueIn(e.constant(4), part),
          ]),
        ];
      case 'lookup':
        return this.#lookUp(e, read(2));
      case 'match': {
        const extension = this.#extension(e);
        if (extension.name === 'comment') this.comment = cString(extension.info);
        return decodeMatch(extension);
      }
      case 'target':
        return decodeTarget(this.#extension(e));
      case 'immediate': {
        const action = decodeVerdict(e.data.nested(2));
        return action ? [action] : [];
      }
      case 'counter':
        return [COUNTER];
      case 'log':
        return [{ name: e.has(1) ? 'nflog' : 'log', isPerPacket: true }];
      case 'meta':
        return set(3, Object.values(META).includes(e.number(2)));
      case 'ct':
        // The programs compare the marks of two flows, but not their labels.
        return [...(e.number(2) === CT_MARK ? [] : [UNKNOWN_OF_FLOW]), ...set(4, true)];
      case 'payload':
        return set(5, false);
      case 'objref':
        if (e.number(1) === CT_HELPER_OBJECT) return [{ name: `ct helper set "${e.text(2)}"` }];
        return [varying('a named counter, limit or quota', true)];
      default:
        return [e.name in ACTIONS ? { ...ACTIONS[e.name], name: e.name } : varying(e.name, true)];
    }
  }

  #lookUp(e: Expression, keys: readonly Part[]): Step[] {
    const isVerdictMap = e.has(3) && e.number(3) === VERDICT_REGISTER;
    const values = { kind: 'nftables', name: e.text(1), slices: keys, isVerdictMap } as const;
    const match = { keys, values, negated: (e.number(5) & 1) !== 0 };
    if (isVerdictMap) {
      this.verdictMap = match;
      return [];
    }
    if (e.has(3)) this.#registers.load(e.number(3), [derivedFrom(keys)]);
    return [match];
  }

  #extension(e: Expression): Extension {
    const info = e.data.bytes(3) ?? Buffer.alloc(0);
    return {
      name: e.text(1),
      revision: e.number(2),
      info,
      family: this.#protocols.family ?? 'IPv4',
    };
  }

  #compare(loaded: readonly Part[], operator: number, constant: Buffer): Match {
    const NOT_EQUAL = 1;
    // For a prefix of whole bytes, nft compares fewer bytes than it may have loaded.
    const parts = loaded.map((part) =>
      part.length > constant.length && !part.hostOrder
        ? (partsOfHeader([part], 0, constant.length)[0] ?? part)
        : part,
    );
    return test(parts, operator === NOT_EQUAL, (part) => {
      const [value, most] = [valueIn(constant, part), (1n << BigInt(8 * part.length)) - 1n];
      if (operator === 0) this.#learn(part, value);
      const ranges: Range[] = [
        [value, value],
        [value, value],
        [0n, value - 1n],
        [0n, value],
        [value + 1n, most],
      ];
      return ranges[operator] ?? [value, most];
    });
  }

  /** nft tests the family before it reads an IP header, and the protocol before TCP's. */
  #learn({ field }: Part, value: bigint): void {
    const known = this.#protocols;
    if (field === 'protocol') known.isTcp = value === TCP;
    if (field !== 'family' && field !== 'etherType') return;
    const numbers = field === 'family' ? FAMILY_NUMBERS : ETHER_TYPES;
    known.family = FAMILIES.find((family) => numbers[family] === value) ?? known.family;
  }
}

function test(keys: readonly Part[], negated: boolean, rangeOf: (part: Part) => Range): Match {
  return { keys, values: new Values([{ ranges: keys.map(rangeOf) }]), negated };
}
