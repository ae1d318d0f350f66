import { withAgent } from '../api/client.ts';
import { type AgentConfig, NAT_MODES, type NatMode } from '../config/agent-config.ts';
import { affectedByBpfNat, BPF_NAT_HIDES } from '../node/hidden.ts';
import { natModeFor } from '../node/observe/nat-support.ts';
import { RuleReader } from '../node/observe/rules/reader.ts';
import { readIpsecPolicies } from '../node/observe/xfrm.ts';
import { failure, type Finding, ok } from './finding.ts';

/** A running agent's `--nat` counts, not doctor's. */
export async function natModeOfNode(config: AgentConfig): Promise<NatMode> {
  const status = await withAgent(config.apiSocket, (client) => client.getStatus({})).catch(
    () => undefined,
  );
  return NAT_MODES.find((mode) => mode === status?.nat?.mode) ?? natModeFor(config.nat);
}

export async function checkNat(mode: NatMode): Promise<Finding[]> {
  if (mode === 'netfilter')
    return [ok('netfilter NAT, so the firewall and IPsec see what they see under kube-proxy')];

  const affected = await affectedByBpfNat(await new RuleReader().read(), await readIpsecPolicies());
  const fix = 'leave out --nat=bpf, to get netfilter NAT';
  return affected.length > 0
    ? affected.map((what) => failure(`${what}: ${BPF_NAT_HIDES}`, fix))
    : [ok('BPF NAT, and the node has no chain that can drop and no IPsec policy')];
}
