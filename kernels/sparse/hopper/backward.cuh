// The key-major backward. Two warpgroups hold dK and dV of 64 keys each, while a third streams the rows of
// the visits past them. Each visit's part of dQ is written out, for `merge_query_grads` to sum.
//
// dQ needs both warpgroups' dS, and so comes a step late, which lets one barrier serve for that and for the
// copies. One warpgroup begins a step with it and the other ends with it, so that they use the tensor cores
// at different times.
#pragma once

#include "sparse/hopper/block_rows.cuh"
#include "sparse/prepare.cuh"

namespace foveal::sparse {

template <class Element, BlockPlan kPlan>
class BlockBackward {
  static constexpr int kRows = kPlan.kStepRows;
  static constexpr int kStages = kPlan.kStages;
  static constexpr int kLoaderThreads = 32 * kLoaderWarps;

  struct Stage {
    hopper::Tile<kRows, kPlan.key_dim> q;
    hopper::Tile<kRows, kPlan.value_dim> dout;
  };
  struct RowTerms {
    float lse[kRows];
    float delta[kRows];
    float keys[kRows];   // how many it sees
    int partial[kRows];  // or -1 if there is no such row
  };
  struct Shared {
    BlockTiles<kPlan> block;
    Stage stages[kStages];
    hopper::Tile<kTileKeys, kRows> score_grads[2];
    RowTerms terms[kStages + 1];  // dQ needs them a step longer
    HeldItem item;
  };
  static_assert(sizeof(Shared) == kPlan.backward_bytes());

 public:
  __device__ explicit BlockBackward(const BlockParams<BackwardParams>& params)
      : params_(params), call_(params.call.forward), shared_(shared_plan<Shared>()), item_(shared_.item) {}

  __device__ void load() const {
    while (item_.take_next(call_, params_.index, 1)) {
      const int steps = count_steps();
#pragma unroll 1
      for (int step = 0; step < steps + kStages - 1; ++step) {
        if (step >= kStages - 1) {
          wait_copies<kStages - 2>();
          begin_step();
        }
        if (step < steps) load_rows(step);
        commit_copies();
      }
      begin_step();
    }
  }

  __device__ void compute() const {
    const bool begins_with_dq = warpgroup_index() != 0;
    while (item_.take_next(call_, params_.index, 1)) {
      const Lifts<Element> lifts(params_.call, item_.kv_head);
      const int steps = count_steps();
      shared_.block.load(call_, item_);
      commit_copies();
      Accumulator<kPlan.key_dim> dk;
      Accumulator<kPlan.value_dim> dv;
      dk.clear();
      dv.clear();
      wait_copies();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        begin_step();
        if (step > 0 && begins_with_dq) write_dq(step - 1);
        add_rows(step, lifts, dk, dv);
        if (step > 0 && !begins_with_dq) write_dq(step - 1);
      }
      begin_step();
      write_dq(steps - 1);
      item_.in_turn(params_.index, [&] {
        item_.add_rows(dk, lifts.unit(call_.scale), params_.call.dk, call_.kv_heads, call_.key_dim);
        item_.add_rows(dv, 1.f / lifts.kProbabilities, params_.call.dv, call_.kv_heads, call_.value_dim);
      });
    }
  }

 private:
  __device__ int count_steps() const { return uniform(ceil_div(item_.count * call_.group, kRows)); }
  __device__ RowTerms& terms_of(u32 step) const { return shared_.terms[step % (kStages + 1)]; }

  static __device__ void begin_step() {
    hopper::fence_shared_for_async();
    meet_in_cta();
  }

  __device__ void load_rows(u32 step) const {
    const u32 thread = threadIdx.x % kLoaderThreads;
    Stage& stage = shared_.stages[step % kStages];
#pragma unroll 1
    for (int row = thread / 8; row < kRows; row += kLoaderThreads / 8) {
      const VisitRow from(call_, item_, step * kRows + row);
      copy_row(stage.q, row, call_.q.row(from.query, from.head), from.exists, call_.key_dim);
      copy_row(stage.dout, row, params_.call.dout.row(from.query, from.head), from.exists, call_.value_dim);
    }
    if (thread >= kRows) return;
    RowTerms& terms = terms_of(step);
    const VisitRow own(call_, item_, step * kRows + thread);
    copy_word(shared_address(terms.lse + thread), call_.lse + call_.row(own.query, own.head), own.exists);
    copy_word(shared_address(terms.delta + thread), params_.call.delta + call_.row(own.query, own.head),
              own.exists);
    terms.keys[thread] = own.exists ? own.keys(item_) : 0;
    terms.partial[thread] = own.exists ? own.partial(call_, item_) : -1;
  }

