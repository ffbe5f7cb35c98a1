// A forward and a backward of each operation under a DryRun, from sizes alone.
#pragma once

#include <cstdint>
#include <string>

#include "foveal/flash_attention.hpp"
#include "foveal/precompile.hpp"
#include "runtime/dry_run.hpp"

namespace foveal::ops {

struct DryFlashAttention {
  DType dtype;
  std::int64_t head_dim;
  std::int64_t value_dim;
  std::int64_t tokens = 1024;  // queries, and as many keys
  std::int64_t heads = 2;
  std::int64_t key_heads = 1;
  std::int64_t packed_sequences = 0;  // 0 for a dense batch of one
  std::int64_t selected_keys = 0;     // for each query of a packed batch; 0 for all
  bool alibi = false;
  FlashAttentionOptions options;
  VariantKind variant;
  std::int64_t seen_cells = 1;  // of the variant's mask
};

struct DryMlaAttention {
  DType dtype;
  std::int64_t key_dim;
  std::int64_t value_dim;
  std::int64_t heads;
  std::int64_t tokens = 16;
  std::int64_t slots = 0;  // 0 for causal ranges
  bool deterministic = false;
};

struct DrySparseAttention {
  DType dtype;
  std::int64_t head_dim;
  std::int64_t value_dim;
  std::int64_t block_size;
  bool deterministic = false;
  std::int64_t tokens = 1024;
  std::int64_t heads = 2;
  std::int64_t key_heads = 1;
  std::int64_t slots = 4;  // for each key head
};

void dry_step(runtime::DryRun& run, const DryFlashAttention& call);
void dry_step(runtime::DryRun& run, const DrySparseAttention& call);
void dry_step(runtime::DryRun& run, const DryMlaAttention& call);
/// A forward of so many `queries` in a dense batch of one, on the call's tokens as keys.
void dry_decoding_step(runtime::DryRun& run, const DryFlashAttention& call, std::int64_t queries);
/// The selection, and the loss that imitates `attention`.
void dry_indexer_step(runtime::DryRun& run, const DryMlaAttention& attention, std::int64_t index_heads,
                      std::int64_t index_dim);
/// The forward that also gives the indexer's target.
void dry_target_step(runtime::DryRun& run, const DryMlaAttention& call);
/// The rounding of an indexer's operands by each recipe, its backward, and the selection in FP8. There are
/// none for most widths.
void dry_served_steps(runtime::DryRun& run, DType dtype, std::int64_t tokens, std::int64_t index_heads,
                      std::int64_t index_dim);
/// The target of expanded heads, where the back end has one.
void dry_expanded_target(runtime::DryRun& run, DType dtype, std::int64_t tokens, std::int64_t plain,
                         std::int64_t rotated);
/// Every kind of GEMM that skips tokens.
void dry_routed_products(runtime::DryRun& run, DType dtype, std::int64_t tokens);
/// Every rowwise operation of a layer, on rows of `width` channels.
void dry_rowwise_steps(runtime::DryRun& run, DType dtype, int width);
/// Plans a square mask of ranges and of a `function` that has no features, and expands it.
void dry_mask_steps(runtime::DryRun& run, std::int64_t batch, std::int64_t tokens,
                    const std::string& function = "");

}  // namespace foveal::ops
