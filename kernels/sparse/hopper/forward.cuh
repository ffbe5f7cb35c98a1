// The key-major forward: the attention of each visit to one block alone, for `merge_outputs` to combine.
//
// The two warpgroups take turns at the rows, and do not wait for each other within an item. Two CTAs share an
// SM, so the tensor cores have four warpgroups to keep them busy.
#pragma once

#include "sparse/hopper/block_rows.cuh"

namespace foveal::sparse {

/// Replaces the scores of one of the thread's rows by weights of at most 1. `scale` is positive.
__device__ inline BlockTotal exponentiate_row(Accumulator<kTileKeys>& scores, int half, float scale) {
  float top = -kInfinity;
#pragma unroll
  for (int i = 2 * half; i < scores.kSize; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
  top = lanes_max<4>(top);
  const float origin = top == -kInfinity ? 0.f : top;
  float sum = 0.f;
#pragma unroll
  for (int i = 2 * half; i < scores.kSize; i += 4) {
    scores[i] = fast_exp2((scores[i] - origin) * (scale * kLog2E));
    scores[i + 1] = fast_exp2((scores[i + 1] - origin) * (scale * kLog2E));
    sum += scores[i] + scores[i + 1];
  }
  return {__fmul_rn(top, scale), lanes_sum<4>(sum)};
}

/// Stores one of the thread's rows of a block's output, times `factor`, and returns the unit that it has.
///
/// A second rounding to the output's own precision would show in delta = dO·O. So fp16 is kept in floats, and
/// bf16 in fp16, which has three more bits once the row is scaled into its range.
template <class Element, int kColumns>
__device__ float store_output(const Accumulator<kColumns>& out, int half, float factor,
                              const Partials& partials, i64 row) {
  int exponent = 0;
  if constexpr (!kHasNarrowRange<Element>) {
    float largest = 0.f;
#pragma unroll
    for (int i = 2 * half; i < out.kSize; i += 4)
      largest = fmaxf(largest, fmaxf(fabsf(out[i]), fabsf(out[i + 1])));
    exponent = larger(exponent_above(lanes_max<4>(largest) * factor) - Float16::kLargestExponent, -100);
  }
  if (row >= 0)
    store_partial<Float16, kHasNarrowRange<Element>>(out, half, factor * power_of_two(-exponent), partials,
                                                     row * kColumns);
  return power_of_two(exponent);
}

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

  // Scores are scaled after their maximum is subtracted, unless that would not keep their order or overflow.
  const bool scales_first = !(call.scale > 0.f && call.scale < 1e30f);
  const float late_scale = scales_first ? 1.f : call.scale;

  // A lane looks up one of its warp's rows, and tells the others.
  const auto lane_row = [&](int first) {
    const u32 thread = thread_index_anew();
    return VisitRow(call, item, first + thread / 32 * 16 + thread % 16);
  };
  const auto load_queries = [&](int first) {
    const u32 thread = thread_index_anew();
    const VisitRow own = lane_row(first);
    const u64 address = reinterpret_cast<u64>(call.q.row(own.query, own.head));
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      // A row that does not exist repeats one that does.
      const int row = thread % 32 / 8 + i;
      const u16* from = reinterpret_cast<const u16*>(__shfl_sync(kAllLanes, address, row));
      copy_row(shared.queries, thread / 32 * 16 + row, from, true, call.key_dim);
    }
    commit_copies();
  };
  const auto of_half = [](int value, int half) {
    return __shfl_sync(kAllLanes, value, thread_index_anew() % 32 / 4 + 8 * half);
  };

  while (item.take_next(call, params.index, 1)) {
    shared.block.load(call, item);
    load_queries(0);
    wait_copies();
    hopper::fence_shared_for_async();
    __syncthreads();

    const int rows = uniform(item.count * call.group);
    for (int first = 0; first + own_rows < rows; first += kRows) {
      Fragment<kPlan.key_dim> q;
      Accumulator<kTileKeys> scores;
      wait_copies();
      __syncwarp();
      shared.queries.read(q, own_rows);
      hopper::start_product<Element, kPlan.key_dim>(scores, q, shared.block.keys.rows(),
                                                    hopper::Sum::kReplace);
      hopper::wait_products<0>(scores, q);
      __syncwarp();
      if (first + kRows + own_rows < rows) load_queries(first + kRows);
      const VisitRow own = lane_row(first);
      const int own_keys = own.keys(item);
      const int own_partial = own.exists ? static_cast<int>(own.partial(call, item)) : -1;

      if (scales_first) scores.scale_rows({call.scale, call.scale});
      if (__any_sync(kAllLanes, own_keys < kTileKeys)) {
        const int left[] = {of_half(own_keys, 0) - fragment_column(),
                            of_half(own_keys, 1) - fragment_column()};
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i)
          scores[i] = scores.column_of(i) < left[scores.half_of(i)] ? scores[i] : -kInfinity;
      }
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const BlockTotal total = exponentiate_row(scores, half, late_scale);
        factors[half] = total.sum == 0.f ? 0.f : fast_reciprocal(total.sum);
        const int partial = of_half(own_partial, half);
        if (partial >= 0 && fragment_column() == 0) params.partials.totals[partial] = total;
      }

      __syncwarp();  // Without this, ptxas interleaves the exponentials with the GEMM, and spills.
      Fragment<kTileKeys> weights = to_fragment<Element>(scores);
      Accumulator<kPlan.value_dim> out;
      hopper::start_product<Element, kTileKeys>(out, weights, shared.block.values.columns(),
                                                hopper::Sum::kReplace);
      hopper::wait_products<0>(out, weights);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const i64 partial = of_half(own_partial, half);
        const float unit = store_output<Element>(out, half, factors[half], params.partials, partial);
        if (partial >= 0 && fragment_column() == 0) params.partials.totals[partial].unit = unit;
      }
    }
  }
}

}  // namespace foveal::sparse
