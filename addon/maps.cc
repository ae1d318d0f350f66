// Keys and values cross in packed buffers, whose sizes are checked against the map's own.
#include <algorithm>

#include <bpf/libbpf.h>

#include "info.h"

namespace holdfast {
namespace {

struct Shape {
  size_t key;
  // As user space sees it: a per-CPU map has one padded value for each possible CPU.
  size_t value;
};

Shape shapeOf(const bpf_map_info &info) {
  bool perCpu = info.type == BPF_MAP_TYPE_PERCPU_ARRAY || info.type == BPF_MAP_TYPE_PERCPU_HASH ||
                info.type == BPF_MAP_TYPE_LRU_PERCPU_HASH;
  if (!perCpu)
    return {info.key_size, info.value_size};
  size_t padded = (size_t{info.value_size} + 7) / 8 * 8;
  return {info.key_size, padded * check(libbpf_num_possible_cpus(), "count CPUs")};
}

Shape shapeOf(int fd) { return shapeOf(infoOf<bpf_map_info>(fd)); }

void requireSize(std::span<const uint8_t> bytes, size_t size) {
  if (bytes.size() != size)
    throw SystemError{"match a buffer to a map's layout", EINVAL};
}

uint32_t countKeys(std::span<const uint8_t> keys, const Shape &shape) {
  size_t count = shape.key ? keys.size() / shape.key : 0;
  requireSize(keys, count * shape.key);
  return count;
}

Napi::Value mapInfo(Call call) {
  auto info = infoOf<bpf_map_info>(toInt(call[0]));
  const char *type = libbpf_bpf_map_type_str(static_cast<bpf_map_type>(info.type));
  auto result = Napi::Object::New(call.Env());
  result["id"] = info.id;
  result["type"] = type ? type : "unknown";
  result["keySize"] = info.key_size;
  result["valueSize"] = info.value_size;
  result["valueStride"] = shapeOf(info).value;
  result["maxEntries"] = info.max_entries;
  result["flags"] = info.map_flags;
  return result;
}

Napi::Value mapLookup(Call call) {
  int fd = toInt(call[0]);
  auto key = viewBytes(call[1]);
  Shape shape = shapeOf(fd);
  requireSize(key, shape.key);
  Bytes value(shape.value);
  int status = bpf_map_lookup_elem(fd, key.empty() ? nullptr : key.data(), value.data());
  if (status == -ENOENT)
    return call.Env().Undefined();
  check(status, "look up a map entry");
  return toBuffer(call.Env(), value);
}

Napi::Value mapUpdate(Call call) {
  int fd = toInt(call[0]);
  auto keys = viewBytes(call[1]);
  auto values = viewBytes(call[2]);
  Shape shape = shapeOf(fd);
  uint32_t wanted = countKeys(keys, shape);
  requireSize(values, wanted * shape.value);
  uint32_t written = wanted;
  // Some kinds of map, such as an array of programs, take no batches.
  if ((wanted == 1 ? bpf_map_update_elem(fd, keys.data(), values.data(), BPF_ANY)
                   : bpf_map_update_batch(fd, keys.data(), values.data(), &written, nullptr)) < 0) {
    auto error = SystemError{"write a map entry", errno}.toJs(call.Env());
    // The count comes back untouched if the kernel refused the batch as a whole.
    error.Set("written", Napi::Number::New(call.Env(), written == wanted ? 0 : written));
    throw error;
  }
  return call.Env().Undefined();
}

Napi::Value mapDelete(Call call) {
  int fd = toInt(call[0]);
  auto keys = viewBytes(call[1]);
  Shape shape = shapeOf(fd);
  for (uint32_t next = 0, total = countKeys(keys, shape); next < total;) {
    uint32_t deleted = total - next;
    int status = bpf_map_delete_batch(fd, &keys[next * shape.key], &deleted, nullptr);
    if (status != -ENOENT)
      check(status, "delete a map entry");
    next += deleted + 1; // A batch stops at a key that is already gone.
  }
  return call.Env().Undefined();
}

struct Batch {
  Bytes keys, values, cursor;
};

Batch readBatch(int fd, Bytes cursor, uint32_t limit) {
  Shape shape = shapeOf(fd);
  size_t cursorSize = std::max(shape.key, sizeof(uint64_t));
  if (!cursor.empty())
    requireSize(cursor, cursorSize);
  // A hash bucket is read whole or not at all, so a small limit may have to give.
  for (;; limit *= 2) {
    Batch batch{Bytes(limit * shape.key), Bytes(limit * shape.value), Bytes(cursorSize)};
    uint32_t count = limit;
    int status =
        bpf_map_lookup_batch(fd, cursor.empty() ? nullptr : cursor.data(), batch.cursor.data(),
                             batch.keys.data(), batch.values.data(), &count, nullptr);
    if (status == -ENOSPC)
      continue;
    if (status == -ENOENT)
      batch.cursor.clear();
    else
      check(status, "read a map");
    batch.keys.resize(count * shape.key);
    batch.values.resize(count * shape.value);
    return batch;
  }
}

Napi::Value mapRead(Call call) {
  auto work = [map = duplicate(toInt(call[0])), cursor = copyBytes(call[1]),
               limit = std::max(toUint(call[2]), 1U)] {
    return readBatch(map.get(), cursor, limit);
  };
  return inBackground(call.Env(), std::move(work), [](Napi::Env env, const Batch &batch) {
    auto result = Napi::Object::New(env);
    result["keys"] = toBuffer(env, batch.keys);
    result["values"] = toBuffer(env, batch.values);
    result["cursor"] = batch.cursor.empty() ? env.Undefined() : toBuffer(env, batch.cursor);
    return result;
  });
}

Napi::Value mapCount(Call call) {
  return inBackground(call.Env(), [map = duplicate(toInt(call[0]))] {
    constexpr uint32_t batchSize = 4096;
    Shape shape = shapeOf(map.get());
    size_t count = 0;
    Batch batch;
    do {
      batch = readBatch(map.get(), batch.cursor, batchSize);
      count += countKeys(batch.keys, shape);
    } while (!batch.cursor.empty());
    return count;
  });
}

} // namespace

void defineMaps(Napi::Object exports) {
  define(exports, "mapInfo", mapInfo);
  define(exports, "mapLookup", mapLookup);
  define(exports, "mapUpdate", mapUpdate);
  define(exports, "mapDelete", mapDelete);
  define(exports, "mapRead", mapRead);
  define(exports, "mapCount", mapCount);
}

} // namespace holdfast
