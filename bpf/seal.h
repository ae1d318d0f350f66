// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reading hash map values that a writer may replace or reuse at any moment. See `seal` in layout.h.
#pragma once

#include "base.h"

enum reading { READ_ABSENT, READ_WHOLE, READ_TORN };

INLINE seal seal_words(seal sum, const void *start, __u32 size) {
  const word32 *words = start;
#pragma unroll
  for (__u32 i = 0; i < size / sizeof(*words); i++)
    sum = __builtin_rotateleft32((sum ^ words[i]) * SEAL_FACTOR, 15);
  return sum;
}

#define SEAL_OF_KEY(key) seal_words(SEAL_START, key, sizeof(*(key)))

// Each word is read once, so what is checked is what was copied.
INLINE enum reading copy_sealed(void *copy, const void *stored, __u32 size, seal of_key) {
  word32 *words = copy;
  __u32 last = size / sizeof(*words) - 1;
#pragma unroll
  for (__u32 i = 0; i <= last; i++)
    words[i] = ((const volatile word32 *)stored)[i];
  return words[last] == seal_words(of_key, copy, size - sizeof(seal)) ? READ_WHOLE : READ_TORN;
}

// Copies the value under `key` into `*copy`, and says whether the copy can be trusted.
#define READ_SEALED(map, key, copy)                                                                \
  ({                                                                                               \
    const void *stored_ = bpf_map_lookup_elem(map, key);                                           \
    stored_ ? copy_sealed(copy, stored_, sizeof(*(copy)), SEAL_OF_KEY(key)) : READ_ABSENT;         \
  })

#define WRITE_SEALED(map, key, value)                                                              \
  ({                                                                                               \
    (value)->seal = seal_words(SEAL_OF_KEY(key), value, sizeof(*(value)) - sizeof(seal));          \
    bpf_map_update_elem(map, key, value, BPF_ANY);                                                 \
  })
