// What a back end receives from flash_attention_forward and flash_attention_backward.
//
// The arguments are valid and no size is zero. A packed batch arrives with a batch axis of size 1. The
// 4-D tensors have usable rows (see `Staging::padded_rows`); `lse`, `dlse`, `sink` and `dsink` are contiguous
// fp32, and the offsets are contiguous int32. A back end writes every element of every result.
//
// The offsets' values are not trusted. Every back end reads them by the same rule: an offset is clamped to
// [0, tokens] and raised to the largest before it, and `seqused` is clamped to [0, the sequence's span].
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/flash_attention.hpp"
#include "problem/expression.hpp"
#include "problem/limits.hpp"
#include "problem/score_function.hpp"
#include "variants/dropout.hpp"
#include "variants/key_cache.hpp"
#include "variants/mask_cells.hpp"

namespace foveal::ops {

struct PlannedMask {
  MaskCells cells;
  std::int64_t seen_cells;  // or more
};

struct FlashAttentionProblem {
  TensorView q;    // [B,Sq,H,D]
  TensorView k;    // [B,Sk,Hk,D]
  TensorView v;    // [B,Sk,Hk,Dv]
  TensorView out;  // [B,Sq,H,Dv]
  TensorView lse;  // [B,H,Sq]
  std::optional<TensorView> sink;
  std::optional<PackedSequences> packed;
  std::optional<SelectedKeys> selected;  // contiguous, and reaching no further than the keys
  ScoreFunction scores;
  // Query i sees key j if -window_left <= j - (i + Sk - Sq) <= window_right. Both lie in [0, kMaxTokens],
  // and a causal mask is a right window of 0.
  std::int64_t window_left = kMaxTokens;
  std::int64_t window_right = kMaxTokens;

  // The first three come only in a dense batch.
  std::optional<PlannedMask> mask;
  /// [B,H,Sq,Sk], of the type of `q` or fp32. The strides of its tokens are from 0 to kMaxTokens.
  std::optional<TensorView> bias;
  std::optional<CheckedExpression> score_mod;
  std::optional<Dropout> dropout;
  std::optional<TensorView> max_logits;  // contiguous fp32 [H], to be raised from -∞; only in a forward

  std::int64_t num_splits = 1;  // the most into which a forward may divide a row's keys; 0 leaves it open
  /// With it, `k` and `v` are [pages, tokens, Hk, D], and the keys' offsets in `packed` mean nothing. It
  /// comes only in a forward, with heads of up to 256 channels, and with none of the variants above.
  std::optional<KeyCacheTables> cache;
};

/// The gradients of a bias and of the floats that a `score_mod` reads. Each is optional. Those that are
/// summed over tokens are zero at first, contiguous fp32, and apart for each sequence and head.
struct ScoreInputGrads {
  std::optional<TensorView> bias_by_pair;   // [B or 1, H or 1, Sq, Sk], contiguous, of the bias's type
  std::optional<TensorView> bias_by_query;  // [B,H,Sq,1]
  std::optional<TensorView> bias_by_key;    // [B,H,1,Sk]
  std::optional<TensorView> head_floats;    // [B,H,n,Sq]: each query's part
  std::optional<TensorView> query_floats;   // [B,H,n,Sq]
  std::optional<TensorView> key_floats;     // [B,H,n,Sk]
  std::optional<TensorView> table_floats;   // [N]
};

struct FlashAttentionGradProblem {
  FlashAttentionProblem forward;
  TensorView dout;
  std::optional<TensorView> dlse;
  TensorView dq;
  TensorView dk;
  TensorView dv;
  std::optional<TensorView> dsink;  // only with a sink
  bool deterministic = false;
  ScoreInputGrads score_inputs;
};

}  // namespace foveal::ops
