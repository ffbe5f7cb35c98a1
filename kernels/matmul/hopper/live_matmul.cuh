// A GEMM that leaves out the tiles of tokens which a table on the device marks as dead. The tokens are
// either the product's rows or the terms of its sums.
//
// A CTA takes several tiles of the product, in a fixed order. One thread loads the factors by TMA,
// and two warpgroups each hold 64 rows of the tile.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "matmul/hopper/params.hpp"

namespace foveal::hopper {
namespace live_matmul_roles {

/// `kExtent` rows of A or columns of B, for one step of the sum.
template <int kExtent, bool kDepthIsContiguous>
struct FactorTile {
  Tile<kDepthIsContiguous ? kExtent : kPanelColumns, kDepthIsContiguous ? kPanelColumns : kExtent> tile;

  __device__ void load(Barrier& filled, const TensorMap& map, int batch, int first, int term) {
    load_tile<Reads::kMany>(tile, filled, map, 0, batch, kDepthIsContiguous ? first : term,
                            kDepthIsContiguous ? term : first);
  }

  __device__ auto from(int first) const {
    if constexpr (kDepthIsContiguous) {
      return tile.rows(first);
    } else {
      return tile.columns(first / kPanelColumns);
    }
  }
};

template <LiveMatmulPlan kPlan>
struct SharedPlan {
  static constexpr int kStages = kPlan.stages();

  FactorTile<kPlan.kRows, !kPlan.transposes_a> a[kStages];
  FactorTile<kPlan.columns, kPlan.transposes_b> b[kStages];
  Ring<kStages> ring;
};

struct Item {
  int batch;
  int row;
  int column;
};

/// Calls `visit` for this CTA's live tiles. A band of tiles shares B in L2. Its height is a prime, so that
/// each CTA meets all of its rows.
template <int kColumns, class Visitor>
__device__ __forceinline__ void for_each_item(const LiveMatmulParams& params, Visitor visit) {
  constexpr int kBand = 7;
  const int row_tiles = ceil_div(params.rows, LiveMatmulPlan::kRows);
  const int column_tiles = ceil_div(params.columns, kColumns);
  const int across = params.batch * column_tiles;
  int item = blockIdx.x;
  for (int first = 0; first < row_tiles; first += kBand) {
    const int height = smaller(kBand, row_tiles - first);
    for (; item < height * across; item += gridDim.x) {
      const int row_tile = first + item % height;
      if (params.live_rows != nullptr && __ldg(params.live_rows + row_tile) == 0) continue;
      visit(Item{item / height / column_tiles, row_tile * LiveMatmulPlan::kRows,
                 item / height % column_tiles * kColumns});
    }
    item -= height * across;
  }
}

__device__ inline bool is_live_term(const LiveMatmulParams& params, int term) {
  return params.live_depth == nullptr || __ldg(params.live_depth + term / kLiveTileTokens) != 0;
}

/// The steps of every sum.
__device__ inline int count_steps(const LiveMatmulParams& params) {
  int steps = 0;
  for (int term = lane_index() * kPanelColumns; term < params.depth; term += 32 * kPanelColumns)
    steps += is_live_term(params, term);
  return uniform(__reduce_add_sync(kAllLanes, steps));
}

template <LiveMatmulPlan kPlan>
__device__ void load(const LiveMatmulParams& params, SharedPlan<kPlan>& shared) {
  u32 use = 0;
  for_each_item<kPlan.columns>(params, [&](const Item& item) {
    for (int term = 0; term < params.depth; term += kPanelColumns) {
      if (!is_live_term(params, term)) continue;
      const u32 stage = shared.ring.stage(use);
      Barrier& filled = shared.ring.acquire(use++, sizeof(shared.a[0]) + sizeof(shared.b[0]));
      shared.a[stage].load(filled, params.a, item.batch, item.row, term);
      shared.b[stage].load(filled, params.b, item.batch, item.column, term);
    }
  });
}

template <class Element, int kColumns>
__device__ __forceinline__ void write(const LiveMatmulParams& params, const Item& item, int first_row,
                                      Accumulator<kColumns>& sums) {
  const int columns = params.columns - item.column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = item.row + first_row + fragment_row() + 8 * half;
    const bool exists = row < params.rows;
    const i64 offset = item.batch * params.batch_stride + row * params.row_stride + item.column;
    float* floats = static_cast<float*>(params.c) + offset;
    u16* elements = static_cast<u16*>(params.c) + offset;
    const auto add_old = [&](auto pair_at) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 8) {
        const float2 old = exists && first < columns ? pair_at(first + fragment_column()) : float2{};
        sums[first / 2 + 2 * half] += old.x;
        sums[first / 2 + 2 * half + 1] += old.y;
      }
    };
    if (params.is_float) {
      if (params.adds) add_old([&](int at) { return *reinterpret_cast<const float2*>(floats + at); });
      if (exists) store_float_row(sums, half, 1.f, false, floats, columns);
    } else {
      if (params.adds)
        add_old([&](int at) { return Element::unpack(*reinterpret_cast<const u32*>(elements + at)); });
      store_row<Element>(sums, half, 1.f, false, exists ? elements : nullptr, columns);
    }
  }
}

template <class Element, LiveMatmulPlan kPlan>
__device__ __forceinline__ void multiply(const LiveMatmulParams& params, SharedPlan<kPlan>& shared,
                                         int first_row, int steps) {
  u32 use = 0;
  for_each_item<kPlan.columns>(params, [&](const Item& item) {
    Accumulator<kPlan.columns> sums;
    sums.clear();
    for (int step = 0; step < steps; ++step, ++use) {
      const u32 stage = shared.ring.stage(use);
      shared.ring.wait_filled(use);
      start_product<Element, kPanelColumns>(sums, shared.a[stage].from(first_row), shared.b[stage].from(0),
                                            Sum::kAdd);
      wait_products<1>();
      if (step > 0) shared.ring.release(use - 1);
    }
    wait_products<0>(sums);
    if (steps > 0) shared.ring.release(use - 1);
    write<Element>(params, item, first_row, sums);
  });
}

}  // namespace live_matmul_roles

template <class Element, LiveMatmulPlan kPlan>
__global__ __launch_bounds__(kPlan.kThreads,
                             1) void live_matmul(const __grid_constant__ LiveMatmulParams params) {
  using namespace live_matmul_roles;
  static_assert(sizeof(SharedPlan<kPlan>) <= kPlan.shared_bytes());
  auto& shared = shared_plan<SharedPlan<kPlan>>();
  const int steps = count_steps(params);
  if (steps == 0 && params.adds) return;
  if (threadIdx.x == 0) {
    shared.ring.init(1, 4 * kPlan.kRows / kWarpgroupRows);
    fence_shared_for_async();
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<40>();
    if (warp_index() == 0 && elect_one()) load(params, shared);
  } else {
    grow_registers<232>();
    multiply<Element>(params, shared, (warpgroup - 1) * kWarpgroupRows, steps);
  }
}

}  // namespace foveal::hopper
