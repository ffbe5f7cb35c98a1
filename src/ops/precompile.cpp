// Precompiling is a dry run: small calls with every option that changes a plan tell which kernels there are.
#include "foveal/precompile.hpp"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <set>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "ops/checks.hpp"
#include "ops/dry_steps.hpp"
#include "runtime/precompile.hpp"

namespace foveal {
namespace {

using runtime::DryRun;

int capability_of(const std::string& arch) {
  const int capability =
      arch.starts_with("sm_") ? static_cast<int>(std::strtol(arch.c_str() + 3, nullptr, 10)) : 0;
  if (capability < 80 || runtime::arch_name(capability) != arch) {
    throw ValueError("arch must be sm_90a for Hopper, or one such as sm_80, sm_89 or sm_120, not " + arch);
  }
  return capability;
}

/// Compiles every kernel that `calls` would launch on a GPU of `arch`.
std::vector<KernelReport> precompile(DType dtype, const std::string& arch,
                                     const std::function<void(DryRun&)>& calls) {
  if (dtype != DType::kBFloat16 && dtype != DType::kFloat16) {
    throw TypeError("dtype must be bfloat16 or float16 on a GPU, not " + to_string(dtype));
  }
  DryRun run(runtime::reference_gpu(capability_of(arch)));
  calls(run);
  std::vector<runtime::Program> programs;
  std::set<std::string> seen;
  for (const auto& [kernel, shape] : run.launches()) {
    if (seen.insert(kernel.expression).second) programs.push_back(runtime::make_program(kernel, arch));
  }
  return runtime::precompile(programs, kernel_cache_directory());
}

std::vector<KernelReport> precompile_flash(ops::DryFlashAttention call, const std::string& arch) {
  call.packed_sequences = 1;
  call.options.num_splits = 0;
  return precompile(call.dtype, arch, [&](DryRun& run) {
    for (const double scale : {1, -1}) {
      call.options.softmax_scale = scale;
      ops::dry_step(run, call);
      if (call.selected_keys > 0) continue;
      for (const int queries : {1, 16}) ops::dry_decoding_step(run, call, queries);
    }
  });
}

/// Calls `visit` for sparse and dense attention, each with and without determinism.
void for_each_mode(ops::DryMlaAttention call, const std::function<void(const ops::DryMlaAttention&)>& visit) {
  for (const int slots : {0, 1}) {
    for (const bool deterministic : {false, true}) {
      call.slots = slots;
      call.deterministic = deterministic;
      visit(call);
    }
  }
}

}  // namespace

std::vector<KernelReport> precompile_norm_rope(DType dtype, const std::string& arch) {
  return precompile(dtype, arch, [&](DryRun& run) {
    for (const int width : {8, 1}) ops::dry_rowwise_steps(run, dtype, width);
    ops::dry_routed_products(run, dtype, 1024);
  });
}

std::vector<KernelReport> precompile_mask_planning(const std::string& arch) {
  return precompile(DType::kBFloat16, arch, [](DryRun& run) { ops::dry_mask_steps(run, 1, 1); });
}

std::vector<KernelReport> precompile_flash_attention(DType dtype, int head_dim, int value_dim, bool softcap,
                                                     const std::string& arch, bool alibi) {
  return precompile_flash({.dtype = dtype,
                           .head_dim = head_dim,
                           .value_dim = value_dim,
                           .alibi = alibi,
                           .options = {.softcap = softcap ? 1.0 : 0.0}},
                          arch);
}

std::vector<KernelReport> precompile_variant_attention(DType dtype, int head_dim, int value_dim,
                                                       VariantKind kind, const std::string& arch) {
  return precompile(dtype, arch, [&](DryRun& run) {
    ops::dry_step(run, {.dtype = dtype,
                        .head_dim = head_dim,
                        .value_dim = value_dim,
                        .packed_sequences = kind.mask || kind.bias ? 0 : 1,
                        .variant = kind});
  });
}

std::vector<KernelReport> precompile_selected_attention(DType dtype, int head_dim, int value_dim,
                                                        const std::string& arch) {
  auto reports = precompile_flash(
      {.dtype = dtype, .head_dim = head_dim, .value_dim = value_dim, .selected_keys = 1}, arch);
  // The indexer's target depends on how many of the channels are rotated. Models have 64, or none.
  const auto targets = precompile(dtype, arch, [&](DryRun& run) {
    for (const int rotated : {0, 64})
      ops::dry_expanded_target(run, dtype, 1024, std::max(head_dim - rotated, 0), rotated);
  });
  reports.insert(reports.end(), targets.begin(), targets.end());
  return reports;
}

std::vector<KernelReport> precompile_sparse_attention(DType dtype, int head_dim, int value_dim,
                                                      const std::string& arch) {
  return precompile(dtype, arch, [&](DryRun& run) {
    for (const std::int64_t block_size : {std::int64_t{1}, ops::kMostBlockSize})
      ops::dry_step(run,
                    ops::DrySparseAttention{dtype, head_dim, value_dim, block_size, /*deterministic=*/true});
  });
}

std::vector<KernelReport> precompile_mla_attention(DType dtype, int key_dim, int value_dim,
                                                   const std::string& arch) {
  return precompile(dtype, arch, [&](DryRun& run) {
    for (const int heads : {16, 64, 128}) {
      for_each_mode({dtype, key_dim, value_dim, heads}, [&](const auto& call) { ops::dry_step(run, call); });
      ops::dry_target_step(run, {dtype, key_dim, value_dim, heads, 16, 1});
    }
    // Only among many keys are the indices sorted.
    ops::dry_step(run, ops::DryMlaAttention{dtype, key_dim, value_dim, 64, 1 << 22, 128});
  });
}

std::vector<KernelReport> precompile_indexer(DType dtype, int index_heads, int index_dim, int heads,
                                             int key_dim, const std::string& arch) {
  ops::check_between("heads", heads, 1, ops::kMaxTokens);
  return precompile(dtype, arch, [&](DryRun& run) {
    for_each_mode({dtype, key_dim, key_dim, heads},
                  [&](const auto& call) { ops::dry_indexer_step(run, call, index_heads, index_dim); });
    ops::dry_served_steps(run, dtype, 16, index_heads, index_dim);
  });
}

}  // namespace foveal
