// Which back end runs an operation.
//
// Each kind of problem has an ordered list of implementations, in registry.cpp. A call takes the first that
// supports it. An implementation plans from the shapes alone, and then runs its plan. Under a
// runtime::DryRun, the same code tells which kernels a call needs and what it would launch.
#pragma once

#include <cstdint>

#include "foveal/context.hpp"

namespace foveal::backends {

/// `Problem` is one of those in src/problem/, with its tensors on `device`.
template <class Problem>
void run(const Context& context, Device device, const Problem& problem);

/// Whether the device's back end takes an `ExpandedTargetProblem` of these widths.
bool has_expanded_target(Device device, std::int64_t plain, std::int64_t rotated);

}  // namespace foveal::backends
