// The CUDA driver, opened on first use.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>

#include "runtime/kernel.hpp"
#include "runtime/library.hpp"

namespace foveal::runtime {

struct Driver {
  Library library{"libcuda.so.1", "Work on a GPU needs NVIDIA's driver."};
  FOVEAL_IMPORT(cuCtxGetCurrent);
  FOVEAL_IMPORT(cuCtxGetDevice);
  FOVEAL_IMPORT(cuCtxGetId);
  FOVEAL_IMPORT(cuCtxPopCurrent);
  FOVEAL_IMPORT(cuCtxPushCurrent);
  FOVEAL_IMPORT(cuDeviceGet);
  FOVEAL_IMPORT(cuDeviceGetAttribute);
  FOVEAL_IMPORT(cuDeviceGetCount);
  FOVEAL_IMPORT(cuDeviceGetName);
  FOVEAL_IMPORT(cuDevicePrimaryCtxRetain);
  FOVEAL_IMPORT(cuDeviceTotalMem);
  FOVEAL_IMPORT(cuDriverGetVersion);
  FOVEAL_IMPORT(cuGetErrorName);
  FOVEAL_IMPORT(cuGetErrorString);
  FOVEAL_IMPORT(cuInit);
  FOVEAL_IMPORT(cuKernelGetAttribute);
  FOVEAL_IMPORT(cuKernelSetAttribute);
  FOVEAL_IMPORT(cuLaunchKernelEx);
  FOVEAL_IMPORT(cuLibraryGetKernel);
  FOVEAL_IMPORT(cuLibraryLoadData);
  FOVEAL_IMPORT(cuMemsetD8Async);
  FOVEAL_IMPORT(cuStreamIsCapturing);
  FOVEAL_IMPORT(cuTensorMapEncodeTiled);
  FOVEAL_IMPORT(cuThreadExchangeStreamCaptureMode);
};

/// The initialised driver. Throws RuntimeError if there is none, or it finds no GPU.
const Driver& driver();

/// Throws RuntimeError("cannot <action> <subject>: <the driver's reason>") unless `result` is a success.
void check(CUresult result, std::string_view action, std::string_view subject = {});

/// Makes sure that this thread's current context is one of the device's. It keeps the caller's, such as a
/// green context, to which the default stream then belongs. Otherwise it pushes the device's primary context,
/// and afterwards puts back what was there, even nothing.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

/// Throws RuntimeError, ending in `remedy`, unless the driver can load what this NVRTC, such as "13.0.88",
/// has compiled. The driver's version is in the form 12080.
void check_loadable(const std::string& nvrtc_version, int driver_version, std::string_view remedy);

/// The newest CUDA that the driver supports, such as 12080 for 12.8.
int driver_version();

/// Loading code allocates memory, which a strict stream capture, in any thread, may take for a mistake.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { check(driver().cuThreadExchangeStreamCaptureMode(&mode_), "relax stream capture"); }
  // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
  ~RelaxedCaptureScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Loads a kernel from a cubin or from PTX, for the life of the process, and allows it all the shared memory
/// that the device has. The kernel runs in any of the device's contexts. This may be called while a stream is
/// being captured.
CUkernel load_function(Device device, const void* image, const char* symbol);

/// Queues a loaded kernel, whose `name` serves for errors.
void launch_function(const Context& context, Device device, CUkernel function, std::string_view name,
                     const LaunchShape& shape, const void* params);

}  // namespace foveal::runtime
