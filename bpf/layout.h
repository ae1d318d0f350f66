// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The one definition of everything that the datapath shares with user space. The TypeScript codecs
// are generated from its BTF. A change to a stored type needs a new LAYOUT_VERSION.
#pragma once

#include <linux/types.h>

enum constants {
#ifdef TEST_NEXT_LAYOUT
  LAYOUT_VERSION = 4,
#else
  LAYOUT_VERSION = 3,
#endif
  // With its key and the map's own header, a page of flows fills a 4 KiB allocation.
  FLOWS_PER_PAGE = 28,
  // Each flow has up to four keys, so a full table fills about half of the index.
  FLOWS_PER_BUCKET = 2,
  SLOTS_PER_BUCKET = 15,
  // So many keys fit in the packet that `import_flows` or `cut_flows` is run on.
  FLOWS_IMPORTED_AT_ONCE = 64,
  // The width of an index into `flow_pairs`.
  FLOW_PAIR_BITS = 15,
  // The port that the node's sockets connect to on the stand-in address.
  STAND_IN_PORT = 9,
  // With its key and the map's own header, a page stays within a 2 KiB allocation.
  SCHEDULE_PAGE_SIZE = 960,
  // How long a backend may leave a new flow unanswered before that counts against it.
  ANSWER_TIMEOUT_MS = 1000,
  // The histogram of handshake times. Each bound is four times the one before, and the last is
  // open.
  HANDSHAKE_BUCKETS = 8,
  FIRST_HANDSHAKE_BOUND_US = 64,
};

// IPv4 is stored IPv4-mapped, so that both families take one path.
struct address {
  __be32 words[4];
};

// Arrays with one element per family are indexed by this.
enum family { FAMILY_IPV4, FAMILY_IPV6, FAMILY_COUNT };

enum protocol : __u8 { PROTOCOL_TCP = 6, PROTOCOL_UDP = 17, PROTOCOL_SCTP = 132 };

// Names one port of a Service in one family. It is a hash of that name, so no one allocates it.
typedef __u64 port_id;

// CLOCK_MONOTONIC, in nanoseconds.
typedef __u64 instant;

// A hash map reuses an element at once, even under a reader. A value that ends in a seal proves
// that it is whole and belongs to its key. Over the 32-bit words of the key, and then of the value
// up to the seal, in host order:  seal = rotate_left((seal ^ word) * SEAL_FACTOR, 15).
typedef __u32 seal;
enum seal_constants : __u32 { SEAL_START = 0x686f6c64, SEAL_FACTOR = 0x9e3779b1 };

// ---- Service tables: written by the agent alone ----

// A NodePort has the unspecified address of its family.
struct frontend_key {
  struct address address;
  __be16 port;
  enum protocol protocol;
  __u8 pad;
};

enum frontend_kind : __u32 {
  FRONTEND_CLUSTER_IP,
  FRONTEND_NODE_PORT,
  FRONTEND_EXTERNAL_IP,
  FRONTEND_LOAD_BALANCER,
};

struct frontend {
  port_id id;
  enum frontend_kind kind;
  seal seal;
};

enum port_flags : __u32 {
  PORT_INTERNAL_LOCAL = 1 << 0,
  PORT_EXTERNAL_LOCAL = 1 << 1,
  // Load balancer frontends admit only the sources in `source_ranges`.
  PORT_SOURCE_RANGES = 1 << 2,
  PORT_SKIP_DEAD_BACKENDS = 1 << 3,
  // The agent resets the connections of a removed backend, so each needs a flow to be found by.
  PORT_RESETS = 1 << 8,
};

enum scheduler : __u8 {
  SCHEDULER_RANDOM,
  SCHEDULER_ROUND_ROBIN,
  SCHEDULER_LEAST_CONNECTION,
  SCHEDULER_SOURCE_HASH,
  SCHEDULER_MAGLEV,
};

