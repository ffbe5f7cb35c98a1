// Bounds what one query adds to an element of the keys' gradient, for the deterministic backward.
#pragma once

#include "base/row_sums.cuh"
#include "indexer/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal {

template <class Element>
__global__ __launch_bounds__(kIndexerBoundThreads) void indexer_bound(const IndexerBackwardParams params) {
  const int query = blockIdx.x * (kIndexerBoundThreads / 32) + warp_index();
  if (query >= params.dk.sources || KeyList(params.visible, query).columns().size() == 0) return;

  // Each lane follows four channels at a time.
  float most = 0.f;
  for (int channel = 4 * lane_index(); channel < params.keys.columns; channel += 128) {
    float reach[4] = {};
#pragma unroll 8
    for (int head = 0; head < params.heads; ++head) {
      const uint2 words = *reinterpret_cast<const uint2*>(params.q.row(query, head) + channel);
      const float2 low = Element::unpack(words.x);
      const float2 high = Element::unpack(words.y);
      const float values[] = {low.x, low.y, high.x, high.y};
      const float weight = params.weights[i64{query} * params.heads + head];
      for (int i = 0; i < 4; ++i) reach[i] += fabsf(weight * values[i]);
    }
    for (const float each : reach) most = fmaxf(most, each);
  }
  most = lanes_max<32>(most);
  const float dloss = params.dloss[query];
  if (lane_index() == 0 && is_finite(most) && is_finite(dloss))
    raise_bound(params.dk, 2.f * most * fabsf(dloss));
}

}  // namespace foveal
