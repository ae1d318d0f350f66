// Beats from a thread of its own, so that a busy event loop is not taken for a dead process.
#include <chrono>

#include "info.h"
#include "thread.h"

namespace holdfast {
namespace {

void beat(int map) {
  uint32_t key = 0;
  auto sinceBoot = std::chrono::steady_clock::now().time_since_epoch(); // CLOCK_MONOTONIC
  uint64_t now = std::chrono::nanoseconds(sinceBoot).count();
  bpf_map_update_elem(map, &key, &now, BPF_ANY);
}

Napi::Value startHeartbeat(Call call) {
  auto map = std::make_shared<Descriptor>(duplicate(toInt(call[0])));
  auto info = infoOf<bpf_map_info>(map->get());
  if (info.type != BPF_MAP_TYPE_ARRAY || info.value_size != sizeof(uint64_t))
    throw SystemError{"beat into a map that is no array of 64-bit values", EINVAL};

  beat(map->get());
  auto thread = std::make_shared<Thread>([map, period = toInt(call[1])](const Thread &self) {
    while (self.wait(-1, period))
      beat(map->get());
  });
  return Napi::Function::New(call.Env(), [thread](Call) { thread->stop(); });
}

} // namespace

void defineHeartbeat(Napi::Object exports) { define(exports, "startHeartbeat", startHeartbeat); }

} // namespace holdfast