// A set with unequal weights, or one that is hashed into, has a schedule: a table that the
// scheduler indexes, whose entries are indices of slots. Such a set is never changed, only
// replaced. Its id is a hash of its content, and its slots are under that id and SCOPE_CLUSTER, so
// ports can share it.
struct schedule {
  // Zero for a plain set, whose slots are under the port's own id.
  __u64 id;
  // Zero under least-connection, which reads the weights in the slots.
  __u16 length;
  // The port of every slot that has none.
  __be16 target_port;
  __u32 pad;
};

struct schedule_key {
  __u64 id;
  __u32 page;
  __u32 pad;
};

struct schedule_page {
  __u16 slots[SCHEDULE_PAGE_SIZE];
};

struct port_key {
  port_id id;
};

// Policy and set sizes change together, in one write.
struct port {
  struct schedule cluster_schedule;
  struct schedule local_schedule;
  // Zero means that no node has a usable endpoint, so new connections are rejected.
  __u32 cluster_count;
  __u32 local_count;
  __u32 affinity_seconds;
  enum port_flags flags;
  enum scheduler scheduler;
  __u8 pad[3];
  seal seal;
};

enum scope : __u32 { SCOPE_CLUSTER, SCOPE_LOCAL };

struct slot_key {
  port_id id;
  enum scope scope;
  __u32 index;
};

enum backend_flags : __u16 { BACKEND_ON_NODE = 1 << 0 };

struct backend {
  struct address address;
  __be16 port;
  enum backend_flags flags;
};

struct slot {
  struct backend backend;
  // Zero in a plain set, where all weigh the same.
  __u32 weight;
  seal seal;
};

struct member_key {
  port_id id;
  struct address address;
  __be16 port;
  __u8 pad[6];
};

enum member_flags : __u32 { MEMBER_CLUSTER = 1 << SCOPE_CLUSTER, MEMBER_LOCAL = 1 << SCOPE_LOCAL };

// A UDP port has one for each endpoint that serves or is in a set, and a flow stays while its
// backend is a member. Any other port has one for each endpoint that is in no set, and with
// affinity or DSR for all. A session stays while its backend is in the chosen set.
struct member {
  enum member_flags flags;
  seal seal;
};

// `prefix_length` counts the 64 bits of the id, then bits of the 16-byte address.
struct range_key {
  __u32 prefix_length;
  port_id id;
  struct address address;
} __attribute__((packed, aligned(4)));

struct range {
  __u32 pad;
};

// Netfilter NAT's tag, as it stands in a packet's priority: the prefix, the masquerade bit, 23 bits
// of id, and the four bits that choose a qdisc's band, which stay as they were.
enum tag_bits : __u32 {
  TAG_PREFIX = 0xe0000000,
  TAG_PREFIX_MASK = 0xf0000000,
  TAG_MASQUERADE = 0x08000000,
  TAG_BAND_MASK = 0xf,
  TAG_REJECT = TAG_PREFIX | 0x10,
  // Set by the rules themselves, on a packet that is for their fallback.
  TAG_FALLBACK = TAG_PREFIX | 0x20,
};

// Keyed by `struct member_key`, and kept only under netfilter NAT. An entry whose address is all
// zeros is the agent's own, and names a list of the fallback's.
struct tag {
  __u32 priority;
  seal seal;
};

// For people and tools; no program reads it. Strings are padded with zeros.
struct port_name {
  char service[128];
  char port[64];
};

// ---- The node: written by the agent alone ----

enum address_flags : __u32 { ADDRESS_NODE_PORTS = 1 << 0 };

// One for each address of the node outside the loopback range.
struct local_address {
  enum address_flags flags;
};

struct device_key {
  __u32 ifindex;
};

enum device_flags : __u16 {
  // An Ethernet device that faces other machines.
  DEVICE_UPLINK = 1 << 0,
  DEVICE_BRIDGE_PORT = 1 << 1,
  // The local detector takes whatever arrives here for a pod's traffic.
  DEVICE_POD = 1 << 2,
  // The XDP program is attached, so frames can be redirected here.
  DEVICE_XDP = 1 << 3,
  // It has addresses on several subnets, so the SNAT address is looked up in `subnets`.
  DEVICE_MANY_SUBNETS = 1 << 4,
};

