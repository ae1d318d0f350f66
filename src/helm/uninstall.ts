// The Jobs of the chart's pre-delete hook. See deploy/chart/templates/uninstall-hook.yaml.
import { setTimeout as sleep } from 'node:timers/promises';
import {
  ApiException,
  AppsV1Api,
  CoreV1Api,
  type KubeConfig,
  PatchStrategy,
  setHeaderOptions,
  type V1Pod,
} from '@kubernetes/client-node';
import { HoldfastError, messageOf } from '../errors.ts';
import { type Progress, progressOf } from './progress.ts';

const POLL_MS = 1000;
const MAX_LINES = 20;
const AGENTS = 'holdfast';
/** No node has this label, so selecting it stops every agent. */
const STOPPED = 'holdfast.io/uninstalling';

export class ClusterUninstall {
  readonly #apps: AppsV1Api;
  readonly #core: CoreV1Api;
  readonly #namespace: string;
  readonly #deadline: number;

  constructor(kubeConfig: KubeConfig, namespace: string, timeoutMs: number) {
    this.#apps = kubeConfig.makeApiClient(AppsV1Api);
    this.#core = kubeConfig.makeApiClient(CoreV1Api);
    this.#namespace = namespace;
    this.#deadline = performance.now() + timeoutMs;
  }

  /** Stops the agents, but only once every node has passed its check. */
  async awaitCheck(): Promise<void> {
    await this.#wait('not every node can go back to kube-proxy, so nothing has changed', () =>
      this.#progress('holdfast-check'),
    );
    await this.#orRestartAgents(async () => {
      await this.#setAgents('stopped');
      await this.#wait('not every agent has stopped, so they are being started again', async () => {
        const pods = await this.#pods(AGENTS);
        const lines = pods.map(({ spec }) => `${spec?.nodeName ?? 'a pod'}: still running`);
        return lines.length > 0 ? { state: 'waiting', lines } : { state: 'done' };
      });
    });
  }

  awaitHandBack(): Promise<void> {
    return this.#orRestartAgents(() =>
      this.#wait('not every node was handed back, so the agents are being started again', () =>
        this.#progress('holdfast-hand-back'),
      ),
    );
  }

  /** A failure must not leave a datapath with no agent to update it. */
  async #orRestartAgents(work: () => Promise<void>): Promise<void> {
    try {
      await work();
    } catch (error) {
      await this.#setAgents('running');
      throw error;
    }
  }

  async #wait(failure: string, look: () => Promise<Progress>): Promise<void> {
    for (;;) {
      const progress = await look().catch((error: unknown): Progress => ({
        state: 'waiting',
        lines: [`cannot ask the API server: ${messageOf(error)}`],
      }));
      if (progress.state === 'done') return;
      if (progress.state === 'failed' || performance.now() > this.#deadline) {
        const lines = progress.lines.slice(0, MAX_LINES);
        const more = progress.lines.length - lines.length;
        if (more > 0) lines.push(`and ${more} more`);
        const cause = progress.state === 'failed' ? '' : ' (timed out)';
        throw new HoldfastError('unavailable', [`${failure}${cause}:`, ...lines].join('\n'));
      }
      await sleep(POLL_MS);
    }
  }

  async #progress(name: string): Promise<Progress> {
    const set = await this.#apps.readNamespacedDaemonSet({ name, namespace: this.#namespace });
    return progressOf(set, await this.#pods(name));
  }

  async #pods(name: string): Promise<V1Pod[]> {
    const labelSelector = `app.kubernetes.io/name=${name}`;
    return (await this.#core.listNamespacedPod({ namespace: this.#namespace, labelSelector }))
      .items;
  }

  async #setAgents(state: 'stopped' | 'running'): Promise<void> {
    const nodeSelector = { [STOPPED]: state === 'stopped' ? 'true' : null };
    const body = { spec: { template: { spec: { nodeSelector } } } };
    try {
      await this.#apps.patchNamespacedDaemonSet(
        { name: AGENTS, namespace: this.#namespace, body },
        setHeaderOptions('Content-Type', PatchStrategy.MergePatch),
      );
    } catch (error) {
      // Someone has deleted the DaemonSet by hand.
      if (!(error instanceof ApiException && error.code === 404)) throw error;
    }
  }
}
