// The arguments and tile plans of the Hopper indexer kernels. Shared by host and device.
#pragma once

#include "arch/sm90/limits.hpp"
#include "attention/hopper/records.hpp"
#include "base/tensor_map.hpp"
#include "indexer/params.hpp"
#include "rowwise/routes.hpp"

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

struct SumRecordsParams {
  MlaRecords records;
  VisibleKeys visible;  // by indices
  ScoreMatrix sums;     // zero at first
  int heads;
};

inline constexpr int kSumRecordsThreads = 256;

/// How `indexer_sum_expanded` lays out a block. Its queries and keys come in panels of `kRows` rows.
struct SumExpandedPlan {
  static constexpr int kRows = 128;
  static constexpr int kKeys = 2 * kRows;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kPanels = 14;  // in all of shared memory
  /// So many neighbouring tiles of queries meet their keys at the same time, and share them in L2.
  static constexpr int kBand = 16;

  int plain_panels;
  int rotated_panels;

  /// The rotated part of the keys is the same for all heads, and stays. The rest passes through a ring.
  constexpr int stages() const { return kPanels - 2 * rotated_panels; }
  constexpr int panels_per_head() const { return 3 * plain_panels + rotated_panels; }
  constexpr bool fits() const { return plain_panels > 0 && panels_per_head() < stages(); }
};

struct SumExpandedParams {
  TensorMap q_plain;  // [head, token, channel], as are the other three
  TensorMap q_rotated;
  TensorMap k_plain;
  TensorMap k_rotated;
  const float* lse;
  i64 lse_token_stride;
  i64 lse_head_stride;
  RouteTokens early;
  const int* indices;  // [token, slot]
  float* sums;         // likewise; added to
  int slots;
  int heads;
  int key_tiles;  // the most that a tile of queries can see
  float scale;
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

/// How `indexer_query_grads` lays out a block.
struct QueryGradsPlan {
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  static constexpr int kStages = 5;

  static constexpr int shared_bytes(int depth) { return (1 + kStages) * (tile_bytes(64, depth) + 1024); }
};

/// How `indexer_key_tiles` lays out a block.
struct KeyTilesPlan {
  static constexpr int kQueries = 128;
  static constexpr int kKeys = 256;
  static constexpr int kMaxDepth = 128;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  /// It multiplies so many pairs of query and key in the time that scattering adds for one.
  static constexpr int kPairsPerScatteredKey = 4;
};

/// A query sees so many `keys` from `begin` up to `end`, in ascending order. It is zero for a query that
/// scatters.
struct KeySpan {
  int begin;
  int end;
  int keys;
};

inline constexpr int kSpanThreads = 256;

/// Bit j says whether head j of a query passes the ReLU at a key.
struct alignas(8) KeySigns {
  u32 words[2];
};

struct IndexerBackwardParams : foveal::IndexerBackwardParams {
  TensorMap q_map;
  KeySpan* spans;   // [query]; null if all queries scatter
  KeySigns* signs;  // [query, column]
  /// [query, span_tiles + 1]: where each tile of keys that a span meets begins in the query's indices, and
  /// then where the last ends.
  int* first_slots;
  int span_tiles;
  int columns;
  int shares;         // how many CTAs share the work of one block of queries
  int enough_pieces;  // of that work, to fill the GPU

  constexpr int* first_slots_of(int query) const { return first_slots + i64{query} * (span_tiles + 1); }
  constexpr KeySigns* signs_of(int query) const { return signs + i64{query} * columns; }
};

}  // namespace foveal::hopper