  __device__ void add_rows(u32 step, Lifts<Element> lifts, Accumulator<kPlan.key_dim>& dk,
                           Accumulator<kPlan.value_dim>& dv) const {
    using hopper::Sum;
    const Stage& stage = shared_.stages[step % kStages];
    const RowTerms& terms = terms_of(step);
    const int own_keys = warpgroup_index() * hopper::kWarpgroupRows;
    Accumulator<kRows> weights;
    Accumulator<kRows> grads;
    hopper::start_product<Element, kPlan.key_dim>(weights, shared_.block.keys.rows(own_keys), stage.q.rows(),
                                                  Sum::kReplace);
    hopper::start_product<Element, kPlan.value_dim>(grads, shared_.block.values.rows(own_keys),
                                                    stage.dout.rows(), Sum::kReplace);
    const float fewest_keys = fminf(terms.keys[lane_index()], terms.keys[lane_index() + 32]);
    const bool hides_keys = __any_sync(kAllLanes, fewest_keys < own_keys + hopper::kWarpgroupRows);
    hopper::wait_products<1>(weights);

    const auto of_column = [](const float* values, int i) {
      const float2 pair = *reinterpret_cast<const float2*>(values + fragment_column() + i / 4 * 8);
      return i % 2 ? pair.y : pair.x;
    };
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i)
      weights[i] = probability(weights[i], call_.scale, of_column(terms.lse, i));
    if (hides_keys) {
      const float key = own_keys + fragment_row(thread_index_anew());
#pragma unroll
      for (int i = 0; i < weights.kSize; ++i)
        weights[i] = key + 8 * weights.half_of(i) < of_column(terms.keys, i) ? weights[i] : 0.f;
    }
    hopper::wait_products<0>(grads);
#pragma unroll
    for (int i = 0; i < grads.kSize; ++i) {
      grads[i] = weights[i] * (grads[i] - of_column(terms.delta, i)) * lifts.score_grads;
      weights[i] *= lifts.kProbabilities;
    }
    Fragment<kRows> rounded_weights = to_fragment<Element>(weights);
    Fragment<kRows> rounded_grads = to_fragment<Element>(grads);
    shared_.score_grads[step % 2].write(rounded_grads, own_keys);
    hopper::start_product<Element, kRows>(dv, rounded_weights, stage.dout.columns(), Sum::kAdd);
    hopper::start_product<Element, kRows>(dk, rounded_grads, stage.q.columns(), Sum::kAdd);
    hopper::wait_products<0>(dk, dv, rounded_weights, rounded_grads);
  }

  // Each warpgroup takes half of the columns. Parts of dQ may lie outside the range of fp16, so there they
  // stay in fp32.
  __device__ void write_dq(u32 step) const {
    constexpr int kOwnColumns = kPlan.key_dim / 2;
    const int own_column = warpgroup_index() * kOwnColumns;
    Accumulator<kOwnColumns> dq;
    hopper::start_product<Element, kTileKeys>(dq, shared_.score_grads[step % 2].columns(),
                                              shared_.block.keys.columns_from(own_column),
                                              hopper::Sum::kReplace);
    const int* partials = terms_of(step).partial + fragment_row(thread_index_anew());
    const int rows[] = {partials[0], partials[8]};
    hopper::wait_products<0>(dq);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 element = i64{rows[half]} * kPlan.key_dim + own_column;
      if (rows[half] >= 0)
        store_partial<Element, kHasNarrowRange<Element>>(dq, half, 1.f, params_.partials, element);
    }
  }

  const BlockParams<BackwardParams>& params_;
  const ForwardParams& call_;
  Shared& shared_;
  HeldItem& item_;
};

template <class Element, BlockPlan kPlan>
__global__ __launch_bounds__(kItemThreads + 32 * kLoaderWarps, 1) void block_backward(
    const __grid_constant__ BlockParams<BackwardParams> params) {
  const BlockBackward<Element, kPlan> backward(params);
  if (warp_index() >= kItemThreads / 32) {
    hopper::shrink_registers<40>();
    backward.load();
  } else {
    hopper::grow_registers<232>();
    backward.compute();
  }
}

}  // namespace foveal::sparse
