// What a back end receives from the calls of foveal/sparse_attention.hpp.
//
// The arguments are valid, no size is zero and none exceeds kMaxTokens. `q`, `k`, `v`, `out`, `dout` and `dq`
// have usable rows (see `Staging::rows`); the other tensors are contiguous. A back end writes every element
// of `out`, `lse` and `dq`. On a GPU the widths are within those of limits.hpp.
#pragma once

#include <optional>

#include "foveal/tensor.hpp"
#include "problem/limits.hpp"
#include "problem/visible_keys.hpp"

namespace foveal::ops {

struct SparseAttentionProblem {
  TensorView q;        // [T,H,D]
  TensorView k;        // [S,Hk,D]
  TensorView v;        // [S,Hk,Dv]
  TensorView out;      // [T,H,Dv]
  TensorView lse;      // [T,H], fp32
  TensorView indices;  // [T, 1 or Hk, K], int32; its values are not trusted
  int block_size = 1;
  VisibleKeys ranges;              // without indices
  std::optional<TensorView> sink;  // [H], fp32
  float scale = 1;                 // finite, of any sign
};

struct SparseAttentionGradProblem {
  SparseAttentionProblem forward;
  TensorView dout;
  std::optional<TensorView> dlse;  // [T,H], fp32
  TensorView dq;
  TensorView dk;                    // [S,Hk,D], fp32, aligned to 16 bytes; zero, to be added to
  TensorView dv;                    // [S,Hk,Dv], likewise
  std::optional<TensorView> dsink;  // [H], likewise; only with a sink
  bool deterministic = false;
};

}  // namespace foveal::ops
