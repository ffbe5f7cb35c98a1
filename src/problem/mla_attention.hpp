// What a back end receives from the calls of foveal/mla_attention.hpp.
//
// The arguments are valid, no size is zero and none exceeds kMaxTokens. `q`, `kv`, `out`, `dout` and `dq`
// have usable rows (see `Staging::rows`); the other tensors are contiguous. A back end writes every element
// of `out`, `lse` and `dq`. On a GPU the widths are within those of limits.hpp.
#pragma once

#include <optional>

#include "foveal/mla_attention.hpp"
#include "problem/limits.hpp"
#include "problem/visible_keys.hpp"

namespace foveal::ops {

struct MlaAttentionProblem {
  TensorView q;    // [T,H,D]
  TensorView kv;   // [S,D]
  TensorView out;  // [T,H,Dv], Dv <= D
  TensorView lse;  // [T,H], fp32
  VisibleKeys keys;
  std::optional<TensorView> sink;        // [H], fp32
  float scale = 1;                       // finite, of any sign
  std::optional<TensorView> max_logits;  // [H], fp32, to be raised from -∞; only in a forward
  std::optional<TensorView> records;     // a back end's own scratch, for an `MlaTargetProblem`
  /// int32 [1]. If it is 0, no query has a key, and a back end may leave `out`, `lse` and `dq` as they are.
  std::optional<TensorView> is_wanted;
};

/// A forward on indices that also gives the indexer's target.
struct MlaTargetProblem {
  MlaAttentionProblem attention;
  TensorView head_sum;  // [T,K], fp32; zero at first
};

/// Both backwards arrive in this form; the whole one zeroes its tables first and converts them afterwards.
struct MlaAttentionGradProblem {
  MlaAttentionProblem forward;
  TensorView dout;
  std::optional<TensorView> dlse;  // [T,H], fp32
  TensorView dq;
  TensorView dkv;                   // [S,D], fp32, aligned to 16 bytes; added to
  std::optional<TensorView> dsink;  // [H], fp32; added to; only with a sink
  bool deterministic = false;
};

}  // namespace foveal::ops
