// Everything a test needs from the lab. Importing it moves the test into a sandbox.
export { CGROUP_ROOT, PROJECT_ROOT, scratchDirectory } from './sandbox.ts';
export * from './addresses.ts';
export { ApiClient } from './kube/client.ts';
export { API_HOSTS, ControlPlane } from './kube/control-plane.ts';
export { makeCertificates, writeKubeconfig } from './kube/credentials.ts';
export * from './kube/objects.ts';
export { mountBpffs, Namespace } from './namespace.ts';
export { attempt, Daemon, run } from './process.ts';
export { eventually, waitFor } from './wait.ts';
