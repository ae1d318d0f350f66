#include <memory>
#include <mutex>

#include <bpf/libbpf.h>

#include "thread.h"

namespace holdfast {
namespace {

class RingReader {
public:
  explicit RingReader(int fd)
      : map_(duplicate(fd)), ring_(ring_buffer__new(map_.get(), collect, this, nullptr)) {
    if (!ring_)
      throw SystemError{"open a ring buffer", errno};
  }
  RingReader(const RingReader &) = delete;
  ~RingReader() { ring_buffer__free(ring_); }

  Bytes drain() {
    ring_buffer__consume(ring_);
    return std::exchange(records_, {});
  }

private:
  // An error ends a drain, which busy producers could otherwise keep going for ever.
  static int collect(void *self, void *record, size_t size) {
    constexpr size_t limit = 1 << 20;
    Bytes &records = static_cast<RingReader *>(self)->records_;
    auto *bytes = static_cast<uint8_t *>(record);
    records.insert(records.end(), bytes, bytes + size);
    return records.size() < limit ? 0 : -ENOSPC;
  }

  Descriptor map_;
  ring_buffer *ring_;
  Bytes records_;
};

Napi::Value ringWatch(Call call) {
  struct Inbox {
    std::mutex mutex;
    Bytes records;
  };
  auto map = std::make_shared<Descriptor>(duplicate(toInt(call[0])));
  auto reader = std::make_shared<RingReader>(map->get());
  auto inbox = std::make_shared<Inbox>();
  // With a queue of one, a burst of records makes one call.
  auto notify =
      Napi::ThreadSafeFunction::New(call.Env(), call[1].As<Napi::Function>(), "ring", 1, 1);
  auto deliver = [inbox](Napi::Env env, Napi::Function arrived) {
    std::unique_lock lock(inbox->mutex);
    Bytes records = std::exchange(inbox->records, {});
    lock.unlock();
    arrived({toBuffer(env, records)});
  };
  auto thread = std::make_shared<Thread>([map, reader, inbox, notify, deliver](const Thread &self) {
    while (self.wait(map->get(), -1)) {
      Bytes records = reader->drain();
      std::lock_guard lock(inbox->mutex);
      inbox->records.insert(inbox->records.end(), records.begin(), records.end());
      if (notify.NonBlockingCall(deliver) == napi_closing)
        return;
    }
    notify.Release();
  });
  return Napi::Function::New(call.Env(), [thread](Call) { thread->stop(); });
}

} // namespace

void defineRing(Napi::Object exports) { define(exports, "ringWatch", ringWatch); }

} // namespace holdfast
