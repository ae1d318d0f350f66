import { createServer, type Http2Server } from 'node:http2';
import { connectNodeAdapter } from '@connectrpc/connect-node';
import type { Agent } from '../agent/agent.ts';
import { explain } from './explain.ts';
import { Health } from './gen/grpc/health/v1/health_pb.ts';
import { ServerReflection } from './gen/grpc/reflection/v1/reflection_pb.ts';
import { StatusService } from './gen/holdfast/v1/status_pb.ts';
import { healthService } from './health.ts';
import { reflectionService } from './reflection.ts';
import { ServiceCatalogue } from './services.ts';
import { statusOf } from './status.ts';
import { listFlows, trace } from './traffic.ts';
import { watchServices } from './watch.ts';

const MAX_STREAMS_PER_CONNECTION = 16;
const MAX_REQUEST_BYTES = 16 * 1024;

/** A server that listens on nothing: it is handed its connections. */
export function createGrpcServer(agent: Agent): Http2Server {
  const catalogue = new ServiceCatalogue(agent);
  const handler = connectNodeAdapter({
    connect: false,
    grpcWeb: false,
    acceptCompression: [],
    readMaxBytes: MAX_REQUEST_BYTES,
    routes(router) {
      router.service(StatusService, {
        getStatus: () => statusOf(agent),
        listServices: (request) => catalogue.list(request),
        getService: ({ name }) => ({ service: catalogue.get(name) }),
        explain: (request) => explain(agent, request),
        watchServices: (request, { signal }) => watchServices(agent, request, signal),
        listFlows: (request) => listFlows(agent, request),
        trace: (request, { signal }) => trace(agent, request, signal),
      });
      router.service(
        Health,
        healthService(() => agent.health.problems().length === 0),
      );
      router.service(
        ServerReflection,
        reflectionService([StatusService, Health, ServerReflection]),
      );
    },
  });
  return createServer({ settings: { maxConcurrentStreams: MAX_STREAMS_PER_CONNECTION } }, handler);
}
