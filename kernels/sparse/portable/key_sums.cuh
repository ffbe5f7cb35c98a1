// The sums of sparse/key_sums.cuh on any GPU. All warps load, and go through the steps together.
#pragma once

#include "sparse/key_sums.cuh"

namespace foveal::sparse {

template <class Element, KeySumsPlan kPlan>
__global__ __launch_bounds__(kItemThreads, kPlan.width <= 128 ? 2 : 1) void key_sums_in_step(
    const __grid_constant__ KeySumsParams params) {
  using Sums = WarpSums<Element, kPlan>;
  using Stage = Sums::Stage;
  constexpr int kVisitThreads = kItemThreads / kPlan.step_visits;
  struct Shared {
    Stage stages[kPlan.stages];
    HeldItem item;
    uint4 zeros;
  };
  static_assert(sizeof(Shared) <= kPlan.shared_bytes());
  Shared& shared = portable::held_shared_plan<Shared>();
  HeldItem& item = shared.item;
  const GatherBackwardParams& call = params.call;
  const ForwardParams& forward = call.backward.forward;
  if (threadIdx.x == 0) shared.zeros = {};

  while (item.take_next(forward, call.index, kKeySumPasses)) {
    const HeadRows source = item.pass == 0 ? forward.q : call.backward.dout;
    const int columns = item.pass == 0 ? forward.key_dim : forward.value_dim;
    const int count = item.count;
    Sums sums(item, shared.zeros);
    for (int head = 0; head < forward.group; head += kWarpHeads) {
      const ItemWeights weights(call, item, head / kWarpHeads);
      const u16* rows = source.row(forward.chunk.first_query, item.kv_head * forward.group + head);
      const auto load = [&](int step, Stage& stage) {
        const int index = step * kPlan.step_visits + threadIdx.x / kVisitThreads;
        if (index >= count) return;
        VisitData<kPlan.width>& data = stage[threadIdx.x / kVisitThreads];
        const Visit visit = item.visits[index];
        const int chunks = 2 * count_keys(item.masks[index]);
        const portable::StridedRows heads{rows + visit.query * source.query_stride, source.head_stride,
                                          forward.group - head};
        data.rows.template load<kVisitThreads>(heads, 0, columns);
#pragma unroll 1
        for (int i = threadIdx.x % kVisitThreads; i < chunks; i += kVisitThreads)
          copy_chunk(shared_address(&data.weights[i]), weights.of(visit) + i, true);
      };
      portable::stream(shared.stages, ceil_div(count, kPlan.step_visits), load,
                       [&](int step, const Stage& stage) {
                         sums.look_at(step);
                         sums.add(step, stage);
                       });
    }
    sums.finish(call);
  }
}

}  // namespace foveal::sparse
