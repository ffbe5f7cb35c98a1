// The device that a call runs on, as the back ends see it.
#pragma once

#include <string>

#include "foveal/runtime.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct Target {
  /// Throws RuntimeError if it is a GPU, and that or its driver is too old.
  explicit Target(Device device);

  /// The most CTAs of a persistent kernel, each of which fills an SM: all SMs but `sm_margin`, and at
  /// least 1.
  int persistent_blocks() const;

  Device device;
  const DeviceProperties* gpu = nullptr;
  /// "cpu", or the family of GPU kernels that `gpu_backend` names.
  std::string family = "cpu";
  /// Whether that would be "cudnn" if the library were there.
  bool lacks_cudnn = false;
};

}  // namespace foveal
