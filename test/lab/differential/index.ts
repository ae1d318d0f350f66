export { differences } from './compare.ts';
export { observeCandidate, observeReference } from './observe.ts';
export { randomState, ZONES } from './random-state.ts';
export { setScene } from './scene.ts';
export { exposeTable } from './table.ts';
