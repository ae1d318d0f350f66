// The system calls that Node lacks. src/datapath/bpf/addon.ts declares and describes each one.
#include <malloc.h>

#include "support.h"

static Napi::Object initialize(Napi::Env /*env*/, Napi::Object exports) {
  // glibc's own default. Unless it is set, freeing the kernel's BTF raises it to that size, and
  // each thread then keeps up to twice as much free memory for good.
  mallopt(M_MMAP_THRESHOLD, 128 * 1024);
  // One thread does nearly all the work, and each further arena keeps its own free memory.
  mallopt(M_ARENA_MAX, 1);
  holdfast::defineDiagnose(exports);
  holdfast::defineHeartbeat(exports);
  holdfast::defineKeeper(exports);
  holdfast::defineLinks(exports);
  holdfast::defineMaps(exports);
  holdfast::defineNetlink(exports);
  holdfast::defineNode(exports);
  holdfast::defineObjects(exports);
  holdfast::definePrograms(exports);
  holdfast::defineRing(exports);
  holdfast::defineSharedRing(exports);
  holdfast::defineSystem(exports);
  return exports;
}

NODE_API_MODULE(holdfast, initialize)
