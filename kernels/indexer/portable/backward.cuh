// The gradients of the indexer's inputs, from those of its scores.
//
// A block is four warps with one query, whose keys stream through shared memory. For the dot products and dK,
// a warp has 16 keys of a tile; for dQ, it has 16 heads.
#pragma once

#include "arch/sm80/scatter.cuh"
#include "attention/portable/key_dots.cuh"
#include "indexer/gradients.cuh"
#include "indexer/portable/params.hpp"

namespace foveal::portable {

namespace indexer {

template <int kDepth>
struct SharedPlan {
  Tile<kIndexerHeads, kDepth> q;
  Tile<kIndexerKeys, kDepth> k[indexer_backward_stages(kDepth)];
  Tile<kIndexerKeys, kIndexerHeads> g;
  RowScatter scatters[4];
  float dweights[4][kIndexerHeads];  // of each warp
};

}  // namespace indexer

/// `kDepth` is a multiple of kStripColumns.
template <class Element, int kDepth, bool kDeterministic>
__global__ __launch_bounds__(kIndexerBackwardThreads,
                             2) void indexer_backward(const __grid_constant__ IndexerBackwardParams params) {
  using Plan = indexer::SharedPlan<kDepth>;
  using KeyTile = Tile<kIndexerKeys, kDepth>;
  using Keys = TileKeys<KeyTile, kIndexerBackwardThreads>;
  static_assert(sizeof(Plan) <= smaller(indexer_backward_shared_bytes(kDepth), kMaxSharedBytes));
  auto& shared = held_shared_plan<Plan>();
  const int query = gridDim.x - 1 - blockIdx.x;
  const int warp = warp_index();
  IndexerGradients gradients(params, query);

  Keys keys(gradients.list(), gradients.column(0));
  const auto load = [&](int tile, KeyTile& k) {
    if (tile == 0) {
      shared.q.template load<kIndexerBackwardThreads>(heads_from(params.q, query, 0, params.heads), 0,
                                                      params.keys.columns);
    }
    keys.load(k, params.keys, 0);
    keys = Keys(gradients.list(), gradients.column(tile + 1));
  };

  Accumulator<kDepth> dq = {};
  const auto use = [&](int tile, const KeyTile& k) {
    const auto rows = gradients.read_rows(tile);
    const int index = gradients.list()[gradients.column(tile) + warp * kWarpRows + lane_index() % kWarpRows];
    Accumulator<kIndexerHeads> dots = {};
    add_product<Element, kDepth>(dots, k.rows(warp * kWarpRows), shared.q.rows());
    const Fragment<kIndexerHeads> g = gradients.differentiate<Element>(dots, rows);
    shared.g.write(g, warp * kWarpRows);
#pragma unroll 1
    for (int column = 0; column < kDepth; column += kStripColumns) {
      Strip dk = {};
      add_product<Element, kIndexerHeads>(dk, g, shared.q.columns(column));
      shared.scatters[warp].template add<kDeterministic>(dk, gradients.factor(), index, 0, params.dk, column);
    }
    __syncthreads();
    add_product<Element, kIndexerKeys>(dq, shared.g.columns(warp * kWarpRows), k.columns());
  };
  if constexpr (indexer_backward_stages(kDepth) > 1) {
    stream(shared.k, gradients.tiles(), load, use);
  } else {
    for (int tile = 0; tile < gradients.tiles(); ++tile) {
      load(tile, shared.k[0]);
      commit_copies();
      wait_copies<0>();
      __syncthreads();
      use(tile, shared.k[0]);
      __syncthreads();
    }
  }
  gradients.write<Element>(dq, shared.dweights);
}

}  // namespace foveal::portable
