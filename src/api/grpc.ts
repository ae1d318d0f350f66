import type { Http2Server } from 'node:http2';
import { connectNodeAdapter } from '@connectrpc/connect-node';
import type { ApiContext } from './context.ts';
import { createLimitedServer } from './sessions.ts';
import { explain } from './explain.ts';
import { Health } from './gen/grpc/health/v1/health_pb.ts';
import { ServerReflection } from './gen/grpc/reflection/v1/reflection_pb.ts';
import { StatusService } from './gen/holdfast/v1/status_pb.ts';
import { healthService } from './health.ts';
import { reflectionService } from './reflection.ts';
import { getService, listServices } from './services.ts';
import { statusOf } from './status.ts';
import { listFlows, trace } from './traffic.ts';
import { takeTurn } from './turns.ts';
import { watchServices } from './watch.ts';

const MAX_STREAMS_PER_CONNECTION = 16;
const MAX_REQUEST_BYTES = 16 * 1024;

/** A server that listens on nothing: it is handed its connections. */
export function createGrpcServer(api: ApiContext): Http2Server {
  const handler = connectNodeAdapter({
    connect: false,
    grpcWeb: false,
    acceptCompression: [],
    readMaxBytes: MAX_REQUEST_BYTES,
    interceptors: [(next) => (request) => takeTurn().then(() => next(request))],
    routes(router) {
      router.service(StatusService, {
        getStatus: () => statusOf(api),
        listServices: (request) => listServices(api, request),
        getService: (request) => ({ service: getService(api, request) }),
        explain: (request) => explain(api, request),
        watchServices: (request, { signal }) => watchServices(api, request, signal),
        listFlows: (request) => listFlows(api, request),
        trace: (request, { signal }) => trace(api, request, signal),
      });
      router.service(
        Health,
        healthService(() => api.health.problems().length === 0),
      );
      router.service(
        ServerReflection,
        reflectionService([StatusService, Health, ServerReflection]),
      );
    },
  });
  const settings = { maxConcurrentStreams: MAX_STREAMS_PER_CONNECTION };
  return createLimitedServer({ settings }, handler);
}
