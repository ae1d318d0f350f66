// Carries rtnetlink messages. What is in them is the caller's business.
#include <cstring>

#include <linux/netlink.h>
#include <sys/socket.h>

#include "thread.h"

namespace holdfast {
namespace {

Descriptor openNetlink(uint32_t groups) {
  Descriptor netlink(
      check(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "open netlink"));
  int on = 1;
  for (int option : {NETLINK_EXT_ACK, NETLINK_CAP_ACK, NETLINK_GET_STRICT_CHK})
    check(setsockopt(netlink.get(), SOL_NETLINK, option, &on, sizeof(on)), "set up netlink");
  sockaddr_nl address{.nl_family = AF_NETLINK, .nl_pad = 0, .nl_pid = 0, .nl_groups = groups};
  check(bind(netlink.get(), reinterpret_cast<sockaddr *>(&address), sizeof(address)),
        "bind netlink");
  return netlink;
}

// Appends one datagram, and says whether it ends the answer.
bool receive(int netlink, Bytes &answer) {
  // The kernel sizes a dump's datagrams by the largest read so far, up to this.
  constexpr ssize_t roomy = 32768;
  ssize_t size =
      check(TEMP_FAILURE_RETRY(recv(netlink, nullptr, 0, MSG_PEEK | MSG_TRUNC)), "read netlink");
  size_t offset = answer.size();
  answer.resize(offset + std::max(size, roomy));
  size = check(recv(netlink, &answer[offset], answer.size() - offset, 0), "read netlink");
  answer.resize(offset + NLMSG_ALIGN(size));

  for (nlmsghdr header{}; offset + sizeof(header) <= answer.size();) {
    std::memcpy(&header, &answer[offset], sizeof(header));
    if (header.nlmsg_type == NLMSG_DONE || header.nlmsg_type == NLMSG_ERROR)
      return true;
    offset += NLMSG_ALIGN(std::max<size_t>(header.nlmsg_len, sizeof(header)));
  }
  return false;
}

Napi::Value netlinkRequest(Call call) {
  auto work = [request = copyBytes(call[0])] {
    Descriptor netlink = openNetlink(0);
    check(send(netlink.get(), request.data(), request.size(), 0), "write netlink");
    Bytes answer;
    while (!receive(netlink.get(), answer)) {
    }
    return answer;
  };
  return inBackground(call.Env(), std::move(work), toBuffer);
}

Napi::Value netlinkWatch(Call call) {
  auto netlink = std::make_shared<Descriptor>(openNetlink(toUint(call[0])));
  // With a queue of one, a burst of events makes one call.
  auto notify =
      Napi::ThreadSafeFunction::New(call.Env(), call[1].As<Napi::Function>(), "netlink", 1, 1);
  auto thread = std::make_shared<Thread>([netlink, notify](const Thread &self) {
    while (self.wait(netlink->get(), -1)) {
      // An overrun is one more sign that something has changed.
      while (recv(netlink->get(), nullptr, 0, MSG_DONTWAIT | MSG_TRUNC) >= 0 || errno == ENOBUFS) {
      }
      if (notify.NonBlockingCall() == napi_closing)
        return;
    }
    notify.Release();
  });
  return Napi::Function::New(call.Env(), [thread](Call) { thread->stop(); });
}

} // namespace

void defineNetlink(Napi::Object exports) {
  define(exports, "netlinkRequest", netlinkRequest);
  define(exports, "netlinkWatch", netlinkWatch);
}

} // namespace holdfast
