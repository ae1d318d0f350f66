#include <memory>

#include <bpf/libbpf.h>

#include "support.h"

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

Napi::Value ringOpen(Call call) {
  auto reader = std::make_shared<std::optional<RingReader>>(std::in_place, toInt(call[0]));
  auto result = Napi::Object::New(call.Env());
  define(result, "drain", [reader](Call call) {
    return toBuffer(call.Env(), reader->has_value() ? (*reader)->drain() : Bytes());
  });
  define(result, "close", [reader](Call call) {
    reader->reset();
    return call.Env().Undefined();
  });
  return result;
}

} // namespace

void defineRing(Napi::Object exports) { define(exports, "ringOpen", ringOpen); }

} // namespace holdfast
