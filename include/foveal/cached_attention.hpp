// Flash attention on a key-value cache, for inference. The cache is read in place.
#pragma once

#include <optional>

#include "foveal/flash_attention.hpp"

namespace foveal {

/// A sequence has the keys from `cache_leftpad` up to `cache_seqlens` of one row. A row is one page of the
/// cache or, with `block_table`, a list of pages. All tables are int32, and their values are clamped.
struct KeyValueCache {
  TensorView k;                               ///< [pages, tokens, Hk, D], with D up to 256
  TensorView v;                               ///< [pages, tokens, Hk, Dv], likewise
  std::optional<TensorView> cache_seqlens;    ///< [B]; by default each row is full
  std::optional<TensorView> cache_leftpad;    ///< [B]
  std::optional<TensorView> cache_batch_idx;  ///< [B], each sequence's row; by default b has row b
  std::optional<TensorView> block_table;      ///< [rows, pages of a row]
};

struct CachedAttentionInputs {
  TensorView q;  ///< [B,Sq,H,D], or [Tq,H,D] with `cu_seqlens_q`
  KeyValueCache cache;
  std::optional<TensorView> cu_seqlens_q;    ///< int32 [B+1]
  std::optional<TensorView> learnable_sink;  ///< [H]
  std::optional<TensorView> alibi_slopes;    ///< [H] or [B,H]
};

/// With `num_splits` at 1, each query gets the bits that `flash_attention_forward` gives it on the same keys.
void cached_attention(const Context& context, const CachedAttentionInputs& inputs,
                      const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs);

}  // namespace foveal
