// The highest score in each block of a query's columns, for `indexer_select` to choose from.
//
// A CTA takes one query. Up to 32 neighbouring lanes share a block, so that their loads are coalesced.
#pragma once

#include "base/numeric.cuh"
#include "indexer/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal {

template <int kThreads>
__global__ __launch_bounds__(kThreads) void indexer_block_maxima(const BlockMaximaParams params) {
  constexpr float kLowest = -0x1.fffffep127f;  // for a key, which must rank above a block without any
  const int query = gridDim.x - 1 - blockIdx.x;
  const KeyList list(params.visible, query);
  const Range columns = list.columns();
  const int blocks = ceil_div(columns.size(), params.block_size);
  if (threadIdx.x == 0) params.counts[query] = blocks;
  if (blocks <= params.topk) return;

  const float* scores = params.scores.row(query);
  const int lane_bits = smaller(32 - __clz(ceil_div(params.block_size, 4) - 1), 5);
  const int lanes = 1 << lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  for (int first = 0; first < blocks; first += kThreads >> lane_bits) {
    const int block = first + (threadIdx.x >> lane_bits);
    const int begin = block < blocks ? columns.begin + block * params.block_size : columns.end;
    const int end = begin + smaller(params.block_size, columns.end - begin);
    float top = -kInfinity;
#pragma unroll 4
    for (int column = begin + lane; column < end; column += lanes) {
      const float score = max_or_nan(scores[column], kLowest);
      if (list.is_key(list[column])) top = max_or_nan(top, score);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      top = max_or_nan(top, __shfl_xor_sync(kAllLanes, top, distance));
    if (lane == 0 && block < blocks) params.maxima.row(query)[block] = top;
  }
}

}  // namespace foveal
