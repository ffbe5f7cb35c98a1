#include "runtime/kernel.hpp"

#include <tuple>

#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/dry_run.hpp"
#include "runtime/kernel_cache.hpp"
#include "runtime/log.hpp"
#include "runtime/memo.hpp"
#include "runtime/stats.hpp"

namespace foveal::runtime {
namespace {

CUkernel load(Device device, const KernelSpec& kernel) {
  const std::string arch = arch_name(supported_device(device).compute_capability);
  check_loadable(compiler_version(), driver_version(), "install a PyTorch that was built for its CUDA");
  const CacheResult result = find_or_compile(make_program(kernel, arch), kernel_cache_directory());
  if (result.storage_error) warn_of_unusable_cache(*result.storage_error);
  return load_function(device, result.binary.image.data(), result.binary.symbol.c_str());
}

}  // namespace

std::string arch_name(int compute_capability) {
  // Hopper's wgmma and setmaxnreg exist only in the variant that runs on no later chip.
  return "sm_" + std::to_string(compute_capability) + (compute_capability == 90 ? "a" : "");
}

void launch(const Context& context, Device device, const KernelSpec& kernel, const LaunchShape& shape,
            const void* params) {
  if (DryRun* run = DryRun::active()) return run->record({kernel, shape});
  if (is_logging()) {
    log("  " + kernel.name() + " on " + std::to_string(shape.blocks) + " CTAs of " +
        std::to_string(shape.threads) + " threads, with " + std::to_string(shape.shared_bytes) +
        " bytes of dynamic shared memory");
  }
  static Memo<std::tuple<int, std::string, std::string>, CUkernel> functions;
  CUkernel function = functions.get(std::tie(device.index, kernel.expression, kernel.header),
                                    [&] { return load(device, kernel); });
  launch_function(context, device, function, kernel.expression, shape, params);
  count_launch();
}

}  // namespace foveal::runtime
