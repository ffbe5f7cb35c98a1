// The sums of sparse/key_sums.cuh on Hopper. A third warpgroup loads by TMA, so the warps that hold the sums
// wait only for their data. Each has work in few of the visits, and they even that out over the ring.
#pragma once

#include "arch/sm90/tma.cuh"
#include "sparse/key_sums.cuh"

namespace foveal::sparse {

template <class Element, KeySumsPlan kPlan>
__global__ __launch_bounds__(kItemThreads + 32 * kLoaderWarps,
                             1) void key_sums_by_tma(const __grid_constant__ KeySumsParams params) {
  using Sums = WarpSums<Element, kPlan>;
  using RowTile = hopper::Tile<kWarpHeads, kPlan.width>;  // laid out like the portable one
  struct Shared {
    Sums::Stage stages[kPlan.stages];
    HeldItem item;
    uint4 zeros;
    hopper::Ring<kPlan.stages> ring;
  };
  static_assert(sizeof(Shared) <= kPlan.shared_bytes());
  static_assert(kPlan.stages % kLoaderWarps == 0, "each stage needs one loader, which sees all its phases");
  Shared& shared = portable::held_shared_plan<Shared>();
  HeldItem& item = shared.item;
  auto& ring = shared.ring;
  const GatherBackwardParams& call = params.call;
  const ForwardParams& forward = call.backward.forward;
  const int loader = warp_index() - kItemThreads / 32;
  if (threadIdx.x == 0) {
    shared.zeros = {};
    ring.init(kPlan.step_visits, kItemThreads / 32);
    hopper::fence_shared_for_async();
  }

  const auto load = [&](u32 use, int step, int head, const ItemWeights& weights) {
    ring.wait_free(use);
#pragma unroll
    for (int i = 0; i < kPlan.step_visits; ++i) {
      const int index = step * kPlan.step_visits + i;
      if (!hopper::elect_one()) continue;
      if (index >= item.count) {
        ring.filled(use).arrive();
        continue;
      }
      VisitData<kPlan.width>& data = shared.stages[ring.stage(use)][i];
      const Visit visit = item.visits[index];
      const u32 bytes = 2 * sizeof(uint4) * count_keys(item.masks[index]);
      ring.filled(use).arrive_expecting(RowTile::kBytes + bytes);
      hopper::load_bytes(data.weights, ring.filled(use), weights.of(visit), bytes);
      hopper::load_tile<hopper::Reads::kMany>(reinterpret_cast<RowTile&>(data.rows), ring.filled(use),
                                              params.sources[item.pass],
                                              forward.chunk.first_query + visit.query, item.kv_head, head);
    }
    __syncwarp();
  };

  u32 uses = 0;
  while (item.take_next(forward, call.index, kKeySumPasses)) {
    const int steps = ceil_div(item.count, kPlan.step_visits);
    if (loader >= 0) {
      for (int head = 0; head < forward.group; head += kWarpHeads, uses += steps) {
        const ItemWeights weights(call, item, head / kWarpHeads);
        for (int step = (loader - uses) % kLoaderWarps; step < steps; step += kLoaderWarps)
          load(uses + step, step, head, weights);
      }
      continue;
    }
    Sums sums(item, shared.zeros);
    for (int head = 0; head < forward.group; head += kWarpHeads) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++uses) {
        sums.look_at(step);
        ring.wait_filled(uses);
        sums.add(step, shared.stages[ring.stage(uses)]);
        ring.release(uses);
      }
    }
    sums.finish(call);
  }
}

}  // namespace foveal::sparse