// One for each device of the node, hooked or not.
struct device {
  // The address to masquerade as; all zeros if the node has none of that family.
  struct address source[FAMILY_COUNT];
  enum device_flags flags;
  // For a port of a VLAN-aware bridge: the VLAN that the bridge itself is in. Otherwise zero.
  __u16 own_vlan;
  // The id of the network namespace at the other end of a veth, or -1.
  __s32 peer_netns;
};

// `prefix_length` counts the 32 bits of the ifindex, then bits of the 16-byte address. Under
// ifindex 0 are the subnets of every device.
struct subnet_key {
  __u32 prefix_length;
  __u32 ifindex;
  struct address address;
};

struct subnet {
  struct address source;
};

// The MAC address of one of the node's own devices.
struct mac_key {
  __u8 bytes[6];
};

// The value in a map that is a set.
struct present {
  __u32 pad;
};

enum settings_flags : __u32 {
  SETTINGS_MASQUERADE_ALL = 1 << 0,
  SETTINGS_LOCALHOST_NODE_PORTS = 1 << 1,
  // --socket-lb=auto or all: cover pods that are born while the agent is down.
  SETTINGS_COVER_NEW_PODS = 1 << 3,
  // --socket-lb=all
  SETTINGS_POD_SOCKETS = 1 << 4,
  // Hand-back: known flows go on, and new ones are left to another proxy.
  SETTINGS_DRAINING = 1 << 5,
  // New connections get a tag for netfilter, in place of BPF NAT.
  SETTINGS_NETFILTER = 1 << 6,
  // The node's own packets for a frontend reach a hook: it has a default route, and no IPVS.
  SETTINGS_NODE_PACKETS_IPV4 = 1 << 12,
  SETTINGS_NODE_PACKETS_IPV6 = 1 << 13,
  // Hand-back: conntrack has the flows, so every tc and XDP hook stops at the same moment.
  SETTINGS_BYPASS = 1 << 15,
};

enum detector : __u32 { DETECTOR_NONE, DETECTOR_NETWORK, DETECTOR_DEVICE };

struct family_settings {
  // The node's primary address; all zeros if it has none.
  struct address node;
  // Routed to the loopback device, for the sockets of a node with no default route; all zeros if it
  // is not.
  struct address stand_in;
  struct address pod_network;
  struct address pod_mask;
  enum detector detector;
};

struct settings {
  // SO_NETNS_COOKIE of the node's own namespace.
  __u64 node_netns;
  struct family_settings families[FAMILY_COUNT];
  enum settings_flags flags;
  __u32 tcp_established_seconds;
  __u32 tcp_close_wait_seconds;
  __u32 udp_seconds;
  __u32 udp_stream_seconds;
  __u32 pad;
};

// Conntrack's other timeouts, in seconds. No flag sets them, so they are the node's sysctls.
struct tcp_timeouts {
  __u32 syn_sent;
  __u32 syn_recv;
  __u32 unacknowledged;
  __u32 fin_wait;
  __u32 time_wait;
  __u32 close;
};

// A TCP listener in the node's network namespace.
struct listener {
  struct address address;
  __be16 port;
  // The agent held this port when it last wrote.
  __u16 is_agents;
};

// See failover.h.
struct failover {
  // When the agent last knew the Service tables to be up to date; zero if it never has.
  instant up_to_date_at;
  // It exists for exactly as long as the agent's process.
  struct listener agent;
  // Where kube-proxy may listen: by default, and under the agent's own configuration.
  struct listener healthz[2];
  struct listener metrics[2];
  // The agent last saw kube-proxy running, with rules for every family.
  __u32 kube_proxy_served;
};

struct moment {
  instant at;
};

