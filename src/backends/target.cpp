#include "backends/target.hpp"

#include <algorithm>
#include <atomic>

#include "foveal/error.hpp"
#include "runtime/cudnn.hpp"
#include "runtime/environment.hpp"
#include "runtime/kernel.hpp"

namespace foveal {
namespace {

/// The portable kernels do not use the tensor cores' own instructions on these, and reach far less than
/// cuDNN.
bool wants_cudnn(int compute_capability) {
  return (compute_capability == 100 || compute_capability == 103) &&
         !runtime::environment("FOVEAL_GPU_BACKEND");
}

std::atomic<int> free_sms;

}  // namespace

void set_sm_margin(int sms) {
  if (sms < 0) throw ValueError("sm_margin is " + std::to_string(sms) + "; expected at least 0");
  free_sms = sms;
}

int sm_margin() { return free_sms; }

std::string gpu_backend(int compute_capability) {
  if (wants_cudnn(compute_capability) && !runtime::cudnn::unavailability()) return "cudnn";
  const bool is_hopper = compute_capability == 90;
  std::string name = runtime::environment("FOVEAL_GPU_BACKEND").value_or(is_hopper ? "hopper" : "portable");
  if (name == "cudnn") {
    if (const auto& reason = runtime::cudnn::unavailability())
      throw RuntimeError("FOVEAL_GPU_BACKEND is cudnn, but " + *reason);
  } else if (name != "hopper" && name != "portable") {
    throw ValueError("FOVEAL_GPU_BACKEND is \"" + name + "\"; expected cudnn, hopper or portable");
  }
  if (name == "hopper" && !is_hopper) {
    throw ValueError("FOVEAL_GPU_BACKEND is hopper, which needs sm_90, but the GPU is sm_" +
                     std::to_string(compute_capability));
  }
  return name;
}

Target::Target(Device device) : device(device) {
  if (!device.is_cuda()) return;
  gpu = &runtime::supported_device(device);
  family = gpu_backend(gpu->compute_capability);
  lacks_cudnn = wants_cudnn(gpu->compute_capability) && family != "cudnn";
}

int Target::persistent_blocks() const { return std::max(gpu->multiprocessors - sm_margin(), 1); }

}  // namespace foveal
