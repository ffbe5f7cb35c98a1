// Filling the kernel cache ahead of time. It needs NVRTC, but no GPU and no driver.
#pragma once

#include <string>
#include <vector>

#include "foveal/tensor.hpp"

namespace foveal {

/// What became of one kernel, and what the assembler said of it.
struct KernelReport {
  std::string name;
  double seconds = 0;   ///< spent in this call
  bool cached = false;  ///< it was in the cache already
  int registers = 0;    ///< per thread, at launch
  int spill_bytes = 0;  ///< of spill stores and spill loads
  int stack_bytes = 0;
  bool serialized_wgmma = false;  ///< the assembler made asynchronous matrix products wait for one another
  std::string log;                ///< everything that the compiler and the assembler printed
};

/// Compiles the norms, rotations, compressors, merges and tables of a layer of any size. Its matrix products
/// need no compiling.
std::vector<KernelReport> precompile_norm_rope(DType dtype, const std::string& arch = "sm_90a");

/// Compiles what plans and expands any mask that has no function. A function needs two more kernels.
std::vector<KernelReport> precompile_mask_planning(const std::string& arch = "sm_90a");

/// Compiles, in parallel, every kernel that flash attention can launch for such inputs, whatever their
/// lengths, masks and strides. Throws RuntimeError if the cache cannot keep them.
std::vector<KernelReport> precompile_flash_attention(DType dtype, int head_dim, int value_dim, bool softcap,
                                                     const std::string& arch = "sm_90a", bool alibi = false);

/// What of an `AttentionVariant` decides its kernels.
struct VariantKind {
  bool mask = false;
  bool bias = false;  ///< of the type of `q`, for each pair, with its gradient
  bool dropout = false;
  bool max_logits = false;
};

/// The same for `variant_attention_forward` and its backward. A score function is compiled at its first call.
std::vector<KernelReport> precompile_variant_attention(DType dtype, int head_dim, int value_dim,
                                                       VariantKind kind, const std::string& arch = "sm_90a");

/// The same with `SelectedKeys`, as a sparse layer uses it for its early tokens.
std::vector<KernelReport> precompile_selected_attention(DType dtype, int head_dim, int value_dim,
                                                        const std::string& arch = "sm_90a");

/// The same for block-sparse attention, with any size of block and any number of heads.
std::vector<KernelReport> precompile_sparse_attention(DType dtype, int head_dim, int value_dim,
                                                      const std::string& arch = "sm_90a");

/// The same for latent attention, sparse and dense, with any number of heads.
std::vector<KernelReport> precompile_mla_attention(DType dtype, int key_dim, int value_dim,
                                                   const std::string& arch = "sm_90a");

/// The same for `indexer_topk` and the indexer's loss, with `index_heads` of `index_dim` channels and an
/// attention of `heads` on rows of `key_dim` channels.
std::vector<KernelReport> precompile_indexer(DType dtype, int index_heads, int index_dim, int heads,
                                             int key_dim, const std::string& arch = "sm_90a");

}  // namespace foveal
