// The flash attention backward.
//
// A block stays resident and draws work items: 128 keys of one key head. It keeps their dK and dV in
// registers while it visits the query tiles that see them, for all query heads of the group.
//
//   loader             draws the items, and loads K, V, and each visit's Q, dO and statistics
//   2 key warpgroups   S, dP, dS, dV and dK for 64 keys each; they never wait for one another
//   query warpgroup    this visit's partial sum of dQ, dS K, from the dS that the two leave in shared memory
//   3 sum writers      add the partial sums to the fp32 accumulation buffer in global memory, or fetch them
//
// Each tile of dQ has an arrival counter. The first tile of keys to see a query tile stores its partial sum,
// so the sums need no zeroing. The last waits for all others, reads the sum back and writes dQ itself, so
// nothing is left to convert. Those between wait until at most `order_slack` earlier partial sums are
// missing: with a slack of 0 the order is fixed and the result deterministic.
//
// Several items may share a tile of keys: each then has some of the group's heads, or a run of the visits.
// backward_parts.cuh sums their dK and dV.
//
// Under a planned mask, the tiles of keys reach a query tile at any time, so those waits could be long.
// Unless it must be deterministic, such a call adds to zeroed sums in any order, and finish.cuh rounds them.
#pragma once

#include "flash/hopper/backward_keys.cuh"
#include "flash/hopper/backward_loader.cuh"
#include "flash/hopper/backward_queries.cuh"

namespace foveal::hopper {

namespace backward {

template <class Traits>
__device__ void init_barriers(SharedPlan<Traits>& shared) {
  constexpr int kQueryWarps = Traits::kMakesDkDq ? 4 : 0;
  shared.k_ring.init(1, kKeyWarps + kQueryWarps);
  shared.query_ring.init(1, kKeyWarps);
  if constexpr (Traits::kHasEarlyRing) shared.early_ring.init(1, kKeyWarps);
  shared.work.init(kKeyWarps + kQueryWarps + (Traits::kMakesDkDq ? kSumWriters : 0));
  if constexpr (Traits::kMakesDkDq) {
    shared.v_ring.init(1, kKeyWarps);
    shared.score_grad_ring.init(kKeyWarps, kQueryWarps);
    shared.sum_route.init();
  }
  fence_shared_for_async();
}

}  // namespace backward

template <class Element, class Score, class Mask, FlashBackwardPlan kPlan>
__global__ __launch_bounds__(kBackwardThreads,
                             1) void flash_backward(const __grid_constant__ FlashBackwardParams params) {
  using Traits = FlashBackwardTraits<Element, Score, Mask, kPlan>;
  using namespace backward;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (threadIdx.x == 0) init_barriers(shared);
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<Traits::kProducerRegisters>();
    const int warp = warp_index();
    if (!elect_one()) return;
    if (warp == kSumWriters) {
      draw_work_and_load(params, shared);
    } else if constexpr (Traits::kMakesDkDq) {
      write_sums(params, shared, warp);
    }
  } else if (warpgroup == 1) {
    shrink_registers<Traits::kQueryRegisters>();
    if constexpr (Traits::kMakesDkDq) QueryGradMaker<Traits>(params, shared).run();
  } else {
    grow_registers<Traits::kKeyRegisters>();
    KeyGradMaker<Traits>(params, shared, warpgroup - 2).run();
  }
}

}  // namespace foveal::hopper
