// A struct goes to Python as the array of its fields, in the order of the matching dataclass.
#include "foveal/runtime.hpp"

#include <tvm/ffi/container/array.h>

#include <string>
#include <vector>

#include "call.hpp"
#include "foveal/precompile.hpp"

namespace foveal::bindings {
namespace {

using Fields = ffi::Array<ffi::Any>;

Fields fields(const CachedKernel& kernel) { return {kernel.name, kernel.arch, kernel.bytes}; }

Fields fields(const DeviceProperties& gpu) {
  return {gpu.name,         gpu.compute_capability, gpu.multiprocessors,
          gpu.memory_bytes, gpu.l2_bytes,           gpu.max_shared_bytes};
}

Fields fields(const KernelReport& report) {
  return {report.name,        report.seconds,     report.cached,          report.registers,
          report.spill_bytes, report.stack_bytes, report.serialized_wgmma};
}

template <class Struct>
ffi::Array<Fields> rows(const std::vector<Struct>& structs) {
  ffi::Array<Fields> result;
  for (const Struct& item : structs) result.push_back(fields(item));
  return result;
}

ffi::Any or_none(const std::optional<std::string>& text) { return text ? ffi::Any(*text) : ffi::Any(); }

ffi::Any get_version(Call& /*call*/) { return version(); }

ffi::Any get_stats(Call& /*call*/) {
  const KernelStats stats = kernel_stats();
  return Fields{stats.compiled, stats.loaded, stats.launched, stats.scratch_bytes};
}

ffi::Any get_info(Call& /*call*/) {
  return Fields{or_none(nvrtc_version()),      or_none(cuda_driver_version()), kernel_cache_directory(),
                rows(kernel_cache_contents()), rows(cuda_devices()),           or_none(cublas_version())};
}

ffi::Any get_backend(Call& call) { return gpu_backend(call.value<int>()); }

ffi::Any exchange_margin(Call& call) {
  const int before = sm_margin();
  set_sm_margin(call.value<int>());
  return before;
}

ffi::Any add_directory(Call& call) {
  add_library_directory(call.value<std::string>());
  return {};
}

ffi::Any precompile_norms(Call& call) {
  const DType dtype = call.dtype("dtype");
  return rows(precompile_norm_rope(dtype, call.value<std::string>()));
}

ffi::Any precompile_masks(Call& call) { return rows(precompile_mask_planning(call.value<std::string>())); }

ffi::Any precompile_flash(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int head_dim = call.value<int>();
  const int value_dim = call.value<int>();
  const bool softcap = call.value<bool>();
  const auto arch = call.value<std::string>();
  return rows(precompile_flash_attention(dtype, head_dim, value_dim, softcap, arch, call.value<bool>()));
}

ffi::Any precompile_variant(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int head_dim = call.value<int>();
  const int value_dim = call.value<int>();
  const VariantKind kind{call.value<bool>(), call.value<bool>(), call.value<bool>(), call.value<bool>()};
  return rows(precompile_variant_attention(dtype, head_dim, value_dim, kind, call.value<std::string>()));
}

ffi::Any precompile_selected(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int head_dim = call.value<int>();
  const int value_dim = call.value<int>();
  return rows(precompile_selected_attention(dtype, head_dim, value_dim, call.value<std::string>()));
}

ffi::Any precompile_sparse(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int head_dim = call.value<int>();
  const int value_dim = call.value<int>();
  return rows(precompile_sparse_attention(dtype, head_dim, value_dim, call.value<std::string>()));
}

ffi::Any precompile_mla(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int key_dim = call.value<int>();
  const int value_dim = call.value<int>();
  return rows(precompile_mla_attention(dtype, key_dim, value_dim, call.value<std::string>()));
}

ffi::Any precompile_index(Call& call) {
  const DType dtype = call.dtype("dtype");
  const int index_heads = call.value<int>();
  const int index_dim = call.value<int>();
  const int heads = call.value<int>();
  const int key_dim = call.value<int>();
  return rows(precompile_indexer(dtype, index_heads, index_dim, heads, key_dim, call.value<std::string>()));
}

}  // namespace

FOVEAL_EXPORT(version, get_version)
FOVEAL_EXPORT(kernel_stats, get_stats)
FOVEAL_EXPORT(info, get_info)
FOVEAL_EXPORT(gpu_backend, get_backend)
FOVEAL_EXPORT(set_sm_margin, exchange_margin)
FOVEAL_EXPORT(add_library_directory, add_directory)
FOVEAL_EXPORT(precompile_norm_rope, precompile_norms)
FOVEAL_EXPORT(precompile_mask_planning, precompile_masks)
FOVEAL_EXPORT(precompile_flash_attention, precompile_flash)
FOVEAL_EXPORT(precompile_variant_attention, precompile_variant)
FOVEAL_EXPORT(precompile_selected_attention, precompile_selected)
FOVEAL_EXPORT(precompile_sparse_attention, precompile_sparse)
FOVEAL_EXPORT(precompile_mla_attention, precompile_mla)
FOVEAL_EXPORT(precompile_indexer, precompile_index)

}  // namespace foveal::bindings
