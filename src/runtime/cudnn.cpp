#include "runtime/cudnn.hpp"

#include <array>

#include "foveal/error.hpp"
#include "runtime/driver.hpp"
#include "runtime/library.hpp"
#include "runtime/memo.hpp"

namespace foveal::runtime::cudnn {
namespace {

using Status = int;

// Earlier releases have known faults in attention, which their own front end works around.
constexpr std::size_t kOldestVersion = 91900;

#define FOVEAL_IMPORT_CUDNN(name, ...) \
  std::add_pointer_t<__VA_ARGS__> const name = library.function<__VA_ARGS__>(#name)

struct Functions {
  Library library{"libcudnn.so.9",
                  "The cudnn back end needs cuDNN 9, which comes with PyTorch's CUDA builds."};
  FOVEAL_IMPORT_CUDNN(cudnnGetVersion, std::size_t());
  FOVEAL_IMPORT_CUDNN(cudnnGetErrorString, const char*(Status));
  FOVEAL_IMPORT_CUDNN(cudnnGetLastErrorString, void(char*, std::size_t));
  FOVEAL_IMPORT_CUDNN(cudnnCreate, Status(Handle**));
  FOVEAL_IMPORT_CUDNN(cudnnSetStream, Status(Handle*, void*));
  FOVEAL_IMPORT_CUDNN(cudnnBackendCreateDescriptor, Status(Kind, Object**));
  FOVEAL_IMPORT_CUDNN(cudnnBackendDestroyDescriptor, Status(Object*));
  FOVEAL_IMPORT_CUDNN(cudnnBackendSetAttribute, Status(Object*, Key, int, std::int64_t, const void*));
  FOVEAL_IMPORT_CUDNN(cudnnBackendGetAttribute,
                      Status(Object*, Key, int, std::int64_t, std::int64_t*, void*));
  FOVEAL_IMPORT_CUDNN(cudnnBackendFinalize, Status(Object*));
  FOVEAL_IMPORT_CUDNN(cudnnBackendExecute, Status(Handle*, Object*, Object*));
};

const Functions& functions() {
  static const Functions opened;
  return opened;
}

std::string reason_for(Status status) {
  std::array<char, 512> detail{};
  functions().cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  std::string reason = functions().cudnnGetErrorString(status);
  if (detail[0] != '\0') reason.append(", ").append(detail.data());
  return reason;
}

void check(Status status, const char* action) {
  if (status != 0) throw RuntimeError(std::string("cuDNN cannot ") + action + ": " + reason_for(status));
}

std::string release_of(std::size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
}

}  // namespace

Descriptor::Descriptor(Kind kind) {
  Object* object = nullptr;
  check(functions().cudnnBackendCreateDescriptor(kind, &object), "describe attention");
  object_.reset(object, functions().cudnnBackendDestroyDescriptor);
}

void Descriptor::write(Key key, int code, std::int64_t count, const void* values) {
  check(functions().cudnnBackendSetAttribute(object_.get(), key, code, count, values), "describe attention");
}

std::int64_t Descriptor::read(Key key, int code, std::int64_t count, void* values) const {
  std::int64_t found = 0;
  check(functions().cudnnBackendGetAttribute(get(), key, code, count, &found, values), "plan attention");
  return found;
}

Descriptor& Descriptor::finish() {
  check(functions().cudnnBackendFinalize(get()), "describe attention");
  return *this;
}

std::optional<std::string> Descriptor::try_to_finish() {
  const Status status = functions().cudnnBackendFinalize(object_.get());
  return status == 0 ? std::nullopt : std::optional(reason_for(status));
}

const std::optional<std::string>& unavailability() {
  static const std::optional<std::string> reason = []() -> std::optional<std::string> {
    try {
      const std::size_t version = functions().cudnnGetVersion();
      if (version >= kOldestVersion) return std::nullopt;
      return "cuDNN is release " + release_of(version) + ", and the cudnn back end needs " +
             release_of(kOldestVersion);
    } catch (const RuntimeError& error) {
      return error.what();
    }
  }();
  return reason;
}

const Session& session() {
  static Memo<unsigned long long, Session> sessions;
  unsigned long long context = 0;
  runtime::check(driver().cuCtxGetId(nullptr, &context), "read the current CUDA context");
  return sessions.get(context, [] {
    const RelaxedCaptureScope relaxed;
    Handle* created = nullptr;
    check(functions().cudnnCreate(&created), "start");
    return Session{created};
  });
}

void execute(Handle* handle, void* stream, const Descriptor& plan, const Descriptor& arguments) {
  check(functions().cudnnSetStream(handle, stream), "use the stream");
  check(functions().cudnnBackendExecute(handle, plan.get(), arguments.get()), "run attention");
}

}  // namespace foveal::runtime::cudnn
