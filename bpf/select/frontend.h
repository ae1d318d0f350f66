// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds the Service, if any, that a new connection asks for.
#pragma once

#include "request.h"

enum { FRONTEND_READS = 4 };

INLINE struct frontend_key frontend_key_of(const struct tuple *tuple) {
  return (struct frontend_key){tuple->destination, tuple->destination_port, tuple->protocol, 0};
}

INLINE enum reading read_frontend(const struct frontend_key *key, struct frontend *frontend) {
  for (int attempt = 0; attempt < FRONTEND_READS; attempt++) {
    enum reading reading = READ_SEALED(&services, key, frontend);
    // A lookup that races a replacement can pass the new element and then find the old one gone.
    if (reading == READ_WHOLE || (reading == READ_ABSENT && attempt > 0))
      return reading;
  }
  return READ_TORN;
}

INLINE bool serves_node_ports(const struct address *address, enum origin origin) {
  if (is_loopback(address))
    return origin == ORIGIN_NODE && is_ipv4(address) && is_enabled(SETTINGS_LOCALHOST_NODE_PORTS);
  const struct local_address *local = bpf_map_lookup_elem(&addresses, address);
  return local && (local->flags & ADDRESS_NODE_PORTS);
}

// Looks up the destination of `tuple`. An exact address beats a NodePort.
SUBPROGRAM int find_frontend(const struct tuple *tuple, enum origin origin,
                             struct frontend *frontend) {
  if (!tuple || !frontend || is_unspecified(&tuple->destination))
    return READ_ABSENT;
  struct frontend_key key = frontend_key_of(tuple);
  enum reading reading = read_frontend(&key, frontend);
  if (reading != READ_ABSENT || !serves_node_ports(&key.address, origin))
    return reading;
  key.address = unspecified_like(&tuple->destination);
  return read_frontend(&key, frontend);
}

INLINE const struct family_settings *settings_for(const struct address *address) {
  const struct settings *current = get_settings();
  return current ? OF_FAMILY(current->families, address) : NULL;
}

INLINE bool has_detector(const struct address *address) {
  const struct family_settings *family = settings_for(address);
  return family && family->detector != DETECTOR_NONE;
}

// kube-proxy's local detector.
INLINE enum origin origin_of(const struct address *source, enum device_flags arrival) {
  const struct family_settings *family = settings_for(source);
  if (!family || family->detector == DETECTOR_NONE)
    return ORIGIN_OUTSIDE;
  if (family->detector == DETECTOR_DEVICE)
    return arrival & DEVICE_POD ? ORIGIN_POD : ORIGIN_OUTSIDE;
  struct address network;
  for (int i = 0; i < 4; i++)
    network.words[i] = source->words[i] & family->pod_mask.words[i];
  return same_address(&network, &family->pod_network) ? ORIGIN_POD : ORIGIN_OUTSIDE;
}