// ---- Flows: written by the datapath alone ----

enum side : __u8 { SIDE_INGRESS, SIDE_EGRESS };

// A packet's addresses and ports as one kind of hook sees them.
struct tuple {
  struct address source;
  struct address destination;
  __be16 source_port;
  __be16 destination_port;
  enum protocol protocol;
  enum side side;
  __u16 pad;
} __attribute__((aligned(8)));

enum flow_state : __u8 {
  FLOW_OPENING,
  FLOW_REPLIED,
  // The client has acknowledged the backend's answer.
  FLOW_ESTABLISHED,
  FLOW_HALF_CLOSED,
  FLOW_CLOSED,
};

enum flow_flags : __u32 {
  FLOW_MASQUERADE = 1 << 0,
  FLOW_FROM_UPLINK = 1 << 1,
  // It is the node's own, taken on its way out.
  FLOW_FROM_NODE = 1 << 2,
  // 1 << 4 may still be set in a flow from layout 1, and means nothing.
  // The backend has one of the node's own addresses.
  FLOW_TO_NODE = 1 << 5,
  // It has been replaced, and keeps only its reply keys: for late answers, or to hold its SNAT
  // port.
  FLOW_RETIRED = 1 << 6,
  // It is counted in its backend's `connections`.
  FLOW_IS_LOAD = 1 << 7,
  // Its answers, or their absence, bear on its backend's health.
  FLOW_WATCHED = 1 << 8,
  // Netfilter translates it, and the flow table only observes it.
  FLOW_NETFILTER = 1 << 9,

  // The rest are bookkeeping, which `flow list` leaves out.
  // `traffic` has counted it as a connection.
  FLOW_COUNTED = 1 << 16,
  // Some of its packets pass unseen, so its TCP windows are out of date.
  FLOW_LIBERAL = 1 << 17,
  // UDP that was still in use two seconds after it began, as in conntrack.
  FLOW_STREAM = 1 << 18,
  // Its SNAT address was in `addresses`, so the flow ends if that goes.
  FLOW_SOURCE_LISTED = 1 << 19,
  // Its Service has other backends, so it can be retried on one.
  FLOW_CAN_MOVE = 1 << 20,
  // The backend refused it, or was unreachable.
  FLOW_FAILED = 1 << 21,
  // `backend_health` has counted a failure for it.
  FLOW_FAILURE_COUNTED = 1 << 22,
  // The node's socket is bound to a device, and takes no reply that comes through loopback.
  FLOW_DEVICE_BOUND = 1 << 23,
  // Its replies may need steering to the uplink that it came in by: see nat/uplink.h.
  FLOW_STEERS_REPLIES = 1 << 24,
  // Its backend has been removed, and the client's segments are answered with resets.
  FLOW_CUT = 1 << 28,
};

enum peer_marks : __u8 {
  MARK_FIN = 1 << 0,
  MARK_RESET = 1 << 1,
  // Client only: a new SYN arrived in mid-connection, and the backend has said nothing since.
  MARK_STRAY_SYN = 1 << 2,
  // Its SYN offered window scaling.
  MARK_SCALES = 1 << 3,
  // Under FLOW_LIBERAL: it has sent data and got no answer.
  MARK_UNANSWERED = 1 << 4,
  // Under FLOW_LIBERAL: the last thing heard was its reset, which could not be checked.
  MARK_UNCHECKED_RESET = 1 << 5,
  // It has sent a segment in fragments, the first of which does not tell where the segment ends.
  MARK_FRAGMENTS = 1 << 6,
};

// What one end of a TCP connection has sent. For SCTP, `next` is its verification tag.
struct tcp_peer {
  __u32 next;
  __u32 acknowledged;
  // The end of the window that the other end has opened to it.
  __u32 limit;
  // The largest window that it has advertised, before scaling.
  __u16 window;
  __u8 scale;
  enum peer_marks marks;
};

