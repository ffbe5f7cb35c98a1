// The results of empty work that are not constants. They take no scratch and move no counter.
//
// `lse` and `dlse` are [B,H,S]; every tensor may have any strides, and the sink any float type.
#pragma once

#include <optional>

#include "foveal/flash_attention.hpp"

namespace foveal::ops {

/// Writes the sink for a token that is in a sequence, and otherwise -∞.
void write_keyless_lse(const Context& context, const std::optional<TensorView>& sink,
                       const std::optional<PackedSequences>& packed, const TensorView& lse);

/// Adds the sum of `dlse` over the tokens that are in a sequence.
void add_keyless_dsink(const Context& context, const TensorView& dlse,
                       const std::optional<PackedSequences>& packed, const TensorView& dsink);

/// The same for results that may come from the keys of other calls. `out` and `dout` are [B,S,H,W].
void add_merged_dsink(const Context& context, const TensorView& sink, const FlashAttentionOutputs& results,
                      const FlashAttentionOutputGrads& grads, const std::optional<PackedSequences>& packed,
                      const TensorView& dsink);

}  // namespace foveal::ops
