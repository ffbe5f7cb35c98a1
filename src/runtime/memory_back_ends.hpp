// What carries out the operations of memory.hpp, once they are planned. No walk is empty.
#pragma once

#include "builtin/memory_params.hpp"
#include "foveal/context.hpp"

namespace foveal::runtime {

void run_on_cpu(const builtin::MoveParams& params);
void run_on_cpu(const builtin::ConvertParams& params);
void run_on_cpu(const builtin::SumParams& params);

void run_on_gpu(const Context& context, Device device, const builtin::MoveParams& params);
void run_on_gpu(const Context& context, Device device, const builtin::ConvertParams& params);
void run_on_gpu(const Context& context, Device device, const builtin::SumParams& params);

/// Queues a kernel of `kernels/builtin/` on at most `blocks` blocks of kMemoryThreads. No counter moves.
void launch_builtin(const Context& context, Device device, const char* symbol, std::int64_t blocks,
                    const void* params);

/// `kernels/builtin/all.cuh`, as the build compiled it: machine code for the GPU families that it knew, so
/// that they need no JIT compiler, and PTX for any other.
const char* builtin_image(int compute_capability);

/// The NVRTC that compiled them, such as "12.8.93".
const char* builtin_compiler_version();

}  // namespace foveal::runtime
