#include <bpf/libbpf.h>

#include "info.h"

namespace holdfast {
namespace {

Napi::Value programInfo(Call call) {
  auto info = infoOf<bpf_prog_info>(toInt(call[0]));
  const char *type = libbpf_bpf_prog_type_str(static_cast<bpf_prog_type>(info.type));
  auto result = Napi::Object::New(call.Env());
  result["id"] = info.id;
  result["type"] = type ? type : "unknown";
  result["tag"] = toBuffer(call.Env(), info.tag);
  result["loadedAtUptime"] = static_cast<double>(info.load_time) / 1e9;
  result["instructions"] = info.xlated_prog_len / sizeof(bpf_insn);
  result["verifiedInstructions"] = info.verified_insns;
  result["jitedBytes"] = info.jited_prog_len;
  return result;
}

struct TestRun {
  Descriptor program;
  Bytes data, context;
  int repeat;
  uint32_t verdict = 0, nanoseconds = 0;

  explicit TestRun(Call call)
      : program(duplicate(toInt(call[0]))), data(copyBytes(call[1])), context(copyBytes(call[2])),
        repeat(toInt(call[3])) {}

  // Replaces `data` and `context` with what the program left of them.
  void run() {
    constexpr size_t growth = 4096;
    Bytes dataOut(data.size() + growth);
    Bytes contextOut(context.empty() ? 0 : growth);
    bpf_test_run_opts options{};
    options.sz = sizeof(options);
    options.data_in = data.data();
    options.data_size_in = data.size();
    options.data_out = dataOut.data();
    options.data_size_out = dataOut.size();
    options.ctx_in = context.empty() ? nullptr : context.data();
    options.ctx_size_in = context.size();
    options.ctx_out = context.empty() ? nullptr : contextOut.data();
    options.ctx_size_out = contextOut.size();
    options.repeat = repeat;
    check(bpf_prog_test_run_opts(program.get(), &options), "run a program");
    data.assign(dataOut.begin(), dataOut.begin() + options.data_size_out);
    context.assign(contextOut.begin(), contextOut.begin() + options.ctx_size_out);
    verdict = options.retval;
    nanoseconds = options.duration;
  }
};

Napi::Value describeRun(Napi::Env env, const TestRun &run) {
  auto result = Napi::Object::New(env);
  result["verdict"] = static_cast<int32_t>(run.verdict);
  result["data"] = toBuffer(env, run.data);
  result["context"] = toBuffer(env, run.context);
  result["nanoseconds"] = run.nanoseconds;
  return result;
}

Napi::Value programRun(Call call) {
  TestRun run(call);
  run.run();
  return describeRun(call.Env(), run);
}

Napi::Value programRunInBackground(Call call) {
  auto work = [run = TestRun(call)]() mutable {
    run.run();
    return std::move(run);
  };
  return inBackground(call.Env(), std::move(work), describeRun);
}

} // namespace

void definePrograms(Napi::Object exports) {
  define(exports, "programInfo", programInfo);
  define(exports, "programRun", programRun);
  define(exports, "programRunInBackground", programRunInBackground);
}

} // namespace holdfast
