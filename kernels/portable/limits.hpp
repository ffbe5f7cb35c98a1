// Sizes that every GPU since Ampere has, from which tile plans are made. Shared by host and device.
#pragma once

#include "common/integer.hpp"

namespace foveal::portable {

inline constexpr int kMaxSharedBytes = 99 * 1024;
/// The rows of one mma.
inline constexpr int kWarpRows = 16;

/// A tile of 16-bit elements is a row of slices, each 16 columns wide. The gaps between them spread the copy
/// of a row over all banks.
constexpr int slice_bytes(int rows, int columns) { return 32 * rows + (columns == 32 ? 64 : 32); }
constexpr int tile_bytes(int rows, int columns) { return columns / 16 * slice_bytes(rows, columns); }

/// A warp scatters one line of a table's rows at a time, and stages it in this much shared memory.
inline constexpr int kStripColumns = 32;
inline constexpr int kScatterBytes = kWarpRows * (kStripColumns + 8) * 4;

/// The kernels that stream keys past the heads of a query take this many at a time, 32 for each warp, and a
/// panel of this many channels in each step.
inline constexpr int kStreamedKeys = 256;
inline constexpr int kStreamThreads = kStreamedKeys;
inline constexpr int kPanelColumns = 32;
inline constexpr int kStreamStages = 3;
/// The most heads that such a kernel has registers for.
inline constexpr int kStreamedHeads = 128;

}  // namespace foveal::portable
