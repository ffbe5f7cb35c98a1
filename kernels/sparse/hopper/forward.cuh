// The key-major forward: the attention of each visit to one block alone, for `merge_outputs` to combine.
//
// The two warpgroups take turns at the rows, and do not wait for each other within an item. Two CTAs share an
// SM, so the tensor cores have four warpgroups to keep them busy.
#pragma once

#include "sparse/hopper/block_rows.cuh"

namespace foveal::sparse {

template <class Element, BlockPlan kPlan>
__global__ __launch_bounds__(kItemThreads, 2) void block_forward(
    const __grid_constant__ BlockParams<ForwardParams> params) {
  constexpr int kRows = kItemThreads / 2;
  struct Shared {
    BlockTiles<kPlan> block;
    hopper::Tile<kRows, kPlan.key_dim> queries;  // each warp fills and reads its own 16 rows
    HeldItem item;
  };
  static_assert(sizeof(Shared) == kPlan.forward_bytes());
  Shared& shared = shared_plan<Shared>();
  const ForwardParams& call = params.call;
  HeldItem& item = shared.item;
  const int own_rows = warpgroup_index() * hopper::kWarpgroupRows;

  const auto load_queries = [&](int first) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const u32 thread = thread_index_anew();
      const int row = thread / 32 * 16 + thread % 32 / 8 + i;
      const VisitRow from(call, item, first + row);
      copy_row(shared.queries, row, call.q.row(from.query, from.head), from.exists, call.key_dim);
    }
    commit_copies();
  };

  while (item.take_next(call, params.index, 1)) {
    shared.block.load(call, item);
    load_queries(0);
    wait_copies();
    hopper::fence_shared_for_async();
    __syncthreads();

    const int rows = uniform(item.count * call.group);
    for (int first = 0; first + own_rows < rows; first += kRows) {
      const auto own_row = [&](int half) {
        return VisitRow(call, item, first + own_rows + fragment_row(thread_index_anew()) + 8 * half);
      };
      Fragment<kPlan.key_dim> q;
      Accumulator<kTileKeys> scores;
      wait_copies();
      __syncwarp();
      shared.queries.read(q, own_rows);
      hopper::start_product<Element, kPlan.key_dim>(scores, q, shared.block.keys.rows(),
                                                    hopper::Sum::kReplace);
      hopper::wait_products<0>(scores, q);
      load_queries(first + kRows);

      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const VisitRow row = own_row(half);
        const int left = row.keys(item) - fragment_column();
        const auto for_each_score = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < scores.kSize; ++i) {
            if (scores.half_of(i) == half) visit(scores[i], scores.column_of(i));
          }
        };
        for_each_score([&](float& score, int) { score = __fmul_rn(score, call.scale); });
        if (__any_sync(kAllLanes, left + fragment_column() < kTileKeys))
          for_each_score([&](float& score, int column) { score = column < left ? score : -kInfinity; });
        float top = -kInfinity;
        for_each_score([&](float score, int) { top = fmaxf(top, score); });
        top = lanes_max<4>(top);
        const float origin = top == -kInfinity ? 0.f : top;
        float sum = 0.f;
        for_each_score([&](float& score, int) { sum += score = fast_exp(score - origin); });
        sum = lanes_sum<4>(sum);
        factors[half] = sum == 0.f ? 0.f : fast_reciprocal(sum);
        if (row.exists && fragment_column() == 0)
          params.partials.totals[row.partial(call, item)] = {top, sum};
      }

      Fragment<kTileKeys> weights = to_fragment<Element>(scores);
      Accumulator<kPlan.value_dim> out;
      hopper::start_product<Element, kTileKeys>(out, weights, shared.block.values.columns(),
                                                hopper::Sum::kReplace);
      hopper::wait_products<0>(out, weights);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const VisitRow row = own_row(half);
        const i64 element = row.partial(call, item) * kPlan.value_dim;
        if (row.exists) store_partial<Element, false>(out, half, factors[half], params.partials, element);
      }
    }
    wait_copies();
  }
}

}  // namespace foveal::sparse
