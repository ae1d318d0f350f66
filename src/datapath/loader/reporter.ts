import { Counter, type Registry } from 'prom-client';
import { log } from '../../log.ts';
import { Findings, REPAIR_KINDS } from '../attach/findings.ts';

/** Counts and logs what passes find. A problem that lasts is logged once. */
export class Reporter {
  latest = new Findings();
  readonly #repairs: Counter<'kind'>;

  constructor(registry: Registry) {
    this.#repairs = new Counter({
      name: 'holdfast_attachment_repairs_total',
      help: "Changes from outside to Holdfast's links, pins, routes and node maps that were undone",
      labelNames: ['kind'],
      registers: [registry],
    });
    for (const kind of REPAIR_KINDS) this.#repairs.inc({ kind }, 0);
  }

  report(findings: Findings): void {
    for (const { kind, what } of findings.repairs) {
      this.#repairs.inc({ kind });
      log.warn({ kind, what }, 'Repaired a change that was made from outside');
    }
    const known = new Set([...this.latest.faults, ...this.latest.warnings]);
    for (const problem of findings.faults) {
      if (!known.has(problem)) log.error({ problem }, 'The datapath is incomplete');
    }
    for (const problem of findings.warnings) {
      if (!known.has(problem)) log.warn({ problem }, 'Part of the datapath is off');
    }
    if (this.latest.faults.length > 0 && findings.faults.length === 0) {
      log.info('The datapath is complete again');
    }
    this.latest = findings;
  }
}
