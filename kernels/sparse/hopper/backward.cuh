// The key-major backward. Each warpgroup holds dK and dV of 64 keys, while the rows of the visits stream
// past. Each visit's part of dQ is written out, for `merge_query_grads` to sum.
//
// dQ needs both warpgroups' dS, and so comes a step late, which lets one barrier serve for that and for the
// copies. One warpgroup begins a step with it and the other ends with it, so that they use the tensor cores
// at different times.
#pragma once

#include "sparse/hopper/block_rows.cuh"
#include "sparse/prepare.cuh"

namespace foveal::sparse {

template <class Element, BlockPlan kPlan>
__global__ __launch_bounds__(kItemThreads, 1) void block_backward(
    const __grid_constant__ BlockParams<BackwardParams> params) {
  using hopper::Sum;
  constexpr int kRows = kPlan.kStepRows;
  constexpr int kStages = kPlan.kStages;
  constexpr int kOwnColumns = kPlan.key_dim / 2;
  struct Stage {
    hopper::Tile<kRows, kPlan.key_dim> q;
    hopper::Tile<kRows, kPlan.value_dim> dout;
  };
  struct RowTerms {
    float lse[kRows];
    float delta[kRows];
    float keys[kRows];  // how many it sees
  };
  struct Shared {
    BlockTiles<kPlan> block;
    Stage stages[kStages];
    hopper::Tile<kTileKeys, kRows> score_grads[2];
    RowTerms terms[kStages];
    HeldItem item;
  };
  static_assert(sizeof(Shared) == kPlan.backward_bytes());
  Shared& shared = shared_plan<Shared>();
  const BackwardParams& backward = params.call;
  const ForwardParams& call = backward.forward;
  HeldItem& item = shared.item;
  const int own_keys = warpgroup_index() * hopper::kWarpgroupRows;
  const int own_column = warpgroup_index() * kOwnColumns;

  const auto load = [&](int step) {
    const u32 thread = thread_index_anew();
    Stage& stage = shared.stages[step % kStages];
    RowTerms& terms = shared.terms[step % kStages];
#pragma unroll
    for (int first = 0; first < kRows; first += kItemThreads / 8) {
      const int row = first + thread / 8;
      const VisitRow from(call, item, step * kRows + row);
      copy_row(stage.q, row, call.q.row(from.query, from.head), from.exists, call.key_dim);
      copy_row(stage.dout, row, backward.dout.row(from.query, from.head), from.exists, call.value_dim);
      if (thread % 8 < 2) {
        const float* term = (thread % 8 == 0 ? call.lse : backward.delta) + call.row(from.query, from.head);
        copy_word(shared_address(thread % 8 == 0 ? terms.lse : terms.delta) + 4 * row, term, from.exists);
        if (thread % 8 == 0) terms.keys[row] = from.exists ? from.keys(item) : 0;
      }
    }
    commit_copies();
  };

  // Parts of dQ may lie outside the range of fp16, so there they stay in fp32.
  const auto make_dq = [&](int step) {
    Accumulator<kOwnColumns> dq;
    hopper::start_product<Element, kTileKeys>(dq, shared.score_grads[step & 1].columns(),
                                              shared.block.keys.columns_from(own_column), Sum::kReplace);
    hopper::wait_products<0>(dq);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const VisitRow row(call, item, step * kRows + fragment_row(thread_index_anew()) + 8 * half);
      const i64 element = row.partial(call, item) * kPlan.key_dim + own_column;
      if (row.exists)
        store_partial<Element, kHasNarrowRange<Element>>(dq, half, 1.f, params.partials, element);
    }
  };

  while (item.take_next(call, params.index, 1)) {
    const Lifts<Element> lifts(backward, item.kv_head);
    const int steps = uniform(ceil_div(item.count * call.group, kRows));
    shared.block.load(call, item);
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) load(step);
    Accumulator<kPlan.key_dim> dk;
    Accumulator<kPlan.value_dim> dv;
    dk.clear();
    dv.clear();

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[step % kStages];
      const RowTerms& terms = shared.terms[step % kStages];
      wait_copies<kStages - 2>();
      hopper::fence_shared_for_async();
      __syncthreads();

      Accumulator<kRows> weights;
      Accumulator<kRows> grads;
      const bool begins_with_dq = own_keys != 0;
      if (begins_with_dq) {
        load(step + kStages - 1);
        if (step > 0) make_dq(step - 1);
      }
      hopper::start_product<Element, kPlan.key_dim>(weights, shared.block.keys.rows(own_keys), stage.q.rows(),
                                                    Sum::kReplace);
      hopper::start_product<Element, kPlan.value_dim>(grads, shared.block.values.rows(own_keys),
                                                      stage.dout.rows(), Sum::kReplace);
      hopper::wait_products<1>(weights);

      const auto of_column = [](const float* values, int i) {
        const float2 pair = *reinterpret_cast<const float2*>(values + fragment_column() + i / 4 * 8);
        return i % 2 ? pair.y : pair.x;
      };
      const float key = own_keys + fragment_row();
#pragma unroll
      for (int i = 0; i < weights.kSize; ++i) {
        const float weight = probability(weights[i], call.scale, of_column(terms.lse, i));
        weights[i] = key + 8 * weights.half_of(i) < of_column(terms.keys, i) ? weight : 0.f;
      }
      hopper::wait_products<0>(grads);
#pragma unroll
      for (int i = 0; i < grads.kSize; ++i) {
        grads[i] = weights[i] * (grads[i] - of_column(terms.delta, i)) * lifts.score_grads;
        weights[i] *= lifts.kProbabilities;
      }
      Fragment<kRows> rounded_weights = to_fragment<Element>(weights);
      Fragment<kRows> rounded_grads = to_fragment<Element>(grads);
      hopper::start_product<Element, kRows>(dv, rounded_weights, stage.dout.columns(), Sum::kAdd);
      hopper::start_product<Element, kRows>(dk, rounded_grads, stage.q.columns(), Sum::kAdd);
      shared.score_grads[step & 1].write(rounded_grads, own_keys);
      hopper::wait_products<0>(dk, dv, rounded_weights, rounded_grads);
      if (!begins_with_dq) {
        if (step > 0) make_dq(step - 1);
        load(step + kStages - 1);
      }
    }

    wait_copies();
    hopper::fence_shared_for_async();
    __syncthreads();
    make_dq(steps - 1);
    item.in_turn(params.index, [&] {
      item.add_rows(dk, lifts.unit(call.scale), backward.dk, call.kv_heads, call.key_dim);
      item.add_rows(dv, 1.f / lifts.kProbabilities, backward.dv, call.kv_heads, call.value_dim);
    });
  }
}

}  // namespace foveal::sparse
