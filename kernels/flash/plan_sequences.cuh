// Turns the untrusted offsets of a packed batch into tables of tiles. It runs as one block.
#pragma once

#include "base/warp.cuh"
#include "variants/sequences.hpp"

namespace foveal {

/// A running total of non-negative values over the block's threads, carried on from call to call.
template <class Combine>
class BlockScan {
 public:
  /// The total of all values before this thread's.
  __device__ int before(int value) {
    __shared__ int warp_totals[32];
    const int warp = threadIdx.x / 32;
    const int in_warp = scan_warp(value);
    __syncthreads();
    if (lane_index() == 31) warp_totals[warp] = in_warp;
    __syncthreads();
    const int warps = scan_warp(warp_totals[lane_index()]);
    const int earlier_warps = __shfl_sync(kAllLanes, warps, warp - 1);
    const int earlier_lanes = __shfl_up_sync(kAllLanes, in_warp, 1);
    const int result =
        Combine()(total_, Combine()(warp > 0 ? earlier_warps : 0, lane_index() > 0 ? earlier_lanes : 0));
    total_ = Combine()(total_, __shfl_sync(kAllLanes, warps, 31));
    return result;
  }

  __device__ int total() const { return total_; }

 private:
  static __device__ int scan_warp(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = Combine()(value, earlier);
    }
    return value;
  }

  int total_ = 0;
};

struct Add {
  __device__ int operator()(int a, int b) const { return a + b; }
};

struct Largest {
  __device__ int operator()(int a, int b) const { return larger(a, b); }
};

/// Lays out one side of the batch. Entry 0 is the padding before the offsets, and `count + 1` that after.
struct SpanPlanner {
  const int* offsets;
  const int* used;
  const Sequence* table;
  int table_size;
  int tokens;
  int tile_rows;
  BlockScan<Largest> ends = {};
  BlockScan<Add> tiles = {};

  __device__ Span span(int entry, int count) {
    const int end = entry <= count ? clamped(offsets[entry], 0, tokens) : tokens;
    const int start = ends.before(end);
    const int extent = larger(end - start, 0);
    int length = 0;
    if (entry >= 1 && entry <= count) length = used ? clamped(used[entry - 1], 0, extent) : extent;
    return {start, extent, length, tiles.before(ceil_div(extent, tile_rows))};
  }

  __device__ void record(const Sequence& sequence, const Span& span) const {
    if (table == nullptr) return;
    Sequence* entries = const_cast<Sequence*>(table) + span.first_tile;
    for (int tile = 0; tile < ceil_div(span.extent, tile_rows); ++tile) entries[tile] = sequence;
  }

  __device__ void clear_spare_entries() const {
    if (table == nullptr) return;
    for (int tile = tiles.total() + threadIdx.x; tile < table_size; tile += kPlanThreads) {
      const_cast<Sequence*>(table)[tile] = {};
    }
  }
};

__global__ __launch_bounds__(kPlanThreads) void plan_sequences(const PlanSequencesParams params) {
  const Sequences& all = params.sequences;
  SpanPlanner queries{params.query_offsets, params.queries_used, all.of_query_tile,
                      all.query_tiles,      all.query_tokens,    all.query_tile_rows};
  SpanPlanner keys{params.key_offsets, params.keys_used, all.of_key_tile,
                   all.key_tiles,      all.key_tokens,   all.key_tile_rows};
  BlockScan<Add> shared_tiles;

  for (int first = 0; first < params.count + 2; first += kPlanThreads) {
    Sequence sequence = {};
    sequence.queries = queries.span(first + threadIdx.x, params.count);
    sequence.keys = keys.span(first + threadIdx.x, params.count);
    const bool is_shared = sequence.keys.length > all.key_tile_rows;
    sequence.first_shared_tile =
        shared_tiles.before(is_shared ? ceil_div(sequence.queries.length, all.query_tile_rows) : 0);
    sequence.number = clamped<int>(first + threadIdx.x - 1, 0, params.count - 1);
    queries.record(sequence, sequence.queries);
    keys.record(sequence, sequence.keys);
  }
  queries.clear_spare_entries();
  keys.clear_spare_entries();
  if (threadIdx.x == 0 && params.ticket != nullptr) *params.ticket = 0;
}

}  // namespace foveal
