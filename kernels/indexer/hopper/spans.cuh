// Decides for each query how the indexer's backward sums its part of the keys' gradient.
#pragma once

#include "indexer/hopper/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal::hopper {

/// Writes a query's row of `first_slots`, and returns whether its keys ascend. If not, the row may hold
/// anything. A whole warp calls it.
__device__ inline bool divide_list(const int* indices, const KeySpan& span, int* first_slots) {
  constexpr int kKeys = KeyTilesPlan::kKeys;
  constexpr int kLoads = 8;
  if (span.begin < 0 || span.end <= span.begin) return false;
  const Range keys{span.begin, span.end};
  bool ascends = true;
  for (int first = 1 + lane_index(); first < span.keys; first += 32 * kLoads) {
    int pairs[kLoads][2];
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i)
      pairs[i / 2][i % 2] = __ldg(indices + smaller(first + i / 2 * 32, span.keys - 1) - 1 + i % 2);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto [before, key] = pairs[i];
      if (first + 32 * i < span.keys) ascends &= keys.holds(before) && keys.holds(key) && before < key;
      if (!ascends || first + 32 * i >= span.keys) continue;
#pragma unroll 1
      for (int tile = before / kKeys + 1; tile <= key / kKeys; ++tile)
        first_slots[tile - span.begin / kKeys] = first + 32 * i;
    }
  }
  if (lane_index() == 0) {
    first_slots[0] = 0;
    first_slots[(span.end - 1) / kKeys + 1 - span.begin / kKeys] = span.keys;
  }
  return __all_sync(kAllLanes, ascends);
}

/// A warp for each query.
__global__ __launch_bounds__(kSpanThreads) void indexer_spans(
    const __grid_constant__ IndexerBackwardParams params) {
  const int query = blockIdx.x * (kSpanThreads / 32) + warp_index();
  if (query >= params.dk.sources) return;
  const VisibleKeys& visible = params.visible;
  const KeyList list(visible, query);
  const Range columns = list.columns();
  KeySpan span{};
  if (columns.size() > 0) {
    const KeySpan whole{list[columns.begin], list[columns.end - 1] + 1, columns.size()};
    // One tile's worth lies beyond the span's ends, and one stands for the fixed costs.
    const i64 covered = i64{whole.end} - whole.begin + 2 * KeyTilesPlan::kKeys;
    if (covered <= i64{KeyTilesPlan::kPairsPerScatteredKey} * whole.keys &&
        (visible.indices == nullptr ||
         divide_list(visible.indices + i64{query} * visible.slots, whole, params.first_slots_of(query))))
      span = whole;
  }
  if (lane_index() == 0) params.spans[query] = span;
}

}  // namespace foveal::hopper
