// A matrix product as the back ends receive it: checked, not empty, and in a layout that they take.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/matmul.hpp"

namespace foveal::ops {

/// Matrices [B,rows,columns] whose rows have stride 1 and lie at least their length apart.
struct Factor {
  TensorView stored;
  /// The product takes the transposes of what is stored.
  bool transposed = false;
};

/// Whether tokens are the rows of a product, or the terms of its sums.
enum class TokenAxis : bool { kRows, kDepth };

/// Permits a back end to skip the tiles of `kLiveTileTokens` tokens whose flag is 0. Such rows may stay as
/// they are. Such terms are zero, unless the same back end has skipped the step that makes them.
struct LiveTiles {
  TensorView flags;  ///< int32, contiguous
  TokenAxis tokens;
};

struct MatmulProblem {
  Factor a;
  Factor b;
  TensorView c;  ///< laid out as a factor is
  Write write = Write::kOverwrite;
  std::optional<LiveTiles> live;

  std::int64_t depth() const { return a.stored.size(a.transposed ? 1 : 2); }
};

}  // namespace foveal::ops
