// What the library has done so far, and what it finds on this machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace foveal {

std::string version();

/// Counters since the process began, over every back end. Empty work moves none of them.
struct KernelStats {
  std::int64_t compiled = 0;       ///< GPU kernels compiled
  std::int64_t loaded = 0;         ///< GPU kernels read from the cache on disk instead
  std::int64_t launched = 0;       ///< kernels run, on the CPU or a GPU
  std::int64_t scratch_bytes = 0;  ///< all the scratch memory ever asked of an allocator

  bool operator==(const KernelStats&) const = default;
};

KernelStats kernel_stats();

/// Adds a folder in which to look for the libraries that are opened on first use, such as NVRTC.
void add_library_directory(const std::string& directory);

/// `FOVEAL_CACHE_DIR`, or else `foveal` in the user's cache folder. It is created by the first compilation.
std::string kernel_cache_directory();

struct CachedKernel {
  std::string name;
  std::string arch;  ///< such as "sm_90a"
  std::int64_t bytes = 0;
};

/// The intact entries of the kernel cache, by name.
std::vector<CachedKernel> kernel_cache_contents();

/// Such as "13.0.88"; nothing if NVRTC is not found.
std::optional<std::string> nvrtc_version();

/// Such as "13.1.0"; nothing if cuBLASLt, on which the layers' matrix products run, is not found.
std::optional<std::string> cublas_version();

/// The newest CUDA that the driver supports, such as "13.0"; nothing if there is no working driver.
std::optional<std::string> cuda_driver_version();

struct DeviceProperties {
  std::string name;
  int compute_capability = 0;  ///< 90 for Hopper
  int multiprocessors = 0;
  std::int64_t memory_bytes = 0;
  std::int64_t l2_bytes = 0;
  int max_shared_bytes = 0;  ///< for one block
};

/// "hopper", "portable" or "cudnn": the kernels that such a GPU runs, as FOVEAL_GPU_BACKEND may force them.
std::string gpu_backend(int compute_capability);

/// Makes persistent kernels leave so many SMs free, for NCCL. It holds for all threads, and changes no
/// result.
void set_sm_margin(int sms);
int sm_margin();

/// The visible GPUs, by index; none if there is no working driver.
std::vector<DeviceProperties> cuda_devices();

}  // namespace foveal
