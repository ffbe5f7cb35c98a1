// The products of a route that only some of a batch's tokens take.
#pragma once

#include <optional>

#include "problem/matmul.hpp"

namespace foveal::ops {

/// The flags of `LiveTiles`. Without them, every token is live.
using LiveFlags = std::optional<TensorView>;

/// `matmul`, where the rows of `a` and `c` are tokens.
void matmul_by_token(const Context& context, const LiveFlags& live, const TensorView& a, const TensorView& b,
                     const TensorView& c, Write write = Write::kOverwrite);

/// Adds to `c` a product whose sums run over tokens: a weight's gradient.
void add_over_tokens(const Context& context, const LiveFlags& live, const TensorView& a, const TensorView& b,
                     const TensorView& c);

}  // namespace foveal::ops
