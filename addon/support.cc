#include "support.h"

#include <cstring>
#include <system_error>

#include <fcntl.h>

namespace holdfast {

Napi::Error SystemError::toJs(Napi::Env env) const {
  auto error = Napi::Error::New(env, operation + ": " + std::generic_category().message(number));
  const char *name = strerrorname_np(number);
  error.Set("code", name ? name : "E" + std::to_string(number));
  error.Set("detail", detail);
  return error;
}

Descriptor duplicate(int fd) { return Descriptor(check(fcntl(fd, F_DUPFD_CLOEXEC, 3), "dup")); }

std::span<uint8_t> viewBytes(Napi::Value value) {
  if (!value.IsBuffer())
    throw Napi::TypeError::New(value.Env(), "expected a Buffer");
  auto buffer = value.As<Napi::Buffer<uint8_t>>();
  return {buffer.Data(), buffer.Length()};
}

Bytes copyBytes(Napi::Value value) {
  if (value.IsUndefined())
    return {};
  auto bytes = viewBytes(value);
  return {bytes.begin(), bytes.end()};
}

Napi::Value toBuffer(Napi::Env env, std::span<const uint8_t> bytes) {
  return Napi::Buffer<uint8_t>::Copy(env, bytes.data(), bytes.size());
}

void define(Napi::Object target, const char *name, std::function<Napi::Value(Call)> function) {
  auto guarded = [function = std::move(function)](Call call) {
    try {
      return function(call);
    } catch (const SystemError &error) {
      throw error.toJs(call.Env());
    }
  };
  target.Set(name, Napi::Function::New(target.Env(), guarded, name));
}

} // namespace holdfast
