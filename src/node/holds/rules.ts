// The holds that the node's firewall calls for. Nothing here has effects.
import type { Hold, Traffic } from '../../datapath/fastpath/holds.ts';
import { FAMILIES, type Family, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { inTurns, someInTurns } from '../../turns.ts';
import { describeRule } from '../observe/rules/describe.ts';
import {
  type BaseChain,
  CT_STATE,
  ETHER_TYPES,
  FAMILY_NUMBERS,
  type Hook,
  ROUTE_TYPE,
  type Table,
} from '../observe/rules/model.ts';
import {
  SHORT_PROTOCOLS,
  type ShortProtocol,
  SKIPPING_FLAGS,
  tellingTests,
} from '../observe/rules/short-flows.ts';
import type { Packets } from '../observe/rules/truth.ts';
import { MergedHolds } from './merge.ts';
import { type DeviceFinder, scopesOf } from './scope.ts';
import { findPerPacketRules, perPacketOf } from './walk.ts';

const CONNTRACK_PRIORITY = -200;
const DONT_FRAGMENT = 0x4000n;
const FORWARDED: readonly Hook[] = ['ingress', 'prerouting', 'forward', 'postrouting', 'egress'];

/** A class of packets that the fast path may take. */
interface Kind {
  readonly traffic: Traffic;
  readonly family: Family;
  readonly protocol: 'TCP' | 'UDP';
  readonly state: bigint;
  readonly port?: number;
}

const FLOWS = FAMILIES.flatMap((family): Kind[] => [
  { traffic: 'answered', family, protocol: 'TCP', state: CT_STATE.established },
  { traffic: 'answered', family, protocol: 'UDP', state: CT_STATE.established },
  // Each packet of a one-way stream is new to conntrack.
  { traffic: 'unanswered', family, protocol: 'UDP', state: CT_STATE.new },
  { traffic: 'unanswered', family, protocol: 'TCP', state: CT_STATE.untracked },
  { traffic: 'unanswered', family, protocol: 'UDP', state: CT_STATE.untracked },
  { traffic: 'short', family, protocol: 'TCP', state: CT_STATE.established },
  { traffic: 'short', family, protocol: 'UDP', state: CT_STATE.established },
]);

export async function holdsOfRules(
  tables: readonly Table[],
  tunnelPorts: readonly number[],
  devicesOf: DeviceFinder,
): Promise<Hold[]> {
  const tunnels = tunnelPorts.flatMap((port) =>
    [CT_STATE.new, CT_STATE.untracked].map((state): Kind => ({
      traffic: 'tunnel',
      family: 'IPv4',
      protocol: 'UDP',
      state,
      port,
    })),
  );
  const holds = new MergedHolds();
  for (const table of tables) {
    const kinds = await kindsToWalk(table, [...FLOWS, ...tunnels]);
    for (const base of table.bases) {
      for (const kind of kinds.filter((each) => meets(each, table, base))) {
        const short = kind.traffic === 'short' ? kind.protocol : undefined;
        const findings = await findPerPacketRules(table, base, packetsOf(kind, base), short);
        await inTurns(findings, ({ rule, name, guards }) => {
          const { traffic, family, protocol } = kind;
          const cause = `${name} in ${describeRule(table, rule)}`;
          const all = base.devices ? [base.devices, ...guards] : guards;
          for (const scope of scopesOf(all, table, family, devicesOf))
            holds.add({ reason: 'rules', cause, traffic: [traffic], family, protocol, ...scope });
        });
      }
    }
  }
  return holds.fitted();
}

/** Most tables have no rule that could cause a hold. */
async function kindsToWalk(table: Table, kinds: readonly Kind[]): Promise<readonly Kind[]> {
  const rules = [...table.outlines.values()].flat();
  if (await someInTurns(rules, (rule) => perPacketOf(rule, table))) return kinds;
  const told: ShortProtocol[] = [];
  for (const protocol of SHORT_PROTOCOLS)
    if (await someInTurns(rules, (rule) => tellingTests(rule, protocol).length))
      told.push(protocol);
  return kinds.filter(({ traffic, protocol }) => traffic === 'short' && told.includes(protocol));
}

function meets({ traffic, family }: Kind, table: Table, { type, hook }: BaseChain): boolean {
  // A NAT chain sees only a flow's first packet.
  if (type === 'nat' || !table.families.includes(family)) return false;
  // What the node routes to or from a bridge meets that bridge's input and output chains.
  if (type === 'bridge') return true;
  return traffic === 'tunnel' ? hook !== 'forward' : FORWARDED.includes(hook);
}

function packetsOf({ traffic, family, protocol, state, port }: Kind, base: BaseChain): Packets {
  const { type, hook, priority } = base;
  const isEarly = hook === 'prerouting' || hook === 'output';
  const mayPrecedeConntrack =
    type === 'bridge' || hook === 'ingress' || (isEarly && priority <= CONNTRACK_PRIORITY);
  const arrivesHere = port !== undefined && (hook === 'prerouting' || hook === 'input');
  return {
    family: [FAMILY_NUMBERS[family]],
    etherType: [ETHER_TYPES[family]],
    protocol: [BigInt(PROTOCOL_NUMBERS[protocol])],
    ctState: mayPrecedeConntrack ? [state, CT_STATE.invalid] : [state],
    tcpFlags: SKIPPING_FLAGS[traffic === 'short' ? 'young' : 'busy'],
    fragment: [0n, DONT_FRAGMENT],
    hasExtensionHeader: [0n],
    dport: port === undefined ? undefined : [BigInt(port)],
    daddrType: arrivesHere ? [ROUTE_TYPE.local] : undefined,
  };
}
