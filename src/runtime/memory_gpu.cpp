#include <algorithm>
#include <string_view>
#include <utility>

#include "runtime/driver.hpp"
#include "runtime/dry_run.hpp"
#include "runtime/memo.hpp"
#include "runtime/memory_back_ends.hpp"

namespace foveal::runtime {
namespace {

// Enough to keep every multiprocessor full to the end. The kernels loop over the rest.
constexpr std::int64_t kMaxBlocks = 1 << 16;

std::int64_t blocks_for(const builtin::Walk& walk) {
  return (walk.count + builtin::kMemoryThreads - 1) / builtin::kMemoryThreads;
}

bool zeroes_one_span(const builtin::MoveParams& params) {
  const builtin::Walk& walk = params.walk;
  return walk.start.from == nullptr && params.pattern.halves[0] == 0 && walk.rank == 1 &&
         walk.axes[0].to_stride == params.word_bytes;
}

}  // namespace

void launch_builtin(const Context& context, Device device, const char* symbol, std::int64_t blocks,
                    const void* params) {
  if (DryRun::active() != nullptr) return;
  static Memo<std::pair<int, std::string_view>, CUkernel> functions;
  CUkernel function = functions.get(std::pair(device.index, std::string_view(symbol)), [&] {
    const int capability = supported_device(device).compute_capability;
    check_loadable(builtin_compiler_version(), driver_version(), "build foveal with NVRTC 12.8, as pip does");
    return load_function(device, builtin_image(capability), symbol);
  });
  launch_function(context, device, function, symbol,
                  {.blocks = std::min(blocks, kMaxBlocks), .threads = builtin::kMemoryThreads}, params);
}

void run_on_gpu(const Context& context, Device device, const builtin::MoveParams& params) {
  if (zeroes_one_span(params) && DryRun::active() == nullptr) {
    const DeviceScope scope(device);
    check(driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(params.walk.start.to), 0,
                                   params.walk.count * params.word_bytes,
                                   static_cast<CUstream>(context.stream)),
          "zero GPU memory");
  } else {
    launch_builtin(context, device, "foveal_move", blocks_for(params.walk), &params);
  }
}

void run_on_gpu(const Context& context, Device device, const builtin::ConvertParams& params) {
  launch_builtin(context, device, "foveal_convert", blocks_for(params.walk), &params);
}

void run_on_gpu(const Context& context, Device device, const builtin::SumParams& params) {
  launch_builtin(context, device, "foveal_sum", params.outputs.walk.count, &params);
}

}  // namespace foveal::runtime
