// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// ClientIP session affinity.
#pragma once

#include "frontend.h"
#include "member.h"

INLINE struct affinity_key affinity_key_of(const struct request *request) {
  return (struct affinity_key){request->frontend.id, request->tuple.source};
}

// Sets the request's backend to the client's last one, if that is recent and still in the set.
SUBPROGRAM int recall_backend(struct request *request, enum scope scope, __u32 seconds) {
  if (!request)
    return false;
  struct affinity_key key = affinity_key_of(request);
  struct affinity last = {};
  if (READ_SEALED(&affinity, &key, &last) != READ_WHOLE ||
      older_than(last.used, seconds * SECOND) || !is_in_set(key.id, &last.backend, scope) ||
      is_backend(&request->backend, &last.backend.address, last.backend.port))
    return false;
  request->backend = last.backend;
  return true;
}

SUBPROGRAM int remember_backend(const struct request *request) {
  if (!request)
    return 0;
  struct affinity_key key = affinity_key_of(request);
  struct affinity chosen = {.used = now(), .backend = request->backend};
  WRITE_SEALED(&affinity, &key, &chosen);
  return 0;
}
