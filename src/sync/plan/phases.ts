import type { PortId, ProxiedPort } from '../../model/proxied-port.ts';
import type { Entry } from './entries.ts';

/** The ports to change, each with its new state, or undefined if it is to go. Schedules follow. */
export type Changes = ReadonlyMap<PortId, ProxiedPort | undefined>;

/** The order of writes. An entry is added before anything refers to it, and removed after. */
export const PHASES = [
  'add names',
  'widen members',
  'add ranges',
  'fill slots',
  'add pages',
  'publish ports',
  'point frontends',
  'remove frontends',
  'unrestrict ports',
  'remove ports',
  'remove pages',
  'remove slots',
  'remove ranges',
  'narrow members',
  'remove members',
  'remove names',
] as const;
export type Phase = (typeof PHASES)[number];

export type Write = (phase: Phase, entry: Entry) => void;
