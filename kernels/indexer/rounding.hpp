// The arguments of the kernels that round the indexer's operands. Shared by host and device.
#pragma once

#include "variants/visible_keys.hpp"

namespace foveal {

/// A small float, whose `block` channels share a scale that is a power of two.
struct BlockFormat {
  int block;
  int fraction_bits;
  int least_exponent;  // of a normal number
  float largest;
  float least_amax;
};

enum class Recipe : unsigned char { kNone, kFp8, kMxfp4 };

constexpr BlockFormat format_of(Recipe recipe) {
  return recipe == Recipe::kFp8 ? BlockFormat{128, 3, -6, 448.F, 1e-4F}
                                : BlockFormat{32, 1, 0, 6.F, 0x6p-126F};
}

inline constexpr int kRoundingLeastChannels = 8;
inline constexpr int kRoundingMostChannels = 256;

constexpr int rounding_lane_channels(int width) { return smaller(width, 16); }

inline constexpr int kRoundingThreads = 256;

struct RoundRowsParams {
  const u16* from;
  i64 stride;
  u16* to;  // contiguous
  i64 rows;
  int width;
  Recipe recipe;
  bool rotates;
  float normaliser;  // of the Hadamard rotation
};

struct PackRowsParams {
  HeadRows from;
  int heads;
  int rows;              // of all heads
  unsigned char* to;     // contiguous
  const float* weights;  // for each row, a factor on its scale; may be null
  float* scales;
};

}  // namespace foveal
