// DeepSeek-V4's compressor, which pools each block of r tokens of a sequence into one entry of width W.
//
// T packed tokens have T / r slots for entries. Block i of a sequence that starts at token s has slot
// s / r + i. An incomplete last block is dropped, and a slot without a block holds zeros.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// What `causal_ranges` writes: int32 [T] each.
struct CausalRanges {
  TensorView starts;
  TensorView ends;
};

/// Writes the slots `starts[t] <= s < ends[t]` (int32 [T]) of the blocks that are complete at each token.
void entry_ranges(const Context& context, const CausalRanges& tokens, std::int64_t ratio,
                  const TensorView& starts, const TensorView& ends);

/// Rows of width 2·W make pools overlap: a token's first W channels go to the next block's pool, and its last
/// W to its own. What a token outside every pool holds affects nothing.
struct CompressorInputs {
  TensorView values;    ///< [T,W] or [T,2·W]
  TensorView gates;     ///< likewise
  TensorView bias;      ///< [r,W] or [r,2·W], of any float type; added to the gates by place in the block
  TensorView weight;    ///< [W], of the RMS norm, of any float type
  TensorView rotation;  ///< [T,R], from `rope_table`
  CausalRanges tokens;
};

struct CompressorOptions {
  double epsilon = 1e-6;
};

struct CompressorInputGrads {
  TensorView dvalues;                 ///< overwritten
  TensorView dgates;                  ///< overwritten
  std::optional<TensorView> dbias;    ///< added to; of any float type
  std::optional<TensorView> dweight;  ///< likewise
};

/// Writes `entries` [T/r,W]: the norm of Σ softmax(gates + bias)·values, with a softmax over the pool for
/// each channel. The last R channels turn, in neighbouring pairs, as the block's first token does.
void compressor_forward(const Context& context, const CompressorInputs& inputs,
                        const CompressorOptions& options, const TensorView& entries);

/// It gives the same bits on every run.
void compressor_backward(const Context& context, const CompressorInputs& inputs,
                         const CompressorOptions& options, const TensorView& dentries,
                         const CompressorInputGrads& input_grads);

}  // namespace foveal
