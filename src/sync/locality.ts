import type { AgentConfig } from '../config/agent-config.ts';
import type { Locality } from '../model/endpoints.ts';
import { familyOf } from '../net/address.ts';
import type { Node } from '../kube/objects.ts';

export function localityOf(config: AgentConfig, node: Node | undefined): Locality {
  const { nodeName, nodeIP, preferSameNode, algorithm, skipDeadBackends } = config;
  const reported = node?.primaryIPs ?? [];
  const primaryIPs =
    nodeIP === undefined
      ? reported
      : [nodeIP, ...reported.filter((address) => familyOf(address) !== familyOf(nodeIP))];
  return { nodeName, zone: node?.zone, primaryIPs, preferSameNode, algorithm, skipDeadBackends };
}
