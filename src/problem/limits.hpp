// The sizes that operations take. The checks refuse any other, before a back end sees it.
#pragma once

#include <cstdint>

namespace foveal::ops {

/// No axis is longer, so that positions and their differences fit in 32 bits.
inline constexpr std::int64_t kMaxTokens = (std::int64_t{1} << 30) - 1024;

inline constexpr std::int64_t kMostBlockSize = 128;

/// On a GPU, the widths of latent and sparse attention and of the indexer are multiples of this, up to the
/// following.
inline constexpr std::int64_t kGpuWidthStep = 8;
inline constexpr std::int64_t kGpuMostKeyDim = 576;
inline constexpr std::int64_t kGpuMostValueDim = 512;
inline constexpr std::int64_t kGpuMostSparseDim = 256;
inline constexpr std::int64_t kGpuMostIndexDim = 256;
inline constexpr std::int64_t kGpuMostIndexHeads = 64;

}  // namespace foveal::ops
