import { Network } from '../datapath/attach/network.ts';
import { addon } from '../datapath/bpf/addon.ts';
import { BPF_TCX, openAttachments } from '../datapath/attach/attachment.ts';
import { PinFolder } from '../datapath/bpf/pins.ts';
import { hasTcx } from '../datapath/loader/preflight.ts';
import { DIRECTIONS, otherFilters } from '../datapath/netlink/clsact.ts';
import { listAddresses, listInterfaces } from '../datapath/netlink/interfaces.ts';
import { type Finding, ok, warning } from './finding.ts';

const MOST_NAMED = 8;

async function readNetwork(): Promise<Network> {
  return new Network(await listInterfaces(), await listAddresses());
}

export async function podBridges(): Promise<string[]> {
  const network = await readNetwork();
  const pods = network.interfaces.filter(({ peerNetns }) => peerNetns !== undefined);
  return [...new Set(pods.flatMap((device) => network.bridgeOf(device)?.name ?? []))];
}

export async function checkOtherPrograms(bpfRoot: string): Promise<Finding[]> {
  const network = await readNetwork();
  const own = await ownPrograms(bpfRoot);
  const shared: string[] = [];
  const outranked: string[] = [];

  for (const { index, name } of network.interfaces.filter((device) => network.isEdge(device))) {
    for (const direction of DIRECTIONS) {
      const linked = hasTcx() ? await addon.attachedPrograms(index, BPF_TCX[direction]) : [];
      const filters = await otherFilters(index, direction);
      if (filters > 0 || linked.some((id) => !own.has(id))) shared.push(`${name} ${direction}`);
      if (direction === 'ingress' && linked.findIndex((id) => own.has(id)) > 0)
        outranked.push(name);
    }
  }

  if (shared.length === 0) return [ok('no one else has tc programs or filters on these devices')];
  const findings = [
    ok(`others have tc programs or filters on ${some(shared)}, which go on running`),
  ];
  if (outranked.length > 0) {
    findings.push(
      warning(
        `another program runs before Holdfast's on ${some(outranked)}, and can keep packets from it`,
        'that program must return TCX_NEXT for Service traffic, or be attached behind',
      ),
    );
  }
  return findings;
}

async function ownPrograms(bpfRoot: string): Promise<Set<number | undefined>> {
  const attachments = openAttachments(new PinFolder(bpfRoot));
  const ids = await Promise.all(attachments.map((attachment) => attachment.runningProgram()));
  for (const attachment of attachments) attachment.close();
  return new Set(ids);
}

function some(names: readonly string[]): string {
  const more = names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : '';
  return names.slice(0, MOST_NAMED).join(', ') + more;
}
