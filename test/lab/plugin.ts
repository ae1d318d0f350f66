// The kubectl plugin in a lab. Objects come from the real API server, and an exec into a node's agent
// pod runs the real command on that node.
import { spawn } from 'node:child_process';
import type { V1Pod } from '@kubernetes/client-node';
import { both } from './addresses.ts';
import { installPlugin, type Session, startFront } from './kube/front.ts';
import type { ApiObject } from './kube/objects.ts';
import type { Lab } from './lab.ts';
import type { LabNode, Pod } from './node.ts';
import { attempt, type Result } from './process.ts';
import { scratchDirectory } from './sandbox.ts';
import type { ExposeOptions, LabService } from './service.ts';

export class LabPlugin {
  /** Turn off for agents whose chart has not opted in. */
  podProbes = true;
  readonly #lab: Lab;
  readonly #program = installPlugin(scratchDirectory('plugin'));
  #kubeconfig = '';

  private constructor(lab: Lab) {
    this.#lab = lab;
  }

  static async start(lab: Lab): Promise<LabPlugin> {
    const self = new LabPlugin(lab);
    self.#kubeconfig = await startFront(scratchDirectory('front'), {
      get: (url) => lab.controlPlane.api.request('GET', url.pathname + url.search),
      exec(pod) {
        const node = lab.nodes.find(({ name }) => pod === `holdfast-${name}`);
        return node ? (session) => self.#run(node, session) : 404;
      },
    });
    for (const namespace of ['default', 'kube-system']) {
      const metadata = { name: 'default', namespace };
      await lab.apply({ apiVersion: 'v1', kind: 'ServiceAccount', metadata });
    }
    for (const node of lab.nodes) {
      const labels = { 'app.kubernetes.io/name': 'holdfast' };
      const metadata = { name: `holdfast-${node.name}`, namespace: 'kube-system', labels };
      await lab.apply(podObject(metadata, node, both(node.address), true));
    }
    return self;
  }

  run(...args: string[]): Promise<Result> {
    return attempt([process.execPath, this.#program, `--kubeconfig=${this.#kubeconfig}`, ...args]);
  }

  /** Adds a pod that the API server knows of, with the label `app=NAME`. */
  async addPod(
    name: string,
    node: LabNode,
    options: Parameters<Lab['addPod']>[2] = {},
  ): Promise<Pod> {
    const pod = await this.#lab.addPod(name, node, options);
    const metadata = { name, namespace: 'default', labels: { app: name } };
    await this.#lab.apply(podObject(metadata, node, both(pod.address), options.hostNetwork));
    return pod;
  }

  /** A Service that selects this one pod. */
  expose(name: string, pod: Pod, options: ExposeOptions = {}): Promise<LabService> {
    const backends = [{ host: pod, targetRef: { kind: 'Pod', name: pod.name } }];
    const ports = ['TCP', 'UDP'].map((protocol) => ({
      ...{ name: protocol.toLowerCase(), protocol, port: 80 },
      targetPort: options.targetPort ?? 8080,
    }));
    return this.#lab.expose(name, { selector: { app: pod.name }, backends, ports, ...options });
  }

  /** Writes a NetworkPolicy that allows the pod nothing in one direction, and has it enforced. */
  async deny(pod: Pod, direction: 'Ingress' | 'Egress'): Promise<void> {
    const path = '/apis/networking.k8s.io/v1/namespaces/default/networkpolicies';
    await this.#lab.controlPlane.api.request('POST', path, {
      metadata: { name: `deny-${pod.name}` },
      spec: { podSelector: { matchLabels: { app: pod.name } }, policyTypes: [direction] },
    });
    await this.#lab.isolate(pod, { [direction.toLowerCase()]: [] });
  }

  #run(node: LabNode, session: Session): void {
    const { program, bpfRoot, apiSocket } = node.holdfast;
    const [, ...args] = session.command;
    if (args[0] === 'probe' && !this.podProbes) args.push('--netns-dir=/run/not-mounted');
    const places = [`--bpf-root=${bpfRoot}`, `--api-socket=${apiSocket}`];
    const [file = '', ...rest] = node.enter([...program, ...args, ...places]);
    const child = spawn(file, rest);
    session.stdin.pipe(child.stdin).on('error', () => {});
    child.stdout.on('data', session.stdout);
    child.stderr.on('data', session.stderr);
    child.on('close', (status) => session.exit(status ?? 137));
  }
}

function podObject(
  metadata: ApiObject['metadata'],
  node: LabNode,
  addresses: readonly string[],
  hostNetwork = false,
): V1Pod & ApiObject {
  return {
    ...{ apiVersion: 'v1', kind: 'Pod', metadata },
    spec: { nodeName: node.name, hostNetwork, containers: [{ name: 'agent', image: 'none' }] },
    status: { phase: 'Running', podIP: addresses[0], podIPs: addresses.map((ip) => ({ ip })) },
  };
}
