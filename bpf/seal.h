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
#define SEAL_OF(key, value)                                                                        \
  seal_words(SEAL_OF_KEY(key), value, __builtin_offsetof(typeof(*(value)), seal))

// Copies the value under `key` into `*copy`, and says whether the copy can be trusted.
#define READ_SEALED(map, key, copy)                                                                \
  ({                                                                                               \
    const typeof(*(copy)) *stored_ = bpf_map_lookup_elem(map, key);                                \
    if (stored_)                                                                                   \
      *(copy) = *stored_;                                                                          \
    barrier();                                                                                     \
    !stored_ ? READ_ABSENT : (copy)->seal == SEAL_OF(key, copy) ? READ_WHOLE : READ_TORN;          \
  })

#define WRITE_SEALED(map, key, value)                                                              \
  ({                                                                                               \
    (value)->seal = SEAL_OF(key, value);                                                           \
    bpf_map_update_elem(map, key, value, BPF_ANY);                                                 \
  })
