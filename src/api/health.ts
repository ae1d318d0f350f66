import { setTimeout as sleep } from 'node:timers/promises';
import { Code, ConnectError, type ServiceImpl } from '@connectrpc/connect';
import {
  type Health,
  HealthCheckResponse_ServingStatus as Status,
} from './gen/grpc/health/v1/health_pb.ts';
import { StatusService } from './gen/holdfast/v1/status_pb.ts';

const POLL_MS = 250;
const KNOWN = ['', StatusService.typeName];

/** SERVING means what 200 means on /readyz. */
export function healthService(isReady: () => boolean): ServiceImpl<typeof Health> {
  const statusOf = (service: string): Status => {
    if (!KNOWN.includes(service)) return Status.SERVICE_UNKNOWN;
    return isReady() ? Status.SERVING : Status.NOT_SERVING;
  };
  return {
    check({ service }) {
      if (!KNOWN.includes(service)) throw new ConnectError('unknown service', Code.NotFound);
      return { status: statusOf(service) };
    },
    async *watch({ service }, { signal }) {
      let last: Status | undefined;
      while (!signal.aborted) {
        const status = statusOf(service);
        if (status !== last) yield { status };
        last = status;
        await sleep(POLL_MS);
      }
    },
  };
}
