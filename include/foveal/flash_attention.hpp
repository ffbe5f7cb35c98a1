// Softmax attention in memory linear in the sequence, on dense or packed batches.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct FlashAttentionOptions {
  /// The factor on q·k; by default 1/√D.
  std::optional<double> softmax_scale;
  /// Hides the keys after a query's own. The last query is aligned to the last key.
  bool causal = false;
  /// How many keys before and after its own a query sees; -1 is unlimited.
  std::int64_t window_left = -1;
  std::int64_t window_right = -1;
  /// If positive, a scaled score z becomes softcap·tanh(z / softcap).
  double softcap = 0.0;
  /// Asks for the same bits from every run of the backward.
  bool deterministic = false;
  /// A forward with few queries on a GPU may divide their keys among up to so many CTAs, which changes the
  /// last bits of its results. 0 chooses the number for speed.
  std::int64_t num_splits = 1;
};

/// Where the sequences of a packed batch lie. All are int32, on the device of `q`.
struct PackedSequences {
  TensorView cu_seqlens_q;              ///< [B+1]
  TensorView cu_seqlens_k;              ///< [B+1]
  std::optional<TensorView> seqused_q;  ///< [B]: only so many leading tokens of each sequence count
  std::optional<TensorView> seqused_k;  ///< [B]
};

/// Narrows what each query of a packed batch sees to a list of keys, the same for all heads. The work is
/// still that of every visible pair, so it pays where the lists hold a good share of them.
struct SelectedKeys {
  /// int32 [Tq,K], tokens of `k`. Those that the query could not see anyway are ignored; none may repeat.
  TensorView indices;
  /// Only so many leading keys of a sequence can be selected. Scratch is a bit for each, for every query.
  std::int64_t reach;
};

/// In a packed batch, one token axis T stands for each leading [B,S], and the LSE is [H,T].
struct FlashAttentionInputs {
  TensorView q;                              ///< [B,Sq,H,D]
  TensorView k;                              ///< [B,Sk,Hk,D]
  TensorView v;                              ///< [B,Sk,Hk,Dv]
  std::optional<TensorView> learnable_sink;  ///< [H], of any float type
  std::optional<PackedSequences> packed;
  std::optional<SelectedKeys> selected;  ///< only with `packed`, and without a left window
  /// [H] or [B,H], of any float type. A score falls by its head's slope for each key between the key and the
  /// query's own. The slopes get no gradient.
  std::optional<TensorView> alibi_slopes = std::nullopt;
};

struct FlashAttentionOutputs {
  TensorView out;  ///< [B,Sq,H,Dv]
  TensorView lse;  ///< [B,H,Sq], fp32; a natural logarithm that includes the sink
};

struct FlashAttentionOutputGrads {
  TensorView dout;
  std::optional<TensorView> dlse;
};

/// Each has the shape and type of its input, and is overwritten.
struct FlashAttentionInputGrads {
  TensorView dq;
  TensorView dk;
  TensorView dv;
  std::optional<TensorView> dsink;
};

void flash_attention_forward(const Context& context, const FlashAttentionInputs& inputs,
                             const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs);

void flash_attention_backward(const Context& context, const FlashAttentionInputs& inputs,
                              const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs,
                              const FlashAttentionOutputGrads& output_grads,
                              const FlashAttentionInputGrads& input_grads);

}  // namespace foveal
