// Grouped-query attention on the blocks of keys that each query selects.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/key_selection.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct SparseAttentionOptions {
  /// The keys in a block, from 1 to 128.
  std::int64_t block_size = 1;
  /// The factor on q·k; by default 1/√D.
  std::optional<double> softmax_scale;
  /// Asks for the same bits from every run of the backward.
  bool deterministic = false;
};

struct SparseAttentionInputs {
  TensorView q;  ///< [T,H,D]
  TensorView k;  ///< [S,Hk,D], where Hk divides H
  TensorView v;  ///< [S,Hk,Dv]
  /// int32 [T,K], or [T,Hk,K] with a selection for each key head. Index i selects `block_size` keys from
  /// `starts[t] + i * block_size`, cut at `ends[t]`. A negative index is unused, and a repeated one counts
  /// once.
  TensorView indices;
  KeyRanges ranges;
  std::optional<TensorView> learnable_sink;  ///< [H], of any float type
};

struct SparseAttentionOutputs {
  TensorView out;  ///< [T,H,Dv]
  TensorView lse;  ///< [T,H], fp32; a natural logarithm that includes the sink
};

struct SparseAttentionOutputGrads {
  TensorView dout;
  std::optional<TensorView> dlse;
};

/// Each has the shape and the type of its input.
struct SparseAttentionInputGrads {
  TensorView dq;
  TensorView dk;
  TensorView dv;
  std::optional<TensorView> dsink;
};

void sparse_attention_forward(const Context& context, const SparseAttentionInputs& inputs,
                              const SparseAttentionOptions& options, const SparseAttentionOutputs& outputs);

/// Overwrites the gradients.
void sparse_attention_backward(const Context& context, const SparseAttentionInputs& inputs,
                               const SparseAttentionOptions& options, const SparseAttentionOutputs& outputs,
                               const SparseAttentionOutputGrads& output_grads,
                               const SparseAttentionInputGrads& input_grads);

}  // namespace foveal
