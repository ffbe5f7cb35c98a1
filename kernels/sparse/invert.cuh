// Inverts the selections of a chunk, by a counting sort of their visits to tiles of keys.
//
// A tile is known by its first key, which may be any key, since documents begin anywhere.
#pragma once

#include "sparse/items.cuh"
#include "sparse/select.cuh"

namespace foveal::sparse {

/// The sum over the threads below this one. `total` becomes that of all.
__device__ inline int sum_below(int value, int& total) {
  __shared__ int of_warps[kScanThreads / 32];
  const int in_warp = running_sum(value);
  __syncthreads();
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const int own = of_warps[lane_index()];
  const int warps = running_sum(own);
  total = __shfl_sync(kAllLanes, warps, 31);
  return __shfl_sync(kAllLanes, warps - own, threadIdx.x / 32) + in_warp - value;
}

/// A warp for each selection counts its visits, or writes them where the cursors say. The first block that
/// meets a tile makes the visit.
template <bool kWrites>
__global__ __launch_bounds__(32 * kRowWarps) void list_visits(const __grid_constant__ InvertParams params) {
  const Selections& selections = params.selections;
  const Chunk& chunk = params.chunk;
  const i64 warp = i64{blockIdx.x} * kRowWarps + warp_index();
  if (warp >= i64{chunk.queries} * params.chunk_selections) return;
  const int query = static_cast<int>(warp % chunk.queries);
  const int selection = static_cast<int>(warp / chunk.queries);
  const i64 row = selections.index(chunk.first_query + query, chunk.first_head + selection);
  const Selection total = selections.totals[row];
  const int* first_keys = selections.first_keys + row * selections.slots;
  int* cursors = params.cursors + i64{selection} * params.cursor_stride;
  const int size = selections.block_size;
  const auto keys_in = [&](int slot) { return smaller(size, total.keys - slot * size); };
  const auto tile_of = [&](int key) { return key - (key - total.anchor) % kTileKeys; };

  for (int slot = lane_index(); slot < total.blocks; slot += 32) {
    const int begin = first_keys[slot];
    int tile = params.index.block_is_tile ? begin : tile_of(begin);
    if (slot > 0 && first_keys[slot - 1] + size > tile) tile += kTileKeys;
    for (; tile < begin + keys_in(slot); tile += kTileKeys) {
      const int place = atomicAdd(cursors + tile, 1);
      if constexpr (kWrites) {
        KeyMask mask = {};
        const int end = params.index.block_is_tile ? slot + 1 : total.blocks;
        for (int other = slot; other < end && first_keys[other] < tile + kTileKeys; ++other)
          add_keys(mask, first_keys[other] - tile, first_keys[other] - tile + keys_in(other));
        params.index.masks[place] = mask;
        params.index.visits[place] = {query, slot * size + larger(tile - begin, 0)};
      }
    }
  }
}

/// One CTA turns the counts into the places of each tile's first visit, and cuts the visits into items.
template <int kThreads>
__global__ __launch_bounds__(kThreads) void list_items(const __grid_constant__ InvertParams params) {
  const i64 cursors = i64{params.chunk_selections} * params.cursor_stride;
  const auto read = [&](i64 first) {
    return first < cursors ? *reinterpret_cast<const int4*>(params.cursors + first) : int4{};
  };
  int visits = 0;
  int items = 0;
  int4 next = read(4 * threadIdx.x);
  for (i64 round = 0; round < cursors; round += 4 * kThreads) {
    const i64 first = round + 4 * threadIdx.x;
    const int counts[] = {next.x, next.y, next.z, next.w};
    next = read(first + 4 * kThreads);
    int own_visits = 0;
    int own_items = 0;
#pragma unroll
    for (const int count : counts) {
      own_visits += count;
      if (count != 0) own_items += ceil_div(count, params.item_visits);
    }
    if (!__syncthreads_or(own_visits)) continue;
    int round_visits;
    int round_items;
    int visit = visits + sum_below(own_visits, round_visits);
    int item = items + sum_below(own_items, round_items);
    visits += round_visits;
    items += round_items;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (counts[i] == 0) continue;
      params.cursors[first + i] = visit;
      const int selection = static_cast<int>(first / params.cursor_stride);
      const int first_key = static_cast<int>(first % params.cursor_stride) + i;
      for (int left = counts[i], parts = ceil_div(left, params.item_visits); parts > 0; --parts) {
        const int taken = left / parts;
        params.index.items[item++] = {selection, first_key, visit, taken, left == counts[i] ? left : 0};
        visit += taken;
        left -= taken;
      }
    }
  }
  if (threadIdx.x == 0) *params.index.counters = {.items = items, .tickets = 0};
}

/// Sorts each tile's visits by query, for a deterministic run. A query visits a tile once, so its rank is the
/// number of bits before its own in a bitmap.
template <int kThreads>
__global__ __launch_bounds__(kThreads) void order_visits(const __grid_constant__ InvertParams params) {
  constexpr int kOwnWords = kMostChunkQueries / 32 / kThreads;
  __shared__ u32 bitmap[kThreads * kOwnWords];
  __shared__ int ranks[kThreads * kOwnWords];
  const int first_word = threadIdx.x * kOwnWords;
  for (int index = blockIdx.x; index < params.index.counters->items; index += gridDim.x) {
    const Item item = params.index.items[index];
    if (item.tile_visits == 0) continue;
    const int end = item.first_visit + item.tile_visits;
    __syncthreads();
    for (int i = 0; i < kOwnWords; ++i) bitmap[first_word + i] = 0;
    __syncthreads();
    for (int i = item.first_visit + threadIdx.x; i < end; i += kThreads) {
      const int query = params.index.visits[i].query;
      atomicOr(bitmap + query / 32, 1u << query % 32);
    }
    __syncthreads();
    int own = 0;
    for (int i = 0; i < kOwnWords; ++i) own += __popc(bitmap[first_word + i]);
    int total;
    int rank = item.first_visit + sum_below(own, total);
    for (int i = 0; i < kOwnWords; ++i) {
      ranks[first_word + i] = rank;
      rank += __popc(bitmap[first_word + i]);
    }
    __syncthreads();
    for (int i = item.first_visit + threadIdx.x; i < end; i += kThreads) {
      const Visit visit = params.index.visits[i];
      const int place =
          ranks[visit.query / 32] + __popc(bitmap[visit.query / 32] & ((1u << visit.query % 32) - 1));
      params.ordered_visits[place] = visit;
      params.ordered_masks[place] = params.index.masks[i];
    }
  }
}

}  // namespace foveal::sparse
