import type { Entry } from './entries.ts';

/** What is pointed to comes before what points to it, and goes after it. */
export const PHASES = [
  'add names',
  'widen members',
  'add ranges',
  'fill slots',
  'add pages',
  'publish ports',
  'point frontends',
  'remove frontends',
  'lift guards',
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
