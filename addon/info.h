#pragma once

#include <bpf/bpf.h>

#include "support.h"

namespace holdfast {

// What the kernel says of a map, a program or a link.
template <typename Info> Info infoOf(int fd) {
  Info info{};
  uint32_t size = sizeof(info);
  check(bpf_obj_get_info_by_fd(fd, &info, &size), "describe a BPF object");
  return info;
}

} // namespace holdfast
