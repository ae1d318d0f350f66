export { compareProxies } from './compare.ts';
export { observe } from './observe.ts';
export { randomState, ZONES } from './random-state.ts';
export { setScene } from './scene.ts';
export { exposeTable } from './table.ts';
export { assertMatchesKubeProxy, nodeSocketCases, startScene } from './node-state.ts';
export { hostEndpointCases, networkPolicyCases } from './policies.ts';
