// The gradients of the indexer's queries and weights, for the queries whose keys `indexer_key_tiles` sums.
//
// A CTA takes one query. For each tile of 64 keys K it forms X = Q Kᵀ again, with the heads in the rows. Then
// D[j,s] = dscore[s] · [X > 0] is already the left operand of dQ += D K, and the weights join in the end. It
// leaves the bits [X > 0] for `indexer_key_tiles`.
//
// One warpgroup gathers the keys and writes the bits, and one computes. The two CTAs of an SM overlap.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/hopper/gather.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {
namespace query_grads {

inline constexpr int kStages = QueryGradsPlan::kStages;

template <int kDepth>
struct SharedPlan {
  Tile<kIndexerHeads, kDepth> q;
  Tile<kIndexerKeys, kDepth> k[kStages];
  float dscores[kStages][kIndexerKeys];
  KeySigns signs[kStages][kIndexerKeys];
  Ring<kStages> ring;
  Barrier q_filled;
};

/// A stage brings a tile's keys and dscores, and comes back with its signs.
template <int kDepth>
__device__ void move_tiles(const IndexerBackwardParams& params, SharedPlan<kDepth>& shared, int query,
                           int tiles) {
  using Gather = RowGather<kIndexerKeys, kWarpgroupThreads>;
  const KeyList list(params.visible, query);
  const Range columns = list.columns();
  const int row = threadIdx.x % kIndexerKeys;
  const bool moves_signs = threadIdx.x >= kIndexerKeys;
  Gather next(list, columns.begin);
#pragma unroll 1
  for (int tile = 0; tile < tiles + kStages; ++tile) {
    const u32 stage = shared.ring.stage(tile);
    const int first = columns.begin + tile * kIndexerKeys;
    const Gather gather = next;
    next = Gather(list, first + kIndexerKeys);
    shared.ring.wait_free(tile);
    if (const int earlier = first + row - kStages * kIndexerKeys; moves_signs && columns.holds(earlier))
      params.signs_of(query)[earlier] = shared.signs[stage][row];
    if (tile >= tiles) continue;
    gather.copy(shared.k[stage], params.keys);
    if (!moves_signs) {
      copy_word(shared_address(&shared.dscores[stage][row]), params.dscores.row(query) + first + row,
                first + row < columns.end);
    }
    arrive_after_gathers(shared.ring.filled(tile));
  }
  commit_copies();
  wait_copies();
}

/// Each byte of the eight lanes that share their columns is a matrix of 8x8 bits. This transposes them.
__device__ inline u32 transpose_bits(u32 bits) {
#pragma unroll
  for (int step = 1; step < 8; step *= 2) {
    const u32 low = step == 1 ? 0x55555555 : step == 2 ? 0x33333333 : 0x0f0f0f0f;
    const bool is_upper = lane_index() & 4 * step;
    const u32 other = __shfl_xor_sync(kAllLanes, bits, 4 * step);
    const u32 kept = is_upper ? ~low : low;
    bits = (bits & kept) | (__funnelshift_l(other, other, is_upper ? 32 - step : step) & ~kept);
  }
  return bits;
}

/// The compute warpgroup.
template <class Element, int kDepth>
class Differentiator {
 public:
  __device__ Differentiator(const IndexerBackwardParams& params, SharedPlan<kDepth>& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run(int query, int tiles) {
    const float dloss = params_.dloss[query];
    const i64 first_weight = i64{query} * params_.heads;
    float weights[2];
    for (int half = 0; half < 2; ++half)
      weights[half] = head_of(half) < params_.heads ? params_.weights[first_weight + head_of(half)] : 0.f;
    dq_.clear();
    pin(dq_);
    shared_.q_filled.wait(0);
    Dots even;
    Dots odd;
    start_dots(even, 0);
    wait_products<0>(even);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile += 2) {
      step(even, odd, tile, tiles);
      if (tile + 1 == tiles) break;
      step(odd, even, tile + 1, tiles);
    }
    wait_products<0>(dq_);
    release(tiles - 1);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool has_head = head_of(half) < params_.heads;
      store_row<Element>(dq_, half, weights[half] * dloss, false,
                         has_head ? params_.dq.row(query, head_of(half)) : nullptr, params_.keys.columns);
      const float dweight = lanes_sum<4>(dweights_[half][0] + dweights_[half][1]) * dloss;
      if (has_head && lane_index() % 4 == 0) params_.dweights[first_weight + head_of(half)] = dweight;
    }
  }

