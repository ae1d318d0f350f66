// The parts of a node's state that netlink neither lists nor announces.
#include <array>

#include <bpf/bpf.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "support.h"

namespace holdfast {
namespace {

Napi::Value xtablesGet(Call call) {
  auto work = [family = toInt(call[0]), option = toInt(call[1]), question = copyBytes(call[2])] {
    Descriptor ip(check(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
    Bytes answer = question;
    auto size = static_cast<socklen_t>(answer.size());
    int level = family == AF_INET ? SOL_IP : SOL_IPV6;
    check(getsockopt(ip.get(), level, option, answer.data(), &size), "read legacy iptables");
    return answer;
  };
  return inBackground(call.Env(), std::move(work), toBuffer);
}

Napi::Value programsOnDevices(Call call) {
  auto devices = call[0].As<Napi::Array>();
  std::vector<int> indexes;
  indexes.reserve(devices.Length());
  for (uint32_t i = 0; i < devices.Length(); i++)
    indexes.push_back(toInt(devices.Get(i)));

  using Pairs = std::vector<std::pair<int, uint32_t>>;
  auto work = [indexes, type = static_cast<bpf_attach_type>(toUint(call[1]))] {
    constexpr size_t kernelLimit = 64;
    Pairs found;
    for (int index : indexes) {
      std::array<uint32_t, kernelLimit> ids{};
      uint32_t count = ids.size();
      int status = bpf_prog_query(index, type, 0, nullptr, ids.data(), &count);
      if (status < 0 && errno == ENODEV)
        continue;
      check(status, "list attached programs");
      for (uint32_t id : std::span(ids).first(count))
        found.emplace_back(index, id);
    }
    return found;
  };
  return inBackground(call.Env(), std::move(work), [](Napi::Env env, const Pairs &found) {
    auto result = Napi::Array::New(env);
    for (auto [index, id] : found) {
      auto program = Napi::Object::New(env);
      program["index"] = index;
      program["id"] = id;
      result[result.Length()] = program;
    }
    return result;
  });
}

} // namespace

void defineNode(Napi::Object exports) {
  define(exports, "xtablesGet", xtablesGet);
  define(exports, "programsOnDevices", programsOnDevices);
}

} // namespace holdfast
