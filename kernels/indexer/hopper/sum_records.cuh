// The indexer's target, from the probabilities that latent attention's forward has recorded.
//
// A CTA takes one query, and its warps take the tiles of keys in turn. A tile's weights become probabilities
// by the same factors that the forward applied to O after that tile.
#pragma once

#include "base/numeric.cuh"
#include "base/warp.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {
namespace sum_records {

inline constexpr int kWarps = kSumRecordsThreads / 32;

__device__ inline bool holds_key(const VisibleKeys& visible, const int* indices, int slot) {
  return slot < visible.slots && static_cast<u32>(__ldg(indices + slot)) < static_cast<u32>(visible.keys);
}

/// Adds the probabilities of a tile's first `heads` to the sums of its first `keys`. Lane i has the `factors`
/// of quad i.
template <class Element>
__device__ void add_tile(const MlaRecord& record, float2 factors, int heads, float* sums, int keys) {
  const int chunk = lane_index() % 8;
  uint4 loaded[MlaRecord::kHeads / 4];
#pragma unroll
  for (int i = 0; i < MlaRecord::kHeads / 4; ++i) {
    const int head = 4 * i + lane_index() / 8;
    loaded[i] = head < heads
                    ? __ldcs(reinterpret_cast<const uint4*>(record.weights[head]) + (chunk ^ head % 8))
                    : uint4{};
  }
  float own[8] = {};
#pragma unroll
  for (int i = 0; i < MlaRecord::kHeads / 4; ++i) {
    const int head = 4 * i + lane_index() / 8;
    const float of_head = __shfl_sync(kAllLanes, i / 2 % 2 ? factors.y : factors.x, head / 16 * 8 + head % 8);
    const float factor = head < heads ? of_head : 0.f;
    const u32 pairs[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = Element::unpack(pairs[j]);
      own[2 * j] = fmaf(pair.x, factor, own[2 * j]);
      own[2 * j + 1] = fmaf(pair.y, factor, own[2 * j + 1]);
    }
  }
  // Each lane ends with two of its chunk's eight keys.
#pragma unroll
  for (int j = 0; j < 4; ++j) own[j] = exchange_sums(own[j], own[j + 4], 16);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const float sum = exchange_sums(own[j], own[j + 2], 8);
    if (const int key = 8 * chunk + lane_index() / 8 * 2 + j; key < keys) sums[key] += sum;
  }
}

/// The forward has passed over the unused slots. One warp moves each sum back to the slot of its key.
__device__ inline void open_gaps(const VisibleKeys& visible, const int* indices, float* sums, int keys) {
  for (int first = (visible.slots - 1) / 32 * 32; first >= 0; first -= 32) {
    const int slot = first + lane_index();
    const bool is_key = holds_key(visible, indices, slot);
    const u32 holders = __ballot_sync(kAllLanes, is_key);
    keys -= __popc(holders);
    const float sum = is_key ? sums[keys + __popc(holders & ((1u << lane_index()) - 1))] : 0.f;
    __syncwarp();
    if (slot < visible.slots) sums[slot] = sum;
  }
}

}  // namespace sum_records

template <class Element>
__global__ __launch_bounds__(kSumRecordsThreads, 2) void indexer_sum_records(const SumRecordsParams params) {
  using namespace sum_records;
  const int query = blockIdx.x;
  const int* indices = params.visible.indices + i64{query} * params.visible.slots;
  float* sums = params.sums.row(query);
  __shared__ int counts[kWarps];
  __shared__ int ends[kWarps];
  int keys = 0;
  int end = 0;
#pragma unroll 8
  for (int slot = threadIdx.x; slot < params.visible.slots; slot += kSumRecordsThreads) {
    if (holds_key(params.visible, indices, slot)) ++keys, end = slot + 1;
  }
  keys = __reduce_add_sync(kAllLanes, keys);
  end = __reduce_max_sync(kAllLanes, end);
  if (lane_index() == 0) counts[threadIdx.x / 32] = keys, ends[threadIdx.x / 32] = end;
  __syncthreads();
  keys = __reduce_add_sync(kAllLanes, lane_index() < kWarps ? counts[lane_index()] : 0);
  end = __reduce_max_sync(kAllLanes, ends[lane_index() % kWarps]);

  const int tiles = ceil_div(keys, MlaRecord::kKeys);
  const int groups = ceil_div(params.heads, MlaRecord::kHeads);
  for (int group = 0; group < groups; ++group) {
    const MlaRecord* records = params.records.of(i64{query} * groups + group);
    float2 factors = {1.f, 1.f};
    for (int own = 1 + warp_index(); own <= tiles; own += kWarps) {
#pragma unroll
      for (int later = own - kWarps; later < own; ++later) {
        const float2 more =
            later < 0 ? float2{1.f, 1.f}
                      : __ldg(reinterpret_cast<const float2*>(records[later].factors[lane_index()]));
        factors = {factors.x * more.x, factors.y * more.y};
      }
      const int first = (tiles - own) * MlaRecord::kKeys;
      add_tile<Element>(records[own], factors, params.heads - group * MlaRecord::kHeads, sums + first,
                        keys - first);
    }
  }
  if (keys == end) return;
  __syncthreads();
  if (warp_index() == 0) open_gaps(params.visible, indices, sums, keys);
}

}  // namespace foveal::hopper
