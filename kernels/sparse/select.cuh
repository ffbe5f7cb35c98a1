// Turns each row of indices into an ascending list of distinct blocks within the query's range.
//
// A warp marks the blocks in a bitmap, a window of them at a time, and reads them back in order.
#pragma once

#include "sparse/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal::sparse {

/// The sum over this lane and those below it.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

/// Tiles that are counted from a document's start hold no other document's keys. Under a sliding window, few
/// queries would share such a tile, so those are counted from key 0.
__device__ inline int anchor_of(const SelectParams& params, int query, Range range) {
  const auto starts_alike = [&](int other) {
    return 0 <= other && other < params.queries && range_of(params.visible, other).begin == range.begin;
  };
  return range.size() <= 1 || starts_alike(query - 1) || starts_alike(query + 1) ? range.begin : 0;
}

template <int kWarps>
__global__ __launch_bounds__(32 * kWarps) void select_blocks(const __grid_constant__ SelectParams params) {
  constexpr u32 kWindowWords = 1024;
  constexpr u32 kNone = 0xffffffffu;
  __shared__ u32 bitmaps[kWarps][kWindowWords];

  const Selections& selections = params.selections;
  const i64 row = i64{blockIdx.x} * kWarps + warp_index();
  if (row >= i64{params.queries} * selections.per_query) return;
  const int query = static_cast<int>(row / selections.per_query);
  const Range range = range_of(params.visible, query);
  const u32 blocks = ceil_div(range.size(), selections.block_size);
  const int* indices = params.visible.indices + row * params.visible.slots;
  int* first_keys = selections.first_keys + row * selections.slots;
  u32* bitmap = bitmaps[warp_index()];

  int count = 0;
  int last_key = 0;
  for (u32 first = 0; first < blocks;) {
    const u32 end = smaller(blocks, first + 32 * kWindowWords);
    const u32 words = round_up(ceil_div(end - first, 32u), 32u);
    for (u32 word = lane_index(); word < words; word += 32) bitmap[word] = 0;
    __syncwarp();
    u32 next = kNone;
#pragma unroll 4
    for (int slot = lane_index(); slot < params.visible.slots; slot += 32) {
      const u32 block = __ldg(indices + slot);
      if (first <= block && block < end) atomicOr(bitmap + (block - first) / 32, 1u << (block - first) % 32);
      if (block >= end) next = smaller(next, block);
    }
    __syncwarp();
    for (u32 word = lane_index(); word < words; word += 32) {
      u32 bits = bitmap[word];
      const int through_own = running_sum(__popc(bits));
      for (int slot = count + through_own - __popc(bits); bits != 0; bits &= bits - 1) {
        last_key = range.begin + (first + 32 * word + __ffs(bits) - 1) * selections.block_size;
        first_keys[slot++] = last_key;
      }
      count += __shfl_sync(kAllLanes, through_own, 31);
    }
    first = __reduce_min_sync(kAllLanes, next);
  }
  last_key = __reduce_max_sync(kAllLanes, last_key);
  const int keys = (count - 1) * selections.block_size + smaller(selections.block_size, range.end - last_key);
  if (lane_index() == 0) selections.totals[row] = {count, count ? keys : 0, anchor_of(params, query, range)};
}

}  // namespace foveal::sparse
