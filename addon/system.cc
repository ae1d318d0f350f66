#include <cstdio>

#include <bpf/bpf.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "support.h"

namespace holdfast {
namespace {

Napi::Value pin(Call call) {
  check(bpf_obj_pin(toInt(call[0]), toText(call[1]).c_str()), "pin a BPF object");
  return call.Env().Undefined();
}

Napi::Value openPin(Call call) {
  return Napi::Value::From(call.Env(), check(bpf_obj_get(toText(call[0]).c_str()), "open a pin"));
}

Napi::Value tryLock(Call call) {
  int status = flock(toInt(call[0]), LOCK_EX | LOCK_NB);
  if (status < 0 && errno != EWOULDBLOCK)
    throw SystemError{"lock", errno};
  return Napi::Value::From(call.Env(), status == 0);
}

Napi::Value exchangePaths(Call call) {
  std::string first = toText(call[0]);
  std::string second = toText(call[1]);
  check(renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE), "rename");
  return call.Env().Undefined();
}

Napi::Value netnsCookie(Call call) {
  Descriptor probe(check(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
  uint64_t cookie = 0;
  socklen_t size = sizeof(cookie);
  check(getsockopt(probe.get(), SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &size),
        "identify the network namespace");
  return Napi::BigInt::New(call.Env(), cookie);
}

// Sends a whole IP packet, whatever its source address.
Napi::Value sendPacket(Call call) {
  auto packet = viewBytes(call[0]);
  auto destination = viewBytes(call[1]);
  const auto *address = reinterpret_cast<const sockaddr *>(destination.data());
  if (destination.size() < sizeof(sockaddr))
    throw SystemError{"send a packet", EINVAL};
  Descriptor raw(
      check(socket(address->sa_family, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_RAW), "open a raw socket"));
  check(sendto(raw.get(), packet.data(), packet.size(), 0, address, destination.size()),
        "send a packet");
  return call.Env().Undefined();
}

} // namespace

void defineSystem(Napi::Object exports) {
  define(exports, "pin", pin);
  define(exports, "openPin", openPin);
  define(exports, "tryLock", tryLock);
  define(exports, "exchangePaths", exchangePaths);
  define(exports, "netnsCookie", netnsCookie);
  define(exports, "sendPacket", sendPacket);
}

} // namespace holdfast
