import { Counter, Histogram, type Registry } from 'prom-client';

export interface ApiMetrics {
  readonly requests: Counter<'code' | 'method' | 'host'>;
  readonly requestSeconds: Histogram<'verb' | 'host'>;
  readonly lists: Counter<'resource'>;
  readonly audits: Counter<'resource'>;
  readonly auditRepairs: Counter<'resource'>;
}

export function apiMetrics(registry: Registry): ApiMetrics {
  const registers = [registry];
  const perResource = (name: string, help: string): Counter<'resource'> =>
    new Counter({ name, help, labelNames: ['resource'], registers });
  return {
    // The first two are client-go's, which kube-proxy's dashboards plot.
    requests: new Counter({
      name: 'rest_client_requests_total',
      help: 'Requests to the API server, by status code, method and host.',
      labelNames: ['code', 'method', 'host'],
      registers,
    }),
    requestSeconds: new Histogram({
      name: 'rest_client_request_duration_seconds',
      help: 'Time taken by requests to the API server other than watches.',
      labelNames: ['verb', 'host'],
      buckets: [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60],
      registers,
    }),
    lists: perResource('holdfast_api_lists_total', 'Complete lists that replaced what was known.'),
    audits: perResource('holdfast_api_audits_total', 'Comparisons of what is known with the API.'),
    auditRepairs: perResource(
      'holdfast_api_audit_repairs_total',
      'Objects that an audit found to differ from the API.',
    ),
  };
}
