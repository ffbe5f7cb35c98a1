// The arguments and fixed sizes of the Hopper flash attention kernels. Shared by host and device.
#pragma once

#include "arch/sm90/limits.hpp"
#include "base/tensor_map.hpp"
#include "flash/params.hpp"

namespace foveal::hopper {

using FlashForwardParams = foveal::FlashForwardParams<TensorMap>;
using FlashBackwardParams = foveal::FlashBackwardParams<TensorMap>;

/// The keys of one backward work item.
inline constexpr int kBackwardKeys = 128;
inline constexpr int kKeyWarps = kBackwardKeys / kWarpKeys;
/// The warps that add into the dQ sums.
inline constexpr int kSumWriters = 3;
inline constexpr int kBackwardThreads = 4 * kWarpgroupThreads;
/// For wide heads: a loader, a scorer and two summers.
inline constexpr int kWideThreads = 4 * kWarpgroupThreads;

/// For the gradients of a score's inputs: two summers and a loader.
inline constexpr int kScoreSumThreads = 3 * kWarpgroupThreads;

/// The forward's items are dealt to its warpgroups in parts of 64 queries.
inline constexpr int kMostItemParts = 8;

/// The shape of a forward kernel.
struct FlashForwardPlan {
  int head_dim;  // both rounded up to 16
  int value_dim;
  int warpgroups;  // that compute, with 64 queries each
  int tile_keys;
  int stages;
  int query_stages;
  bool queries_in_registers;
  /// Whether a warpgroup passes over the tiles of keys that none of its own queries sees.
  bool skips_tiles;
  /// Whether it waits for P V before it takes the exponentials, and so can round each weight at once.
  bool rounds_early;
  /// Whether it can also be launched in clusters of two CTAs, which then share their loads of K and V.
  bool may_pair;

  constexpr int threads() const { return (warpgroups + 1) * kWarpgroupThreads; }
};

/// The shape of a backward kernel.
struct FlashBackwardPlan {
  int head_dim;  // both rounded up to 16
  int value_dim;
  /// Heads too wide for dK and dV to share the registers take two passes, each with one of these.
  bool makes_dv;
  bool makes_dk_dq;
  int step_rows;  // the queries of one step: a tile, or half of one
  int stages;
  int score_grad_stages;  // tiles of dS that can wait for the GEMM of dQ
  int piece_columns;      // dQ is made, staged and summed in pieces this wide: a panel, or all of it
  int sum_slots;          // pieces that can wait in shared memory
  bool keys_in_registers;
  bool values_in_registers;
  /// Whether there are registers to start dP together with S. Otherwise dP takes over the accumulator of S,
  /// once the exponents have moved out of it, and runs under the exponentials.
  bool starts_both;
  /// The pass without dV needs dO only for dP. Whether that comes first and dO has a ring of its own, so that
  /// the next tile can be loaded during the rest of the step.
  bool has_early_ring;
  /// Whether a step's first GEMMs start while the last of the step before still runs.
  bool overlaps_steps;
};

}  // namespace foveal::hopper
