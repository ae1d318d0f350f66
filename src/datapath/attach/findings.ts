import { messageOf } from '../../errors.ts';

export const REPAIR_KINDS = ['link', 'pin', 'route', 'node-map'] as const;
export type RepairKind = (typeof REPAIR_KINDS)[number];

/** What one pass over the node came across. */
export class Findings {
  /** Something is wrong, and some Service traffic may fail for it. */
  readonly faults: string[] = [];
  /** Something is wrong, but traffic takes another way. */
  readonly warnings: string[] = [];
  /** Changes from outside that have been undone. */
  readonly repairs: { kind: RepairKind; what: string }[] = [];

  fault(what: string, error: unknown): void {
    this.faults.push(`${what}: ${messageOf(error)}`);
  }

  warn(what: string, error: unknown): void {
    this.warnings.push(`${what}: ${messageOf(error)}`);
  }

  repaired(kind: RepairKind, what: string): void {
    this.repairs.push({ kind, what });
  }
}
