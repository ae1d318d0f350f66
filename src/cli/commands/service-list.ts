import { type StatusClient, withAgent } from '../../api/client.ts';
import { type Port, type Service, ServiceSchema } from '../../api/gen/holdfast/v1/status_pb.ts';
import { boolean, ipAddress, text } from '../../config/values.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { type Columns, printRows } from '../output.ts';
import { formatFrontend, jsonOf } from '../report.ts';

interface Row {
  readonly service: Service;
  readonly port: Port;
}

const COLUMNS: Columns<Row> = {
  SERVICE: ({ service }) => service.name,
  PORT: ({ service: { ports, portsOmitted }, port }) =>
    portsOmitted > 0 && port === ports.at(-1) ? `${port.name} and ${portsOmitted} more` : port.name,
  PROTO: ({ port }) => port.protocol,
  ENDPOINTS({ port: { endpoints } }) {
    const included = endpoints.filter(({ cluster }) => cluster?.included).length;
    const ratio = `${included}/${endpoints.length}`;
    return included > 0 ? ratio : { text: ratio, style: 'red' };
  },
  FRONTENDS: ({ port }) =>
    port.frontends
      .filter(({ lostTo }) => !lostTo)
      .map(formatFrontend)
      .join(' '),
  WARNINGS: ({ service }) => ({
    text: service.warnings.map(({ kind }) => kind).join(' '),
    style: 'yellow',
  }),
};

export default defineCommand({
  flags: {
    namespace: { type: text('NAME'), short: 'n', help: 'Only Services in this namespace' },
    address: {
      type: ipAddress,
      help: 'Only Services with a frontend or an endpoint at this address',
    },
    warnings: { type: boolean, help: 'Only Services that are not served as they ask to be' },
    ...JSON_FLAG,
  },
  details: `One line for each port and IP family. ENDPOINTS is how many take new connections under the policy
Cluster, and how many there are.

Examples:
  holdfast service list -n kube-system
  holdfast service list --address 10.244.1.7`,

  run: ({ flags }) =>
    withAgent(flags['api-socket'], async (agent) => {
      const filter = {
        namespace: flags.namespace,
        address: flags.address,
        onlyWithWarnings: flags.warnings,
      };
      await (flags.json
        ? printRows(
            listed(agent, filter, (service) => [jsonOf(ServiceSchema, service)]),
            {},
            flags,
          )
        : printRows(
            listed(agent, filter, (service) => service.ports.map((port) => ({ service, port }))),
            COLUMNS,
            flags,
          ));
    }),
});

async function* listed<T>(
  agent: StatusClient,
  filter: { namespace?: string; address?: string; onlyWithWarnings?: boolean },
  rowsOf: (service: Service) => T[],
): AsyncGenerator<T> {
  let pageToken = '';
  do {
    const page = await agent.listServices({ ...filter, pageToken });
    yield* page.services.flatMap(rowsOf);
    pageToken = page.nextPageToken;
  } while (pageToken !== '');
}