struct udp_progress {
  // For a flow to the stand-in address, a hash of the frontend that the socket asked for.
  __u32 stand_in_label;
  // The value of `member_removals` when the backend was last found to be a member.
  __u32 removals_seen;
};

// The low bits of a flow's `life`. The rest are its version, which goes up each time the record is
// freed.
enum life_bits : __u32 { LIFE_USED = 1, LIFE_LOCKED = 2, LIFE_STEP = 4 };

// CLOCK_MONOTONIC in milliseconds, modulo 2^32.
typedef __u32 flow_time;

// One record holds a whole flow. Its keys are not stored: see flow/keys.h.
struct flow {
  __u32 life;
  flow_time seen;
  // Zero for a flow that is no Service's, and is only here because its port clashed.
  port_id id;
  // Not yet added to `traffic`: packets in the top 26 bits, bytes in the rest.
  __u64 uncounted;
  // With their ports, `protocol` and `side`: the client's packets as they first meet a hook.
  struct address client;
  struct address destination;
  struct backend backend;
  union {
    // With `wire_port`, the source after SNAT; unset until the first packet leaves.
    struct address wire_source;
    // Under FLOW_NETFILTER: with `inner_port`, what the client asked for.
    struct address frontend;
  };
  __be16 client_port;
  __be16 destination_port;
  // The client's port as the node's stack sees it.
  __be16 inner_port;
  __be16 wire_port;
  enum protocol protocol;
  enum side side;
  enum flow_state state;
  // A bit for each role whose key is in the index.
  __u8 keys;
  enum flow_flags flags;
  union {
    // When the client first tried, whichever backend that went to.
    flow_time opened;
    // In a free record: the number of the next one, plus one.
    __u32 next_free;
  };
  union {
    // The client first.
    struct tcp_peer peers[2];
    struct udp_progress udp;
    struct {
      struct tcp_peer pad;
      // Until the backend answers: when the SYN passed, modulo 2^32.
      __u32 syn_microseconds;
    };
  };
};

struct flow_page {
  struct flow flows[FLOWS_PER_PAGE];
};

// One cache line. A slot is zero, or from the top: bits of a key's hash, its role, and the number
// of its flow's record.
struct flow_bucket {
  __u32 slots[SLOTS_PER_BUCKET];
  // How many keys found this bucket full and went on to a later one.
  __u32 overflowed;
};

struct flow_allocator {
  __u64 count;
  // The first free record's number plus one, and above that a count of changes.
  __u64 free_list;
  // Records from here on have never been used.
  __u32 allocated;
  // Clock hands: the records that expiry and eviction look at next.
  __u32 expiry_hand;
  __u32 eviction_hand;
  // Set once an answered UDP flow has been evicted, which tells the agent to enlarge the table.
  __u32 is_too_small;
#ifdef TEST_NEXT_LAYOUT
  __u64 added_in_next_layout;
#endif
};

struct flow_table {
  __u32 max_flows;
  __u32 buckets;
  // The width of a record's number in a slot.
  __u32 number_bits;
  // Secret, so that no sender can aim at one bucket.
  __u32 seed;
};

// The steps of a migration from one flow table to the next: see flow/migration.h.
enum migration_step : __u32 { MIGRATION_DEFERRING, MIGRATION_IMPORTING, MIGRATION_DONE };

struct flow_migration {
  enum migration_step step;
};

// The places in `previous_programs`.
enum previous_program : __u32 {
  PREVIOUS_INGRESS,
  PREVIOUS_EGRESS,
  PREVIOUS_INGRESS_RAW,
  PREVIOUS_EGRESS_RAW,
};

// Layout 1 kept each flow in a hash map under the client's tuple, and each other key as a link
// whose `owner` is that tuple.
struct layout1_flow {
  __u32 pad;
  __u8 is_link;
  enum flow_state state;
  __u16 flags;
  instant seen;
  __u32 arrival_ifindex;
  __be16 inner_port;
  __be16 wire_port;
  union {
    struct {
      port_id id;
      __u64 uncounted;
      struct backend backend;
      struct address wire_source;
      // TCP: next and acknowledged, of the client and then the backend. UDP: `udp_progress`.
      __u32 progress[4];
      __u8 marks[2];
      __u8 counted;
    };
    struct tuple owner;
  };
};

