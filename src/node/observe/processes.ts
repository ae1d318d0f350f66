// A pod's /proc shows only the pod, so the kernel is asked. See bpf/processes.bpf.c.
import { builtFile } from '../../datapath/bpf/addon.ts';
import { BpfObject } from '../../datapath/bpf/object.ts';
import { ETHERNET_HEADER, type Program } from '../../datapath/bpf/program.ts';
import { log } from '../../log.ts';

/** `enum search_result` */
const ANSWERS = [false, true, undefined];

let loading: Promise<Program | undefined> | undefined;

/** Whether one runs in this network namespace. Undefined if the kernel forbids the search. */
export async function hasKubeProxyProcess(): Promise<boolean | undefined> {
  loading ??= new BpfObject(builtFile('processes.bpf.o')).load().then(
    ({ programs }) => programs.get('find_kube_proxy'),
    (err: unknown) => {
      log.debug({ err }, "Cannot search the node's processes");
      return undefined;
    },
  );
  const result = await (await loading)?.runInBackground(ETHERNET_HEADER);
  return result && ANSWERS[result.verdict];
}
