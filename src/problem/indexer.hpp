// What a back end receives from the calls of foveal/indexer.hpp.
//
// The arguments are valid, no size is zero and none exceeds kMaxTokens. `index_q`, `index_k`, `dindex_q`,
// `q` and `kv` have usable rows (see `Staging::rows`); the other tensors are contiguous. A back end writes
// every element of every result, but of a head sum only the columns that a query sees. On a GPU the sizes
// are within those of limits.hpp.
//
// A selection arrives whole. A loss arrives in chunks of queries of the size of `indexer_chunk_queries`,
// and a back end may take twice as much scratch for each.
#pragma once

#include <cstdint>
#include <optional>

#include "problem/limits.hpp"
#include "problem/visible_keys.hpp"
#include "rowwise/routes.hpp"

namespace foveal::ops {

inline constexpr std::int64_t kTargetBytes = std::int64_t{256} << 20;

/// What the scores are made of.
struct IndexerScores {
  TensorView index_q;  // [T,J,E]
  TensorView index_k;  // [S,E]
  TensorView weights;  // [T,J], fp32
  VisibleKeys keys;
  bool relu = true;
};

struct IndexerTopkProblem {
  IndexerScores scores;  // by ranges
  TensorView indices;    // [T,topk], int32
  /// The rows of `index_q` and `index_k` have been rounded to FP8, so the FP8 tensor cores can multiply them.
  bool is_fp8 = false;
  std::optional<TensorView> chosen_scores;  // [T,topk], fp32: those of the selected keys, then zeros
};

struct IndexerBlockTopkProblem {
  IndexerScores scores;
  int block_size = 1;
  TensorView blocks;  // [T,topk], int32
};

struct IndexerTargetProblem {
  TensorView q;    // [T,H,D]
  TensorView kv;   // [S,D]
  TensorView lse;  // [T,H], fp32
  VisibleKeys keys;
  float scale = 1;      // finite, of any sign
  TensorView head_sum;  // [T,K] with indices, else [T,S]; fp32, aligned to 4 bytes only
};

/// The target of the early tokens of a mixed attention, from their expanded keys. Not every back end has it.
struct ExpandedTargetProblem {
  TensorView q;  // [T,H,N+R], rotated
  TensorView k;  // [T,H,N+R]; the last R channels are the same for all heads
  std::int64_t plain;
  TensorView lse;  // [T,H], fp32, with any strides
  RouteTokens early;
  TensorView indices;  // [T,K]
  float scale = 1;
  TensorView head_sum;  // [T,K], fp32; added to
};

struct IndexerLossProblem {
  IndexerScores scores;
  TensorView head_sum;  // replaced by softmax(I) - p, or by zeros in a row that has no loss
  TensorView loss;      // [T], fp32
  std::optional<TensorView> known_scores;  // like `head_sum`; it saves computing them
};

/// The gradient of a score is dloss · dscores, and that of the ReLU at 0 is 0.
struct IndexerLossGradProblem {
  IndexerScores scores;
  TensorView dscores;  // what the forward left of the head sum
  TensorView dloss;    // [T], fp32
  TensorView dindex_q;
  TensorView dindex_k;  // [S,E], fp32, aligned to 16 bytes; added to
  TensorView dweights;  // [T,J], fp32
  bool deterministic = false;
};

}  // namespace foveal::ops
