import type { Address } from '../../net/address.ts';
import { type FrontendKey, FrontendKind } from './layout.gen.ts';
import type { Tables } from './table.ts';

/** Keeps `cluster_ips` equal to the addresses of the ClusterIP frontends in `services`. */
export class ClusterIps {
  readonly #tables: Tables;
  /** The ports of each address, with the protocol in the high bits. */
  readonly #ports = new Map<Address, number[]>();

  constructor(tables: Tables) {
    this.#tables = tables;
  }

  /** Starts again from what is pinned. Nothing may write to `services` meanwhile. */
  async load(): Promise<void> {
    const { services, cluster_ips: listed } = this.#tables;
    this.#ports.clear();
    for await (const batch of services.batches()) {
      this.update(batch.map(({ key, value }) => [key, value.kind === FrontendKind.CLUSTER_IP]));
    }
    const keys = (await listed.dump()).map(({ key }) => key);
    listed.delete(keys.filter((address) => !this.#ports.has(address)));
  }

  /** Takes frontends that have been written or deleted, each with whether it is now a ClusterIP's. */
  update(frontends: readonly (readonly [FrontendKey, boolean])[]): void {
    const changed = new Set<Address>();
    for (const [{ address, port, protocol }, isClusterIp] of frontends) {
      const before = this.#ports.get(address);
      const code = (protocol << 16) | port;
      const ports = (before ?? []).filter((each) => each !== code).concat(isClusterIp ? code : []);
      if (ports.length > 0) this.#ports.set(address, ports);
      else this.#ports.delete(address);
      if (ports.length > 0 !== (before !== undefined)) changed.add(address);
    }
    const addresses = [...changed];
    const [gone, added] = [false, true].map((has) =>
      addresses.filter((address) => this.#ports.has(address) === has),
    );
    if (gone?.length) this.#tables.cluster_ips.delete(gone);
    if (added?.length) this.#tables.cluster_ips.write(added.map((key) => ({ key, value: {} })));
  }
}
