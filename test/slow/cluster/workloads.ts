// Two Services: `web`, whose pods the test keeps replacing, and `steady`, for lasting connections.
import { join } from 'node:path';
import { buildSync } from 'esbuild';
import { eventually, PROJECT_ROOT } from '../../lab/index.ts';
import { PATIENCE } from './cluster.ts';

export const WEB = { name: 'web', clusterIPs: ['10.96.0.80', 'fd00:96::80'], nodePort: 30080 };
export const STEADY = {
  name: 'steady',
  clusterIPs: ['10.96.0.81', 'fd00:96::81'],
  nodePort: 30081,
};

const deployment = ({ name }) => ({
  apiVersion: 'apps/v1',
  kind: 'Deployment',
  metadata: { name },
  spec: {
    replicas: 2,
    strategy: { rollingUpdate: { maxSurge: 2, maxUnavailable: 0 } },
    selector: { matchLabels: { app: name } },
    template: {
      metadata: { labels: { app: name } },
      spec: {
        // Time for the proxies to learn that it is going.
        terminationGracePeriodSeconds: 10,
        topologySpreadConstraints: [
          {
            maxSkew: 1,
            topologyKey: 'kubernetes.io/hostname',
            whenUnsatisfiable: 'DoNotSchedule',
            labelSelector: { matchLabels: { app: name } },
            matchLabelKeys: ['pod-template-hash'],
          },
        ],
        containers: [
          {
            name: 'echo',
            // For its Node.
            image: 'kube-proxy:local',
            command: ['node', '/script/echo.cjs'],
            env: [{ name: 'POD_IPS', valueFrom: { fieldRef: { fieldPath: 'status.podIPs' } } }],
            readinessProbe: {
              tcpSocket: { port: 8081 },
              periodSeconds: 1,
              timeoutSeconds: 10,
              failureThreshold: 1,
            },
            volumeMounts: [{ name: 'script', mountPath: '/script' }],
          },
        ],
        volumes: [{ name: 'script', configMap: { name: 'echo' } }],
      },
    },
  },
});

const service = ({ name, clusterIPs, nodePort }) => ({
  apiVersion: 'v1',
  kind: 'Service',
  metadata: { name },
  spec: {
    type: 'NodePort',
    selector: { app: name },
    ipFamilyPolicy: 'RequireDualStack',
    ipFamilies: ['IPv4', 'IPv6'],
    clusterIP: clusterIPs[0],
    clusterIPs,
    ports: ['TCP', 'UDP'].map((protocol) => {
      return { name: protocol.toLowerCase(), protocol, port: 80, targetPort: 8080, nodePort };
    }),
  },
});

const client = (node) => ({
  apiVersion: 'v1',
  kind: 'Pod',
  metadata: { name: `client-${node.name}` },
  spec: { nodeName: node.name, containers: [{ name: 'idle', image: 'busybox:local' }] },
});

/** Returns a client pod on each node. */
export async function deployWorkloads(cluster) {
  const [script] = buildSync({
    entryPoints: [join(PROJECT_ROOT, 'test/slow/cluster/echo-pod.ts')],
    bundle: true,
    platform: 'node',
    write: false,
  }).outputFiles;
  const items = [
    {
      apiVersion: 'v1',
      kind: 'ConfigMap',
      metadata: { name: 'echo' },
      data: { 'echo.cjs': script.text },
    },
    ...[WEB, STEADY].flatMap((each) => [deployment(each), service(each)]),
    ...cluster.nodes.map(client),
  ];
  await eventually(() => cluster.kubectl('get serviceaccount/default'), PATIENCE);
  await cluster.kubectl('apply -f -', JSON.stringify({ apiVersion: 'v1', kind: 'List', items }));
  for (const { name } of [WEB, STEADY]) await cluster.rolledOut(`deployment/${name}`);
  return Promise.all(cluster.nodes.map((node) => cluster.enterPod(`client-${node.name}`, node)));
}
