// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// ClientIP session affinity.
#pragma once

#include "schedule.h"

INLINE bool read_affinity(const struct request *request, struct affinity *last) {
  struct affinity_key key = {request->frontend.id, request->tuple.source};
  return READ_SEALED(&affinity, &key, last) == READ_WHOLE;
}

// Sets the request's backend to the client's last one, if that is recent and still in the set.
SUBPROGRAM int recall_backend(struct request *request) {
  struct affinity last = {};
  if (!request || !read_affinity(request, &last) ||
      older_than(last.used, request->affinity_seconds * SECOND) ||
      !is_in_set(request->frontend.id, &last.backend, request->scope))
    return false;
  if (request->leaves_affinity ? should_avoid(request, &last.backend)
                               : request->set.watched && should_skip(request, &last.backend))
    return false;
  request->backend = last.backend;
  return true;
}

SUBPROGRAM int remember_backend(const struct request *request) {
  if (!request)
    return 0;
  struct affinity_key key = {request->frontend.id, request->tuple.source};
  struct affinity chosen = {.used = now(), .backend = request->backend};
  WRITE_SEALED(&affinity, &key, &chosen);
  return 0;
}
