// The portable kernel for the sums of flash/score_sums.cuh, with one CTA for each work item.
//
// `find_lse_remainders` walks the scores in the same way, before the backward. It seldom has work, so it also
// serves Hopper.
#pragma once

#include "arch/sm80/mma.cuh"
#include "flash/score_sums.cuh"

namespace foveal::portable {

using ScoreSumParams = foveal::ScoreSumParams<HeadTensor>;

/// Adds Q Kᵀ and dO Vᵀ, or their transposes.
template <class Element, bool kRowsAreKeys>
__device__ void multiply_tile(const ScoreSumParams& params, const score_grads::Place& at,
                              score_grads::Scores& products, score_grads::Scores& weight_grads) {
  struct Stage {
    Tile<kScoreGradRows, kScoreGradDepth> rows;
    Tile<kScoreGradColumns, kScoreGradDepth> columns;
  };
  static_assert(sizeof(Stage[kScoreGradStages]) == kScoreGradSharedBytes);
  const int first_steps = ceil_div(params.head_dim, kScoreGradDepth);
  const auto load = [&](int step, Stage& stage) {
    const bool is_first = step < first_steps;
    const auto rows_of = [&](const HeadTensor(&operands)[2], bool are_keys, int first) {
      const HeadTensor& tensor = is_first ? operands[0] : operands[1];
      const int head = are_keys ? at.head / params.heads_per_kv : at.head;
      return StridedRows{static_cast<const u16*>(tensor.data) + tensor.offset(at.batch, first, head),
                         tensor.token_stride,
                         (are_keys ? params.visible.keys : params.visible.queries) - first};
    };
    const int channel = (is_first ? step : step - first_steps) * kScoreGradDepth;
    const int channels = is_first ? params.head_dim : params.value_dim;
    stage.rows.template load<kScoreGradThreads>(rows_of(params.rows, kRowsAreKeys, at.row), channel,
                                                channels);
    stage.columns.template load<kScoreGradThreads>(rows_of(params.columns, !kRowsAreKeys, at.column), channel,
                                                   channels);
  };
  const auto add = [&](score_grads::Scores& sums, const Stage& stage) {
    add_product<Element, kScoreGradDepth>(sums, stage.rows.rows(warp_index() * kWarpRows),
                                          stage.columns.rows());
  };
  stream(shared_plan<Stage[kScoreGradStages]>(), first_steps + ceil_div(params.value_dim, kScoreGradDepth),
         load, [&](int step, const Stage& stage) {
           if (step < first_steps) {
             add(products, stage);
           } else {
             add(weight_grads, stage);
           }
         });
}

/// Calls `use(terms)` for each tile of a walk.
template <class Element, class Sums, class Use>
__device__ void for_each_tile(const ScoreSumParams& params, const typename Sums::Tiles& walk, Use use) {
  static_assert(Sums::kBlocks == 1);
  for (score_grads::Place at = walk.first; walk.seek(params, at); at.column += walk.kColumns) {
    const score_grads::QueryStats<Sums::kRowsAreKeys> stats(params, at);
    score_grads::Scores products = {};
    score_grads::Scores weight_grads = {};
    multiply_tile<Element, Sums::kRowsAreKeys>(params, at, products, weight_grads);
    use(typename Sums::Block{params, at, score_grads::seen_bits<Sums::kRowsAreKeys>(params, at), stats,
                             products, weight_grads});
  }
}

template <class Element, class Sums>
__global__ __launch_bounds__(kScoreGradThreads) void score_sums(
    const __grid_constant__ ScoreSumParams params) {
  const auto walk = Sums::walk(params, blockIdx.x);
  Sums sums;
  for_each_tile<Element, Sums>(params, walk, [&](const auto& terms) { sums.add(0, terms); });
  sums.write(params, walk.first);
}

__device__ inline auto& stats_of_query(const ScoreSumParams& params, const score_grads::Place& first,
                                       int query) {
  return score_grads::stats_of(params, first.batch, first.head, smaller(query, params.visible.queries - 1));
}

/// Whether any row of the walk that begins at `first` can have a remainder.
__device__ inline bool has_large_lse(const ScoreSumParams& params, const score_grads::Place& first) {
  return stats_of_query(params, first, first.row).has_large_lse ||
         stats_of_query(params, first, first.row + kQueryTileRows).has_large_lse;
}

template <class Element, class Rows>
__device__ void write_lse_remainders(const ScoreSumParams& params, const typename Rows::Tiles& walk) {
  using namespace score_grads;
  const int queries = params.visible.queries;
  const Place first = walk.first;
  float sums[2] = {};
  for_each_tile<Element, Rows>(params, walk, [&](const auto& terms) {
    terms.for_each_pair([&](int i, const auto&, float weight, float) { sums[Scores::half_of(i)] += weight; });
  });
  __syncthreads();  // The block has read its remainders for the last time.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float log_sum = logf(lanes_sum<4>(sums[half]));
    const int query = first.row + own_row() + 8 * half;
    if (query >= queries || lane_index() % 4 != 0) continue;
    // More than rounding explains is no error: a sink, or the keys of another call, have the rest.
    const auto& stats = stats_of_query(params, first, query);
    const float lse = stats.lse[query % kQueryTileRows];
    if (stats.has_large_lse && is_finite(lse) && is_finite(log_sum) &&
        fabsf(log_sum) <= fabsf(lse) * 0x1p-23f)
      params.variant
          .lse_remainders[(i64{first.batch} * params.variant.heads + first.head) * queries + query] =
          log_sum * kLog2E;
  }
}

/// Finds `VariantInputs::lse_remainders`, which are 0 at first, from each row's sum of P. `Rows` is a
/// SumPolicy whose rows are queries.
template <class Element, class Rows>
__global__ __launch_bounds__(kScoreGradThreads,
                             1) void find_lse_remainders(const __grid_constant__ ScoreSumParams params) {
  // Few calls have any, so the threads first look at the block's items side by side.
  const u32 items = params.items;
  bool has_any = false;
  for (u32 item = blockIdx.x + threadIdx.x * gridDim.x; item < items; item += kScoreGradThreads * gridDim.x)
    has_any |= has_large_lse(params, Rows::walk(params, item).first);
  if (!__syncthreads_or(has_any)) return;

  for (u32 item = blockIdx.x; item < items; item += gridDim.x) {
    const auto walk = Rows::walk(params, item);
    if (has_large_lse(params, walk.first)) write_lse_remainders<Element, Rows>(params, walk);
  }
}

}  // namespace foveal::portable
