// The gradients of the indexer's inputs, from those of its scores, for the queries without a `KeySpan`.
//
// A block is one warpgroup with one query. The scatter's additions in L2 set the pace, so the rest runs in
// plain sequence, with two blocks on each SM.
#pragma once

#include "arch/sm90/scatter.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/hopper/gather.cuh"
#include "indexer/gradients.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {
namespace indexer {

template <int kDepth>
struct SharedPlan {
  Tile<kIndexerHeads, kDepth> q;
  Tile<kIndexerKeys, kDepth> k[kIndexerBackwardStages];
  Tile<kIndexerKeys, kIndexerHeads> g;
  RowScatter<indexer_backward_strip(kDepth)> scatters[4];
  float dweights[4][kIndexerHeads];  // of each warp
  Barrier q_filled;
};

template <class Element, int kDepth, bool kDeterministic>
__device__ void differentiate(const IndexerBackwardParams& params, SharedPlan<kDepth>& shared, int query) {
  constexpr int kStages = kIndexerBackwardStages;
  constexpr int kStrip = indexer_backward_strip(kDepth);
  using Gather = RowGather<kIndexerKeys, kWarpgroupThreads>;
  IndexerGradients gradients(params, query);
  const int tiles = gradients.tiles();
  const auto gather_of = [&](int tile) { return Gather(gradients.list(), gradients.column(tile)); };
  const auto start_gather = [&](const Gather& gather, int tile) {
    if (tile < tiles) gather.copy(shared.k[tile % kStages], params.keys);
    commit_copies();
  };

#pragma unroll 1
  for (int tile = 0; tile < kStages - 1; ++tile) start_gather(gather_of(tile), tile);
  Gather gather = gather_of(kStages - 1);
  auto next = gradients.read_rows(0);
  Accumulator<kDepth> dq;
  dq.clear();
  shared.q_filled.wait(0);

  for (int tile = 0; tile < tiles; ++tile) {
    const auto& k = shared.k[tile % kStages];
    wait_copies<kStages - 2>();
    fence_shared_for_async();
    __syncthreads();
    Accumulator<kIndexerHeads> dots;
    start_product<Element, kDepth>(dots, k.rows(), shared.q.rows(), Sum::kReplace);
    start_gather(gather, tile + kStages - 1);
    gather = gather_of(tile + kStages);
    const auto rows = next;
    next = gradients.read_rows(tile + 1);
    wait_products<0>(dots);

    Fragment<kIndexerHeads> g = gradients.differentiate<Element>(dots, rows);
    shared.g.write(g, 0);
    fence_shared_for_async();
    __syncthreads();
    Accumulator<kStrip> dk;
    start_product<Element>(dk, g, shared.q.columns(), Sum::kReplace);
    start_product<Element, kIndexerKeys>(dq, shared.g.columns(), k.columns(), Sum::kAdd);
    wait_products<1>(dk);
    shared.scatters[warp_index()].template add<kDeterministic>(dk, gradients.factor(), rows.index, params.dk);
    wait_products<0>(dq);
#pragma unroll
    for (int column = kStrip; column < kDepth; column += kStrip) {
      start_product<Element>(dk, g, shared.q.columns(column / kPanelColumns), Sum::kReplace);
      wait_products<0>(dk);
      shared.scatters[warp_index()].template add<kDeterministic>(dk, gradients.factor(), rows.index,
                                                                 params.dk, column);
    }
  }
  gradients.write<Element>(dq, shared.dweights);
  wait_stores_read();
}

}  // namespace indexer

template <class Element, int kDepth, bool kDeterministic>
__global__ __launch_bounds__(kWarpgroupThreads,
                             2) void indexer_backward(const __grid_constant__ IndexerBackwardParams params) {
  using Plan = indexer::SharedPlan<kDepth>;
  static_assert(sizeof(Plan) <= indexer_backward_shared_bytes(kDepth));
  auto& shared = shared_plan<Plan>();
  const int query = gridDim.x - 1 - blockIdx.x;
  if (params.spans != nullptr && params.spans[query].keys > 0) return;
  if (threadIdx.x == 0) {
    shared.q_filled.init(1);
    fence_shared_for_async();
    shared.q_filled.arrive_expecting(shared.q.kBytes);
    load_tile<Reads::kOne>(shared.q, shared.q_filled, params.q_map, 0, query, 0);
  }
  __syncthreads();
  indexer::differentiate<Element, kDepth, kDeterministic>(params, shared, query);
}

}  // namespace foveal::hopper
