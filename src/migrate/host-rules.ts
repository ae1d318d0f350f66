// Netfilter sees a Service's traffic as going from client to backend, with no NAT of its own. This
// finds the rules that count on seeing it otherwise.
import { addressBytes, familyOf, joinHostPort, parseAddress } from '../net/address.ts';
import { parseCidr, wideLengthOf } from '../net/cidr.ts';
import type { Service } from '../kube/objects.ts';
import { foreignRules, type RuleSet, unquoted } from './iptables-rules.ts';
import type { Netfilter } from './netfilter.ts';
import { isKubeProxyTable, KEEP_NAT_TABLE, NFT_FAMILIES, type NftTable } from './nftables.ts';
import { runTool } from './tools.ts';

export interface AffectedRule {
  readonly place: string;
  readonly rule: string;
  /** Why it stops matching, and what to do. */
  readonly advice: string;
}

/** What a rule asks of a packet's destination. */
interface Match {
  readonly place: string;
  readonly rule: string;
  readonly addresses: readonly string[];
  readonly ports: readonly string[];
  readonly natState: boolean;
}

interface Frontend {
  readonly name: string;
  /** The address's 128 bits, as text, so that a network is a prefix. Undefined for a NodePort. */
  readonly bits: string | undefined;
  readonly port: number;
}

const DEFAULT_NODE_PORTS = { first: 30000, last: 32767 };
/** A range that starts lower means "any port", and goes on matching. */
const LOWEST_NODE_PORT = 1025;

/** With `services` unknown, only DNAT state and the usual NodePort range are looked for. */
export async function findAffectedRules(
  netfilter: Netfilter,
  services: Iterable<Service> | undefined,
): Promise<AffectedRule[]> {
  const matches = netfilter.ruleSets.flatMap(iptablesMatches);
  for (const table of nativeTables(netfilter)) {
    const args = ['--numeric-protocol', '--terse', 'list', 'table', table.family, table.name];
    // A table may have gone since it was listed, or be too new for this nft.
    matches.push(...nftMatches(table, await runTool({ program: 'nft', args }).catch(() => '')));
  }

  const frontends = services ? [...services].flatMap(frontendsOf) : usualNodePorts();
  const affected = matches.flatMap((match) => {
    const advice = adviceFor(match, frontends);
    return advice ? [{ place: match.place, rule: match.rule, advice }] : [];
  });
  return [...netfilter.ruleSets.flatMap(acceptsByMark), ...affected];
}

function adviceFor(
  { addresses, ports, natState }: Match,
  frontends: readonly Frontend[],
): string | undefined {
  const instead = "match on the backends' addresses and ports";
  if (natState) return `conntrack will not see Service traffic as translated: ${instead}`;

  const networks = addresses.flatMap(networkBits);
  const ranges = ports.map((range) => range.split(/[:-]/).map(Number));
  if (networks.length === 0 && ranges.length === 0) return undefined;
  const hit = frontends.find(({ bits, port }) => {
    const range = ranges.find(([first = 0, last = first]) => first <= port && port <= last);
    if (bits === undefined) return (range?.[0] ?? 0) >= LOWEST_NODE_PORT;
    return (ranges.length === 0 || range) && networks.some((network) => bits.startsWith(network));
  });
  return hit && `netfilter will not see ${hit.name}: ${instead}`;
}

/** kube-proxy gets the first packet of an outside connection past FORWARD by marking it. */
function acceptsByMark({ tool, tables }: RuleSet): AffectedRule[] {
  const filter = tables.find(({ name }) => name === 'filter');
  if (!filter?.chains.has('KUBE-FORWARD')) return [];
  const closed =
    filter.chains.get('FORWARD')?.policy === 'DROP' ||
    filter.rules.some(({ chain, spec }) => chain === 'FORWARD' && /^-j (DROP|REJECT)/.test(spec));
  const advice =
    "FORWARD refuses by default and Holdfast sets no mark: make sure that another rule, as most CNIs add, accepts new connections to the backends' addresses";
  return filter.rules
    .filter(({ chain, spec }) => closed && chain === 'KUBE-FORWARD' && spec.includes('--mark '))
    .map(({ spec }) => ({ place: `${tool} filter KUBE-FORWARD`, rule: spec, advice }));
}

