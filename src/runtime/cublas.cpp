#include "runtime/cublas.hpp"

#include <string>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "runtime/driver.hpp"
#include "runtime/memo.hpp"

namespace foveal::runtime::cublas {

const Functions& functions() {
  static const Functions opened;
  return opened;
}

Handle* handle(Device device) {
  // A handle belongs to the context in which it was made.
  static Memo<unsigned long long, Handle*> handles;
  const DeviceScope scope(device);
  unsigned long long context = 0;
  runtime::check(driver().cuCtxGetId(nullptr, &context), "read the current CUDA context");
  return handles.get(context, [] {
    Handle* created = nullptr;
    check(functions().cublasLtCreate(&created), "start");
    return created;
  });
}

void check(Status status, std::string_view action) {
  if (status == 0) return;
  throw RuntimeError("cuBLASLt cannot " + std::string(action) + ": " +
                     functions().cublasLtGetStatusString(status));
}

}  // namespace foveal::runtime::cublas

std::optional<std::string> foveal::cublas_version() {
  try {
    const std::size_t version = runtime::cublas::functions().cublasLtGetVersion();
    return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
           std::to_string(version % 100);
  } catch (const RuntimeError&) {
    return std::nullopt;
  }
}
