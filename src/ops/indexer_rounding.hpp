// The indexer at the precision in which it is served, for PyTorch's `quantize`.
#pragma once

#include <optional>

#include "foveal/indexer.hpp"
#include "indexer/rounding.hpp"

namespace foveal::ops {

/// Applies the Hadamard rotation to rows [R,W] of 16 bits if `rotates`, and then the recipe's rounding. It
/// runs only on a GPU, and W is a power of two from 8 to 256.
void round_rows(const Context& context, const TensorView& rows, Recipe recipe, bool rotates,
                const TensorView& rounded);

/// `indexer_topk`. `is_fp8` says that the queries and the keys have been rounded by that recipe. `scores`,
/// fp32 [T,K], receives those of the selected keys, which a loss can then take.
void select_keys(const Context& context, const IndexerInputs& inputs, const KeyRanges& ranges,
                 const IndexerOptions& options, bool is_fp8, const TensorView& indices,
                 const std::optional<TensorView>& scores = std::nullopt);

}  // namespace foveal::ops
