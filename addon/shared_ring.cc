// Reads a BPF ring buffer of equal-sized records, without taking them from other readers.
//
// The kernel has one consumer position, and libbpf's reader follows it. Here each reader keeps its
// own, and the shared one follows the fastest. That frees a record but does not erase it: it stays
// readable until the producers have gone once round the ring.
#include <atomic>
#include <memory>

#include <bpf/bpf.h>
#include <sys/mman.h>

#include "support.h"

namespace holdfast {
namespace {

class Mapping {
public:
  Mapping(int fd, size_t offset, size_t size, int protection)
      : size_(size), start_(mmap(nullptr, size, protection, MAP_SHARED, fd, off_t(offset))) {
    if (start_ == MAP_FAILED)
      throw SystemError{"map a ring buffer", errno};
  }
  Mapping(const Mapping &) = delete;
  ~Mapping() { munmap(start_, size_); }

  template <typename T> [[nodiscard]] T *at(size_t offset) const {
    return reinterpret_cast<T *>(static_cast<uint8_t *>(start_) + offset);
  }

private:
  size_t size_;
  void *start_;
};

class SharedReader {
public:
  SharedReader(int fd, size_t ringSize, size_t recordSize)
      : ringSize_(ringSize), recordSize_(recordSize),
        stride_((BPF_RINGBUF_HDR_SZ + recordSize + 7) / 8 * 8),
        consumer_(fd, 0, page_, PROT_READ | PROT_WRITE),
        // The kernel maps the data twice in a row, so that no record wraps.
        producer_(fd, page_, page_ + 2 * ringSize, PROT_READ), position_(produced()) {
    release();
  }

  // Returns the new records, and how many were overwritten before this reader got to them.
  std::pair<Bytes, uint64_t> drain() {
    Bytes records;
    uint64_t missed = 0;
    for (uint64_t end = produced(); position_ < end; position_ += stride_) {
      size_t offset = page_ + (position_ % ringSize_);
      bool busy = producer_.at<std::atomic<uint32_t>>(offset)->load() & BPF_RINGBUF_BUSY_BIT;
      const auto *record = producer_.at<uint8_t>(offset + BPF_RINGBUF_HDR_SZ);
      Bytes copy(record, record + recordSize_);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (uint64_t lost = overwritten()) {
        missed += lost;
        position_ += (lost - 1) * stride_;
      } else if (busy) {
        break;
      } else {
        records.insert(records.end(), copy.begin(), copy.end());
      }
    }
    release();
    return {std::move(records), missed};
  }

private:
  [[nodiscard]] uint64_t produced() const { return producer_.at<std::atomic<uint64_t>>(0)->load(); }
  [[nodiscard]] std::atomic<uint64_t> &consumed() const {
    return *consumer_.at<std::atomic<uint64_t>>(0);
  }

  // How many records, from this reader's position on, can no longer be trusted.
  [[nodiscard]] uint64_t overwritten() const {
    if (consumed() <= position_)
      return 0;
    // A producer writes a header before it moves its position, so allow for one more record.
    uint64_t reach = produced() + stride_;
    uint64_t limit = position_ + ringSize_;
    return reach <= limit ? 0 : (reach - limit + stride_ - 1) / stride_;
  }

  void release() {
    uint64_t seen = consumed();
    while (seen < position_ && !consumed().compare_exchange_weak(seen, position_)) {
    }
  }

  size_t page_ = getpagesize();
  size_t ringSize_;
  size_t recordSize_;
  size_t stride_;
  Mapping consumer_;
  Mapping producer_;
  uint64_t position_;
};

Napi::Value ringOpen(Call call) {
  auto reader = std::make_shared<std::optional<SharedReader>>(std::in_place, toInt(call[0]),
                                                              toUint(call[1]), toUint(call[2]));
  auto result = Napi::Object::New(call.Env());
  define(result, "drain", [reader](Call call) {
    auto [records, missed] =
        reader->has_value() ? (*reader)->drain() : std::pair<Bytes, uint64_t>();
    auto drained = Napi::Object::New(call.Env());
    drained["records"] = toBuffer(call.Env(), records);
    drained["missed"] = static_cast<double>(missed);
    return drained;
  });
  define(result, "close", [reader](Call call) {
    reader->reset();
    return call.Env().Undefined();
  });
  return result;
}

} // namespace

void defineSharedRing(Napi::Object exports) { define(exports, "ringOpen", ringOpen); }

} // namespace holdfast
