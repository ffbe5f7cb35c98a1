#include "runtime/driver.hpp"

#include <array>
#include <limits>

#include "foveal/error.hpp"
#include "runtime/dry_run.hpp"
#include "runtime/memo.hpp"

namespace foveal::runtime {
namespace {

const Driver& uninitialised_driver() {
  static const Driver functions;
  return functions;
}

CUdevice handle_of(Device device) {
  if (!device.is_cuda()) throw ValueError("expected a GPU, but the device is " + to_string(device));
  CUdevice handle = 0;
  check(driver().cuDeviceGet(&handle, device.index), "find", to_string(device));
  return handle;
}

CUcontext primary_context(Device device) {
  static Memo<std::pair<Device::Type, int>, CUcontext> contexts;
  return contexts.get(std::pair(device.type, device.index), [&] {
    CUcontext context = nullptr;
    check(driver().cuDevicePrimaryCtxRetain(&context, handle_of(device)), "open", to_string(device));
    return context;
  });
}

DeviceProperties query_properties(Device device) {
  const CUdevice handle = handle_of(device);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle), "query", to_string(device));
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), "query", to_string(device));
  std::size_t memory_bytes = 0;
  check(driver().cuDeviceTotalMem(&memory_bytes, handle), "query", to_string(device));
  return {.name = name.data(),
          .compute_capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .memory_bytes = static_cast<std::int64_t>(memory_bytes),
          .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          .max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

std::string dotted(int major, int minor) { return std::to_string(major) + "." + std::to_string(minor); }
std::string cuda_release(int driver_version) {
  return dotted(driver_version / 1000, driver_version % 1000 / 10);
}

bool has_driver() {
  try {
    driver();
    return true;
  } catch (const RuntimeError&) {
    return false;
  }
}

}  // namespace

const Driver& driver() {
  static const Driver& initialised = []() -> const Driver& {
    check(uninitialised_driver().cuInit(0), "start the CUDA driver");
    return uninitialised_driver();
  }();
  return initialised;
}

void check(CUresult result, std::string_view action, std::string_view subject) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* reason = nullptr;
  uninitialised_driver().cuGetErrorName(result, &name);
  uninitialised_driver().cuGetErrorString(result, &reason);
  std::string message = "cannot " + std::string(action);
  if (!subject.empty()) message.append(" ").append(subject);
  message.append(": ").append(reason != nullptr ? reason : "CUDA error");
  if (result ==
      CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {  // Only the built-in kernels come as PTX, for later GPUs.
    message += " Update the driver, or build foveal with NVRTC 12.8, whose PTX every supported driver reads";
  }
  throw RuntimeError(message + " (" + (name != nullptr ? name : std::to_string(result)) + ")");
}

DeviceScope::DeviceScope(Device device) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "read the current CUDA context");
  if (current != nullptr) {
    CUdevice owner = 0;
    check(driver().cuCtxGetDevice(&owner), "read the current CUDA context");
    if (owner == handle_of(device)) return;
  }
  check(driver().cuCtxPushCurrent(primary_context(device)), "switch the CUDA context");
  pushed_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

const DeviceProperties& device_properties(Device device) {
  static Memo<std::pair<Device::Type, int>, DeviceProperties> properties;
  return properties.get(std::pair(device.type, device.index), [&] { return query_properties(device); });
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "read the driver's version");
  return version;
}

void check_loadable(const std::string& nvrtc_version, int driver_version, std::string_view remedy) {
  if (std::stoi(nvrtc_version) <= driver_version / 1000) return;
  throw RuntimeError("the driver is for CUDA " + cuda_release(driver_version) +
                     ", and cannot load kernels that NVRTC " + nvrtc_version +
                     " has compiled. Update the driver, or " + std::string(remedy));
}

void check_support(const DeviceProperties& gpu, int driver_version) {
  if (gpu.compute_capability < 80) {
    throw RuntimeError("foveal needs a GPU of compute capability 8.0 (Ampere) or later, but the " + gpu.name +
                       " has " + dotted(gpu.compute_capability / 10, gpu.compute_capability % 10));
  }
  if (driver_version < 12080) {
    throw RuntimeError(
        "foveal needs a driver for CUDA 12.8 (release 570 or later), but this one is for CUDA " +
        cuda_release(driver_version));
  }
}

const DeviceProperties& supported_device(Device device) {
  if (const DryRun* run = DryRun::active()) return run->gpu();
  static const int version = driver_version();
  const DeviceProperties& properties = device_properties(device);
  check_support(properties, version);
  return properties;
}

CUkernel load_function(Device device, const void* image, const char* symbol) {
  const int max_shared_bytes = supported_device(device).max_shared_bytes;
  const DeviceScope scope(device);
  const RelaxedCaptureScope relaxed;
  CUlibrary library = nullptr;
  CUkernel function = nullptr;
  check(driver().cuLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "load",
        symbol);
  check(driver().cuLibraryGetKernel(&function, library, symbol), "load", symbol);

  // This is only a ceiling: each launch takes what it asks for.
  int static_bytes = 0;
  check(driver().cuKernelGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function,
                                      handle_of(device)),
        "query", symbol);
  check(driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      max_shared_bytes - static_bytes, function, handle_of(device)),
        "allow shared memory to", symbol);
  return function;
}

void launch_function(const Context& context, Device device, CUkernel function, std::string_view name,
                     const LaunchShape& shape, const void* params) {
  if (shape.blocks < 1 || shape.blocks > std::numeric_limits<int>::max()) {
    throw RuntimeError("cannot launch " + std::string(name) + " with " + std::to_string(shape.blocks) +
                       " blocks");
  }
  CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  cluster.value.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  CUlaunchConfig config{};
  config.gridDimX = static_cast<unsigned>(shape.blocks);
  config.blockDimX = shape.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shape.shared_bytes;
  config.hStream = static_cast<CUstream>(context.stream);
  config.attrs = &cluster;
  config.numAttrs = shape.cluster_blocks > 1 ? 1 : 0;

  void* argument = const_cast<void*>(params);
  const DeviceScope scope(device);
  check(driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(function), &argument, nullptr),
        "launch", name);
}

}  // namespace foveal::runtime

namespace foveal {

std::optional<std::string> cuda_driver_version() {
  if (!runtime::has_driver()) return std::nullopt;
  return runtime::cuda_release(runtime::driver_version());
}

std::vector<DeviceProperties> cuda_devices() {
  int count = 0;
  if (runtime::has_driver()) runtime::check(runtime::driver().cuDeviceGetCount(&count), "count the GPUs");
  std::vector<DeviceProperties> devices(count);
  for (int index = 0; index < count; ++index)
    devices[index] = runtime::device_properties(Device::cuda(index));
  return devices;
}

}  // namespace foveal
