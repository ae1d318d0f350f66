// The system calls that Node lacks. src/datapath/bpf/addon.ts declares and describes each one.
#include "support.h"

static Napi::Object initialize(Napi::Env /*env*/, Napi::Object exports) {
  holdfast::defineDiagnose(exports);
  holdfast::defineHeartbeat(exports);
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
