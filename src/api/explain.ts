import { create } from '@bufbuild/protobuf';
import type { Agent } from '../agent/agent.ts';
import { addressesOf, type Destination, formatDestination, WILDCARD } from '../model/frontends.ts';
import type { Claim } from '../model/claims.ts';
import { proxiedPort } from '../model/proxied-port.ts';
import { type Client, masqueradeFor, scopeFor, verdictFor } from '../model/verdict.ts';
import { familyOf } from '../net/address.ts';
import { addressArgument, invalid, portArgument, protocolArgument } from './arguments.ts';
import { describePort, warningsOf } from './describe.ts';
import { differencesIn, leftoverAt } from './differences.ts';
import * as pb from './gen/holdfast/v1/status_pb.ts';
import { type NodeFacts, readNodeFacts } from './node-facts.ts';
import { addObservations } from './observations.ts';
import { listedServices } from './services.ts';

interface Question {
  readonly agent: Agent;
  readonly node: NodeFacts;
  readonly client: Client;
  readonly destination: Destination;
}

export function explain(agent: Agent, request: pb.ExplainRequest): pb.ExplainResponse {
  const question = questionOf(agent, request);
  const { node, client, destination } = question;
  const asNodePort = { ...destination, address: WILDCARD[familyOf(destination.address)] };
  const tried = node.servesNodePorts(destination.address, client.origin)
    ? [destination, asNodePort]
    : [destination];

  const answer = create(pb.ExplainResponseSchema, { from: client.address, origin: client.origin });
  for (const frontend of tried) {
    const claim = claimOn(agent, frontend);
    if (claim) return withMatch(answer, question, frontend, claim);
    answer.differences.push(...leftoverAt(frontend, agent.parts.tables));
  }
  return { ...answer, verdict: 'pass', reason: whyUnmatched(question, claimOn(agent, asNodePort)) };
}

function questionOf(agent: Agent, request: pb.ExplainRequest): Question {
  const { store, datapath } = agent.parts;
  const address = addressArgument(request.address);
  const family = familyOf(address);
  if (address === WILDCARD[family])
    throw invalid("for a NodePort, give one of the node's addresses");
  const port = portArgument(request.port);
  const protocol = protocolArgument(request.protocol || 'TCP');
  const given = request.from === '' ? undefined : addressArgument(request.from);
  if (given !== undefined && familyOf(given) !== family)
    throw invalid(`the client's address must be ${family} too`);
  listedServices(agent);

  const node = readNodeFacts(datapath.tables, family, store.node?.podCIDRs ?? []);
  const from = given ?? (node.isOwn(address) ? address : node.address);
  if (from === undefined) throw invalid(`this node has no ${family} address, so give the client's`);
  const client = { address: from, origin: node.originOf(from) };
  return { agent, node, client, destination: { address, port, protocol } };
}

function claimOn(agent: Agent, destination: Destination): Claim | undefined {
  return agent.reconciler.ownership.claims.on(formatDestination(destination))[0];
}

function withMatch(
  answer: pb.ExplainResponse,
  { agent, node, client }: Question,
  frontend: Destination,
  { service, port: servicePort, kind }: Claim,
): pb.ExplainResponse {
  const family = familyOf(frontend.address);
  const around = agent.reconciler.ownership.surroundingsOf(service.key);
  const port = proxiedPort(service, servicePort, family, around);
  const scope = scopeFor(port, kind, client.origin);
  const verdict = verdictFor(port, kind, client);
  const masquerade = masqueradeFor(port, kind, client.origin, node);

  const clientIsElsewhere = node.isElsewhere(client.address);
  const described = describePort(service, servicePort, family, around);
  addObservations(described, port, agent.parts.datapath.tables);
  const endpoints = described.endpoints.map((endpoint) => {
    const isTheNode = node.isOwn(endpoint.address);
    // A pod that reaches itself is always masqueraded. A packet that stays in the node never is.
    const rewritten = (masquerade.answer || endpoint.address === client.address) && !isTheNode;
    const isRemote = endpoint.node !== around.here.nodeName && !isTheNode;
    return {
      address: endpoint.address,
      port: endpoint.port,
      node: endpoint.node,
      weight: endpoint.weight,
      moves: endpoint.moves,
      connections: endpoint.connections,
      standing: scope.answer === 'Local' ? endpoint.local : endpoint.cluster,
      masquerade: rewritten,
      answersMayBypass: !rewritten && clientIsElsewhere && isRemote,
    };
  });
  const match = create(pb.MatchSchema, {
    service: service.key,
    portName: servicePort.name,
    frontend: { ...frontend, kind },
    policy: scope.answer,
    policyReason: scope.because,
    masquerade: masquerade.answer,
    masqueradeReason: masquerade.because,
    algorithm: port.algorithm,
    skipDeadBackends: port.skipDeadBackends,
    endpoints,
    warnings: warningsOf(agent, service.key),
  });
  const differences = [
    ...answer.differences,
    ...differencesIn(port, agent.parts.tables, agent.parts.cache),
  ];
  return { ...answer, verdict: verdict.answer, reason: verdict.because, match, differences };
}

function whyUnmatched({ agent, node, destination }: Question, nodePort: Claim | undefined): string {
  const { address, port, protocol } = destination;
  if (nodePort) {
    const why = node.isOwn(address)
      ? 'does not serve NodePorts to this client'
      : "is not this node's";
    return `${port} is a NodePort of ${nodePort.service.key}, but ${address} ${why}`;
  }
  for (const service of agent.parts.store.services.values()) {
    if (!addressesOf(service).includes(address)) continue;
    const ports = service.ports.map((each) => `${each.port}/${each.protocol}`).join(', ');
    return `${address} is an address of ${service.key}, which has ${ports} and nothing on ${port}/${protocol}`;
  }
  return `no Service has ${formatDestination(destination)}`;
}
