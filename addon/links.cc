// Whatever changes or asks about an attachment waits for the RTNL lock, and often for an RCU grace
// period, so all of it runs in the background.
#include "info.h"

namespace holdfast {
namespace {

bpf_attach_type toAttachType(Napi::Value value) {
  return static_cast<bpf_attach_type>(toUint(value));
}

Napi::Value linkCreate(Call call) {
  return inBackground(call.Env(), [program = duplicate(toInt(call[0])), target = toInt(call[1]),
                                   type = toAttachType(call[2]), flags = toUint(call[3])] {
    bpf_link_create_opts options{};
    options.sz = sizeof(options);
    options.flags = flags;
    return check(bpf_link_create(program.get(), target, type, &options), "attach a program");
  });
}

Napi::Value linkUpdate(Call call) {
  return inBackground(
      call.Env(), [link = duplicate(toInt(call[0])), program = duplicate(toInt(call[1]))] {
        return check(bpf_link_update(link.get(), program.get(), nullptr), "update a link");
      });
}

Napi::Value linkDetach(Call call) {
  return inBackground(call.Env(), [link = duplicate(toInt(call[0]))] {
    return check(bpf_link_detach(link.get()), "detach a link");
  });
}

Napi::Value linkInfo(Call call) {
  auto work = [link = duplicate(toInt(call[0]))] { return infoOf<bpf_link_info>(link.get()); };
  return inBackground(call.Env(), std::move(work), [](Napi::Env env, const bpf_link_info &info) {
    auto result = Napi::Object::New(env);
    result["id"] = info.id;
    result["programId"] = info.prog_id;
    // Older headers lack tcx, whose ifindex lies where XDP's does.
    result["target"] = info.type == BPF_LINK_TYPE_CGROUP ? info.cgroup.cgroup_id : info.xdp.ifindex;
    return result;
  });
}

Napi::Value attachedPrograms(Call call) {
  auto work = [target = toInt(call[0]), type = toAttachType(call[1])] {
    constexpr uint32_t kernelLimit = 64;
    std::vector<uint32_t> ids(kernelLimit);
    uint32_t count = ids.size();
    check(bpf_prog_query(target, type, 0, nullptr, ids.data(), &count), "list attached programs");
    ids.resize(count);
    return ids;
  };
  return inBackground(call.Env(), work, [](Napi::Env env, const std::vector<uint32_t> &ids) {
    auto result = Napi::Array::New(env);
    for (uint32_t id : ids)
      result[result.Length()] = id;
    return result;
  });
}

} // namespace

void defineLinks(Napi::Object exports) {
  define(exports, "linkCreate", linkCreate);
  define(exports, "linkUpdate", linkUpdate);
  define(exports, "linkDetach", linkDetach);
  define(exports, "linkInfo", linkInfo);
  define(exports, "attachedPrograms", attachedPrograms);
}

} // namespace holdfast
