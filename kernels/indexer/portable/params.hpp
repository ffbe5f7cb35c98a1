// The tile plans of the portable indexer kernels. Shared by host and device.
#pragma once

#include "arch/sm80/limits.hpp"
#include "indexer/params.hpp"

namespace foveal::portable {

/// How `indexer_sum_heads` lays out a block. The columns of a product are heads, query after query.
struct SumHeadsPlan {
  int heads;     // of each query in one launch; a multiple of 16
  bool gathers;  // keys come by index, so that a block can serve one query only

  /// The plan for queries of `all_heads`, which may take several launches.
  static constexpr SumHeadsPlan of(int all_heads, bool gathers) {
    return {round_up(ceil_div(all_heads, ceil_div(all_heads, kStreamedHeads)), 16), gathers};
  }

  constexpr int block_queries() const { return gathers ? 1 : kStreamedHeads / heads; }
  constexpr int columns() const { return block_queries() * heads; }
  constexpr int shared_bytes() const {
    constexpr int kTableBytes = 1024;
    return kStreamStages * (tile_bytes(kStreamedKeys, kPanelColumns) + tile_bytes(columns(), kPanelColumns)) +
           kTableBytes;
  }
};

/// Wide heads leave room for only one tile of keys.
constexpr int indexer_backward_stages(int depth) { return depth <= 192 ? 2 : 1; }

constexpr int indexer_backward_shared_bytes(int depth) {
  return tile_bytes(kIndexerHeads, depth) + indexer_backward_stages(depth) * tile_bytes(kIndexerKeys, depth) +
         tile_bytes(kIndexerKeys, kIndexerHeads) + 4 * (kScatterBytes + 4 * kIndexerHeads);
}

}  // namespace foveal::portable