function iptablesMatches({ tool, tables }: RuleSet): Match[] {
  return tables.flatMap((table) =>
    foreignRules(table).map(({ chain, spec }) => {
      const options = ` ${unquoted(spec)}`;
      return {
        place: `${tool} ${table.name} ${chain}`,
        rule: spec,
        addresses: operands(options, / -d (\S+)/g),
        ports: operands(options, / --dports? (\S+)/g),
        natState: / --ctstate \S*DNAT| --ctorigdst/.test(options),
      };
    }),
  );
}

/** The tables that are neither a proxy's nor already read through iptables. */
function nativeTables({ nftTables, ruleSets }: Netfilter): NftTable[] {
  const read = ruleSets
    .filter(({ tool }) => tool.endsWith('-nft'))
    .flatMap(({ family, tables }) => tables.map(({ name }) => `${NFT_FAMILIES[family]} ${name}`));
  return (
    nftTables
      .filter((table) => !isKubeProxyTable(table) && table.name !== KEEP_NAT_TABLE)
      .filter(({ family, name }) => !read.includes(`${family} ${name}`))
      // nft reads its arguments as a script.
      .filter(({ name }) => /^[\w./-]+$/.test(name))
  );
}

function nftMatches({ family, name }: NftTable, listing: string): Match[] {
  let chain: string | undefined;
  return listing.split('\n').flatMap((line) => {
    if (/^\t\S/.test(line)) chain = /^\tchain (\S+)/.exec(line)?.[1];
    if (chain === undefined || !line.startsWith('\t\t')) return [];
    const rule = unquoted(line);
    return {
      place: `nftables ${family} ${name} ${chain}`,
      rule: line.trim(),
      addresses: operands(rule, /\bdaddr (?:!= )?(?:\{ ([^}]*) \}|(\S+))/g),
      ports: operands(rule, /\bdport (?:!= )?(?:\{ ([^}]*) \}|(\S+))/g),
      natState: /\bct (status [^;]*?\bdnat|original (ip6? daddr|proto-dst))/.test(rule),
    };
  });
}

function operands(rule: string, pattern: RegExp): string[] {
  return [...rule.matchAll(pattern)].flatMap(([, first, second]) =>
    (first ?? second ?? '').split(/, ?/),
  );
}

function frontendsOf({
  key,
  clusterIPs,
  externalIPs,
  loadBalancerIPs,
  ports,
}: Service): Frontend[] {
  return ports.flatMap(({ port, nodePort }) => [
    ...[...clusterIPs, ...externalIPs, ...loadBalancerIPs].map((address) => ({
      name: `${joinHostPort(address, port)} (${key})`,
      bits: bitsOf(address),
      port,
    })),
    ...(nodePort
      ? [{ name: `NodePort ${nodePort} (${key})`, bits: undefined, port: nodePort }]
      : []),
  ]);
}

function usualNodePorts(): Frontend[] {
  const { first, last } = DEFAULT_NODE_PORTS;
  return Array.from({ length: last - first + 1 }, (_, i) => ({
    name: `NodePort ${first + i}`,
    bits: undefined,
    port: first + i,
  }));
}

function networkBits(text: string): string[] {
  const address = parseAddress(text);
  const cidr = address
    ? { address, length: familyOf(address) === 'IPv4' ? 32 : 128 }
    : parseCidr(text);
  return cidr?.length ? [bitsOf(cidr.address).slice(0, wideLengthOf(cidr))] : [];
}

function bitsOf(address: string): string {
  return BigInt(`0x${addressBytes(address).toString('hex')}`)
    .toString(2)
    .padStart(128, '0');
}