struct affinity_key {
  port_id id;
  struct address client;
};

struct affinity {
  instant used;
  struct backend backend;
  seal seal;
};

// Keyed by `struct member_key`. Flows are added as expiry visits them, at least every 10 seconds.
struct traffic {
  __u64 connections;
  __u64 packets;
  __u64 bytes;
  // Flows that left for another backend.
  __u64 moves;
};

// Keyed by `struct member_key`.
struct backend_health {
  __u64 refusals;
  // Handshakes that met silence, or an unreachable error.
  __u64 unanswered;
  // By the backend, after the handshake.
  __u64 resets;
  __u64 handshake_microseconds;
  __u64 handshakes[HANDSHAKE_BUCKETS];
};

// Keyed by `struct member_key`, and kept only under least-connection or PORT_SKIP_DEAD_BACKENDS.
struct backend_state {
  __u32 connections;
  // New flows since the backend last answered anyone. The fields below mean nothing while it is 0.
  __u32 unanswered;
  // The first of those flows, and the first from any other client (or zero).
  struct address first_client;
  instant since;
  instant others_since;
  instant last_trial;
  // By scope: zero if the backend is not skipped, and n if it was the nth of that set to be. It is
  // skipped for `first_client`, and for everyone once `others_since` is ANSWER_TIMEOUT_MS old.
  __u32 skip_ranks[2];
};

// ---- Observation ----

// What the datapath decided. Each has a counter that outlives an upgrade, so add only at the end.
enum outcome : __u32 {
  OUTCOME_FLOW_OPENED,
  OUTCOME_SOCKET_TRANSLATED,
  OUTCOME_SHORT_CUT_TAKEN,
  OUTCOME_FLOW_MOVED,
  OUTCOME_PORT_REMAPPED,
  OUTCOME_BACKEND_SKIPPED,
  OUTCOME_BACKEND_RESTORED,
  OUTCOME_FLOW_EXPIRED,
  OUTCOME_FLOW_EVICTED,
  OUTCOME_FRAGMENT_HELD,
  OUTCOME_DROP_NO_ENDPOINTS,
  OUTCOME_DROP_NO_LOCAL_ENDPOINTS,
  OUTCOME_DROP_SOURCE_RANGE,
  OUTCOME_DROP_DAMAGED_TABLE,
  OUTCOME_DROP_FLOW_TABLE_FULL,
  OUTCOME_DROP_NO_FREE_PORT,
  OUTCOME_DROP_NO_SOURCE_ADDRESS,
  OUTCOME_DROP_NO_ROUTE,
  OUTCOME_DROP_TOO_BIG,
  OUTCOME_DROP_ICMP_REDIRECT,
  OUTCOME_DROP_SCTP_FRAGMENT,
  OUTCOME_DROP_REWRITE_FAILED,
  OUTCOME_TRACE_LOST,
  OUTCOME_DROP_NO_MEMORY,
  OUTCOME_DROP_UNKNOWN_CONNECTION,
  OUTCOME_DROP_UNKNOWN_PORT,
  OUTCOME_DROP_BACKEND_FAILED,
  OUTCOME_ANSWERED_FLOW_EVICTED,
  OUTCOME_FLOW_RELAYED,
  OUTCOME_DROP_FORGED_RELAY,
  OUTCOME_DROP_BACKEND_REMOVED,
  OUTCOME_COUNT,
};

struct counter {
  __u64 count;
};

struct trace_event {
  instant at;
  // Zero if no Service is involved.
  port_id id;
  // For a socket, the source is the address that affinity goes by, with no port.
  struct tuple tuple;
  // All zeros if none was chosen.
  struct backend backend;
  enum outcome outcome;
};
