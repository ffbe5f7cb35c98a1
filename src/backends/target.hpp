// The device that a call runs on, as the back ends see it.
#pragma once

#include <string>

#include "foveal/runtime.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct Target {
  /// Throws RuntimeError if it is a GPU, and that or its driver is too old.
  explicit Target(Device device);

  Device device;
  const DeviceProperties* gpu = nullptr;
  /// "cpu", or the family of GPU kernels that `gpu_backend` names.
  std::string family = "cpu";
  /// Whether that would be "cudnn" if the library were there.
  bool lacks_cudnn = false;
};

}  // namespace foveal
