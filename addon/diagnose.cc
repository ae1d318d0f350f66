// For the commands that look into a node: sending a marked probe, and watching it go by.
#include <array>

#include <linux/filter.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include "support.h"

namespace holdfast {
namespace {

Napi::Value enterNetns(Call call) {
  check(setns(toInt(call[0]), CLONE_NEWNET), "enter a network namespace");
  return call.Env().Undefined();
}

Napi::Value isHungUp(Call call) {
  pollfd watched{.fd = toInt(call[0]), .events = 0, .revents = 0};
  return Napi::Value::From(call.Env(), poll(&watched, 1, 0) > 0);
}

// Only a socket under repair may be given its first sequence number, which it then keeps.
void setFirstSequenceNumber(int fd, uint32_t number) {
  auto set = [fd](int option, uint32_t value) {
    check(setsockopt(fd, SOL_TCP, option, &value, sizeof(value)), "mark a TCP probe");
  };
  set(TCP_REPAIR, TCP_REPAIR_ON);
  set(TCP_REPAIR_QUEUE, TCP_SEND_QUEUE);
  set(TCP_QUEUE_SEQ, number);
  set(TCP_REPAIR, TCP_REPAIR_OFF);
}

// The socket is made on the calling thread, and so in that thread's network namespace.
Napi::Value dial(Call call) {
  Bytes destination = copyBytes(call[0]);
  const auto *address = reinterpret_cast<const sockaddr *>(destination.data());
  bool isTcp = toInt(call[1]) == IPPROTO_TCP;
  uint32_t token = toUint(call[2]);
  int type = (isTcp ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK | SOCK_CLOEXEC;
  Descriptor probe(check(socket(address->sa_family, type, 0), "open a socket"));
  if (isTcp)
    setFirstSequenceNumber(probe.get(), token);

  uint32_t payload = htonl(token);
  bool started = connect(probe.get(), address, destination.size()) == 0 || errno == EINPROGRESS;
  bool sent = started && (isTcp || send(probe.get(), &payload, sizeof(payload), 0) > 0);
  int failure = sent ? 0 : errno;
  // The port is at the same offset in both families.
  sockaddr_in6 local{};
  socklen_t size = sizeof(local);
  getsockname(probe.get(), reinterpret_cast<sockaddr *>(&local), &size);

  auto wait = [probe = std::move(probe), isTcp, failure, timeoutMs = toInt(call[3])] {
    if (failure)
      return failure;
    pollfd watched{.fd = probe.get(), .events = short(isTcp ? POLLOUT : POLLIN), .revents = 0};
    if (check(poll(&watched, 1, timeoutMs), "wait for a probe") == 0)
      return ETIMEDOUT;
    int error = 0;
    socklen_t size = sizeof(error);
    check(getsockopt(probe.get(), SOL_SOCKET, SO_ERROR, &error, &size), "read a probe's result");
    return error;
  };
  auto finish = [port = ntohs(local.sin6_port)](Napi::Env env, int error) {
    auto result = Napi::Object::New(env);
    result["port"] = port;
    result["errno"] = error;
    return result;
  };
  return inBackground(call.Env(), std::move(wait), finish);
}

constexpr uint32_t tapBytes = 256;

// The filter passes a packet that has the token, or the number after it, anywhere that a header
// could put it: also inside a tunnel, or quoted by an ICMP error.
Napi::Value tapOpen(Call call) {
  std::vector<sock_filter> code;
  for (uint32_t offset = 24; offset < tapBytes - 64; offset += 2) {
    code.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset));
    code.push_back(BPF_STMT(BPF_ALU | BPF_SUB | BPF_K, toUint(call[0])));
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, 1, 1, 0));
    code.push_back(BPF_STMT(BPF_RET | BPF_K, tapBytes));
  }
  code.push_back(BPF_STMT(BPF_RET | BPF_K, 0));
  sock_fprog filter{.len = static_cast<uint16_t>(code.size()), .filter = code.data()};

  // With no protocol it receives nothing, until it has its filter and is bound.
  Descriptor tap(check(socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a packet socket"));
  check(setsockopt(tap.get(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)), "filter");
  sockaddr_ll everywhere{};
  everywhere.sll_family = AF_PACKET;
  everywhere.sll_protocol = htons(ETH_P_ALL);
  check(bind(tap.get(), reinterpret_cast<sockaddr *>(&everywhere), sizeof(everywhere)), "bind");
  return Napi::Value::From(call.Env(), tap.release());
}

Napi::Value tapRead(Call call) {
  std::array<uint8_t, tapBytes> packet{};
  sockaddr_ll from{};
  socklen_t size = sizeof(from);
  ssize_t length = recvfrom(toInt(call[0]), packet.data(), packet.size(), MSG_DONTWAIT,
                            reinterpret_cast<sockaddr *>(&from), &size);
  if (length < 0 && errno == EAGAIN)
    return call.Env().Undefined();
  check(length, "read a packet");

  std::array<char, IF_NAMESIZE> device{};
  if_indextoname(from.sll_ifindex, device.data());
  auto result = Napi::Object::New(call.Env());
  result["device"] = std::string(device.data());
  result["outgoing"] = from.sll_pkttype == PACKET_OUTGOING;
  result["packet"] = toBuffer(call.Env(), std::span(packet).first(length));
  return result;
}

} // namespace

void defineDiagnose(Napi::Object exports) {
  define(exports, "enterNetns", enterNetns);
  define(exports, "isHungUp", isHungUp);
  define(exports, "dial", dial);
  define(exports, "tapOpen", tapOpen);
  define(exports, "tapRead", tapRead);
}

} // namespace holdfast
