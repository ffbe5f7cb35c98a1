// The arguments and tile plans of the Hopper indexer kernels. Shared by host and device.
#pragma once

#include "arch/sm90/limits.hpp"
#include "base/tensor_map.hpp"
#include "indexer/params.hpp"

namespace foveal::hopper {

/// How `indexer_sum_heads` lays out a block. The columns of a product are heads, query after query.
struct SumHeadsPlan {
  static constexpr int kMaxQueryBytes = 144 * 1024;
  static constexpr int kBarrierBytes = 1024;

  int depth;     // of the dot products; a multiple of 16
  int heads;     // of each query in one launch; a multiple of 8
  bool gathers;  // keys come by index, so that a block can serve one query only

  /// The plan for queries of `all_heads`, which may take several launches.
  static constexpr SumHeadsPlan of(int width, int all_heads, bool gathers) {
    SumHeadsPlan plan{round_up(width, 16), 0, gathers};
    plan.heads = round_up(ceil_div(all_heads, ceil_div(all_heads, plan.max_columns())), 8);
    if (gathers || 2 * plan.heads > plan.max_columns()) plan.heads = round_up(plan.heads, 16);
    return plan;
  }

  /// Short products leave little time for the sums between them, which a third compute warpgroup hides.
  constexpr int warpgroups() const { return depth <= 128 && !gathers ? 3 : 2; }
  constexpr int threads() const { return (1 + warpgroups()) * kWarpgroupThreads; }
  constexpr int max_columns() const { return 64 * warpgroups(); }
  /// The queries of one product, whose columns come to a multiple of 16.
  constexpr int queries() const {
    const int fitting = gathers ? 1 : max_columns() / heads;
    return heads % 16 == 0 ? fitting : fitting / 2 * 2;
  }
  constexpr int columns() const { return queries() * heads; }
  /// Where there is room, each warpgroup has its own group of queries and all read every tile of keys. Else
  /// they share one group and divide the tiles.
  constexpr int groups() const {
    return !gathers && warpgroups() * tile_bytes(columns(), depth) <= kMaxQueryBytes ? warpgroups() : 1;
  }
  constexpr int block_queries() const { return groups() * queries(); }
  constexpr int query_bytes() const { return groups() * tile_bytes(columns(), depth); }
  constexpr int blocks_per_sm() const { return columns() <= 64 && query_bytes() <= 32 * 1024 ? 2 : 1; }
  /// Each holds one panel of a tile of keys.
  constexpr int stages() const { return depth <= 7 * kPanelColumns ? 8 : 10; }
  constexpr int shared_bytes() const {
    return query_bytes() + stages() * tile_bytes(kIndexerKeys, kPanelColumns) + kBarrierBytes;
  }
};

struct SumHeadsParams : foveal::SumHeadsParams {
  TensorMap q_map;
  TensorMap k_map;  // for ranges
};

inline constexpr int kIndexerBackwardStages = 3;

/// The channels of the keys' gradient that registers hold at once, beside all of the query's.
constexpr int indexer_backward_strip(int depth) { return depth <= 128 ? depth : kPanelColumns; }

/// Wide heads are padded to whole strips.
constexpr int indexer_backward_depth(int width) { return round_up(width, width <= 128 ? 16 : kPanelColumns); }

constexpr int indexer_backward_shared_bytes(int depth) {
  const int tiles =
      (1 + kIndexerBackwardStages) * tile_bytes(64, depth) + tile_bytes(kIndexerKeys, kIndexerHeads);
  return tiles + round_up(kIndexerKeys * (indexer_backward_strip(depth) + 8) * 4, 1024) + 2048;
}

struct IndexerBackwardParams : foveal::IndexerBackwardParams {
  TensorMap q_map;
};

}  // namespace foveal::hopper
