import { withAgent } from '../../api/client.ts';
import { type Port, type Service, ServiceSchema } from '../../api/gen/holdfast/v1/status_pb.ts';
import { formatQuantile } from '../../datapath/observe/health.ts';
import { joinHostPort } from '../../net/address.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { type Cell, failureCell, printJson } from '../output.ts';
import {
  balancingRow,
  formatFrontend,
  jsonOf,
  labelled,
  printSections,
  type Section,
  standingCell,
  warningRows,
  withFigures,
} from '../report.ts';

export default defineCommand({
  flags: JSON_FLAG,
  args: [{ name: 'NAMESPACE/NAME[:PORT]' }],
  details: `Shows whether each endpoint is in the set that the policy Cluster uses, and why. If a traffic
policy is Local, it shows that set too. Then comes what became of this node's connections to each.

Examples:
  holdfast service show kube-system/kube-dns
  holdfast service show kubernetes:https`,

  async run({ flags, args: [target = ''] }) {
    const [, name, port] = /^([^:]*)(?::(.*))?$/s.exec(target) ?? [];
    const { service } = await withAgent(flags['api-socket'], (agent) =>
      agent.getService({ name, port }),
    );
    if (!service) return;
    if (flags.json) await printJson(jsonOf(ServiceSchema, service));
    else await printSections([summaryOf(service), ...service.ports.flatMap(sectionsOf)]);
  },
});

function summaryOf(service: Service): Section {
  const { internalTrafficPolicy, externalTrafficPolicy, affinitySeconds, portsOmitted } = service;
  const omitted = `${portsOmitted} more ports; ask for one as ${service.name}:PORT`;
  return {
    rows: [
      ['Service', { text: service.name, style: 'bold' }],
      ['Policies', `internal ${internalTrafficPolicy}, external ${externalTrafficPolicy}`],
      ['Affinity', affinitySeconds > 0 ? `ClientIP, ${affinitySeconds} s` : 'none'],
      balancingRow(service),
      ...labelled('Not shown', portsOmitted > 0 ? [omitted] : [], 'yellow'),
      ...warningRows(service.warnings),
    ],
  };
}

function sectionsOf(port: Port): Section[] {
  const title = [port.name, port.protocol, port.family].filter(Boolean).join(' ');
  const rows: Cell[][] = [['Port', { text: `${title} (id ${port.id})`, style: 'bold' }]];
  for (const frontend of port.frontends) {
    const text = formatFrontend(frontend);
    rows.push([
      frontend.kind,
      frontend.lostTo ? { text: `${text}, lost to ${frontend.lostTo}`, style: 'yellow' } : text,
    ]);
  }
  if (port.sourceRanges.length > 0) rows.push(['Source ranges', port.sourceRanges.join(' ')]);
  if (port.endpoints.length === 0) rows.push(['Endpoints', { text: 'none', style: 'red' }]);

  const columns = port.endpoints.some(({ local }) => local) ? 4 : 3;
  const endpoints = port.endpoints.map((endpoint) =>
    [
      joinHostPort(endpoint.address, endpoint.port),
      endpoint.node,
      standingCell(endpoint.cluster),
      standingCell(endpoint.local),
    ].slice(0, columns),
  );
  return [
    { rows },
    withFigures(
      { headings: ['ENDPOINT', 'NODE', 'CLUSTER', 'LOCAL'].slice(0, columns), rows: endpoints },
      port.endpoints,
    ),
    healthSection(port),
  ];
}

function healthSection({ endpoints }: Port): Section {
  return {
    headings: ['BACKEND', 'CONNECTIONS', 'REFUSED', 'UNANSWERED', 'RESET', 'P50', 'P99'],
    rows: endpoints.flatMap(({ address, port, pod, health }) => {
      if (!health) return [];
      const { connections, refusals, unanswered, resets } = health;
      const handshakes = health.handshakes.map(({ count }) => Number(count));
      const quantiles = [0.5, 0.99].map((share) => formatQuantile(handshakes, share));
      const failures = [refusals, unanswered, resets].map(failureCell);
      return [[pod || joinHostPort(address, port), connections, ...failures, ...quantiles]];
    }),
  };
}