 private:
  using Dots = Accumulator<kIndexerKeys>;

  static __device__ int head_of(int half) { return fragment_row() + 8 * half; }

  /// Starts X = Q Kᵀ. Q stays in shared memory: ptxas 13.0 has let D overwrite a Q that was in registers.
  __device__ __forceinline__ void start_dots(Dots& dots, int tile) {
    shared_.ring.wait_filled(tile);
    fence_shared_for_async();
    start_product<Element, kDepth>(dots, shared_.q.rows(), shared_.k[shared_.ring.stage(tile)].rows(),
                                   Sum::kReplace);
  }

  /// Makes a tile's D while the tensor cores finish the tile before, and form X for the next.
  __device__ __forceinline__ void step(const Dots& dots, Dots& next, int tile, int tiles) {
    const u32 stage = shared_.ring.stage(tile);
    ColumnValues<kIndexerKeys> dscores;
    dscores.read(shared_.dscores[stage]);
    start_dots(next, smaller(tile + 1, tiles - 1));
    shared_.q_filled.wait(0);  // It keeps ptxas from starting X only after what follows.
    u32 signs;
    Fragment<kIndexerKeys> d = differentiate(dots, dscores, signs);
    start_product<Element>(dq_, d, shared_.k[stage].columns(), Sum::kAdd);  // dQ += D K
    write_signs(shared_.signs[stage], signs);
    wait_products<1>(next);
    if (tile > 0) release(tile - 1);
  }

  __device__ void release(int tile) {
    __syncwarp();
    shared_.ring.release(tile);
  }

  /// Returns D, and adds to the weights' gradient. `signs` gets [X > 0], with a byte for each of the thread's
  /// heads and each parity of the key.
  __device__ Fragment<kIndexerKeys> differentiate(const Dots& dots, const ColumnValues<kIndexerKeys>& dscores,
                                                  u32& signs) {
    u32 of_parity[2] = {};
    Dots d;
#pragma unroll
    for (int i = 0; i < dots.kSize; ++i) {
      const int half = dots.half_of(i);
      const bool passes = !(dots[i] <= params_.floor);
      d[i] = passes ? dscores.of(i) : 0.f;
      if (passes) of_parity[i % 2] |= 1u << (i % 2 * 16 + half * 8 + i / 4);
      dweights_[half][i % 2] = fmaf(d[i], dots[i], dweights_[half][i % 2]);
    }
    signs = of_parity[0] | of_parity[1];
    return to_fragment<Element>(d);
  }

  /// After the transposition, a lane has the warp's 16 heads of two neighbouring keys.
  static __device__ void write_signs(KeySigns* of_keys, u32 signs) {
    signs = transpose_bits(signs);
    for (int key = 0; key < 2; ++key)
      reinterpret_cast<u16*>(of_keys + 2 * lane_index() + key)[threadIdx.x / 32 % 4] = signs >> 16 * key;
  }

  const IndexerBackwardParams& params_;
  SharedPlan<kDepth>& shared_;
  Accumulator<kDepth> dq_;
  float dweights_[2][2] = {};  // two partial sums for each of the thread's heads
};

}  // namespace query_grads

template <class Element, int kDepth>
__global__ __launch_bounds__(QueryGradsPlan::kThreads, 2) void indexer_query_grads(
    const __grid_constant__ IndexerBackwardParams params) {
  using namespace query_grads;
  static_assert(!kHasNarrowRange<Element>, "D is not scaled");
  static_assert(sizeof(SharedPlan<kDepth>) <= QueryGradsPlan::shared_bytes(kDepth));
  auto& shared = shared_plan<SharedPlan<kDepth>>();
  const int query = gridDim.x - 1 - blockIdx.x;
  const int tiles = uniform(ceil_div(params.spans[query].keys, kIndexerKeys));
  if (tiles == 0) return;
  if (threadIdx.x == 0) {
    shared.ring.init(kWarpgroupThreads, 4);
    shared.q_filled.init(1);
    fence_shared_for_async();
    shared.q_filled.arrive_expecting(shared.q.kBytes);
    load_tile<Reads::kOne>(shared.q, shared.q_filled, params.q_map, 0, query, 0);
  }
  __syncthreads();

  if (warpgroup_index() == 0) {
    shrink_registers<48>();
    move_tiles(params, shared, query, tiles);
  } else {
    grow_registers<208>();
    Differentiator<Element, kDepth>(params, shared).run(query, tiles);
  }
}

}  // namespace foveal::hopper
