// The scorer of the latent attention backward. Its accumulators have a row for each key, so Pᵀ and dSᵀ go
// from its registers straight into dKV = dSᵀ Q + Pᵀ dO.
//
// It takes a step for each panel of dKV, and spreads the product for the next tile's S and dP over the later
// steps. That keeps the tensor cores busy while it rounds a panel and passes it on.
#pragma once

#include "mla/hopper/backward_item.cuh"
#include "mla/hopper/backward_plan.cuh"

namespace foveal::hopper::mla_backward_roles {

template <class Traits, class Item, bool kFixedPoint, bool kPaired>
class Scorer {
 public:
  __device__ Scorer(const MlaBackwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared), passage_(shared.stages, shared.rings) {}

  __device__ __forceinline__ void run(const Item& item) {
    dq_.clear();
    if (item.used().count > 0) visit_keys(item.used().count);
    dq_.write(params_.dq, item, shared_.scales().unit);
  }

 private:
  using Element = typename Traits::Element;
  using OwnPart = QueryGradients<Traits, kParts - 1>;
  static constexpr int kSteps = Traits::kKeyPanels;
  /// Depths count 16 columns. The product for S and dP together has the second.
  static constexpr int kKeyDepth = ceil_div(Traits::kKeyDim, 16);
  static constexpr int kValueDepth = smaller(4 * Traits::kValuePanels, kKeyDepth);
  /// Before it, the next keys are still on their way.
  static constexpr int kFirstScoringStep = (kSteps + 1) / 4;

  static constexpr int depth_before(int step) {
    return larger(step - kFirstScoringStep, 0) * kValueDepth / (kSteps - kFirstScoringStep);
  }
  static_assert(depth_before(1) <= 4 * part_begin<Traits>(1) &&
                    (kSteps == 1 || depth_before(2) <= 4 * part_begin<Traits>(2)),
                "The summer loads part p of the keys only after it has had p panels.");

  __device__ __forceinline__ void visit_keys(int keys) {
    shared_.q_filled.wait(0);
    shared_.dout_filled.wait(0);
    start_scores<0, kValueDepth>(0);
    const u32 last = (keys - 1) / u32{kMlaKeys};
    for (u32 tile = 0;; ++tile) {
      start_last_scores(tile);
      shared_.tile_described.wait(tile);
      read_factors();
      wait_products<0>(scores_);
      make_operands(keys - tile * kMlaKeys);
      pass_gradients(tile);
      if (tile == last) break;
      take_steps<true>(tile);
    }
    take_steps<false>(last);
  }

  template <int kBegin, int kEnd, int kPart = 0>
  __device__ void await_keys(u32 tile) {
    constexpr int kFirst = 4 * part_begin<Traits>(kPart);
    if constexpr (kBegin <= kFirst && kFirst < kEnd) {
      shared_.kv_filled[kPart].wait(tile);
      fence_shared_for_async();
    }
    if constexpr (kPart + 1 < kParts) await_keys<kBegin, kEnd, kPart + 1>(tile);
  }

  /// [Sᵀ, dPᵀ] += K [Q; dO]ᵀ between two depths, or with a narrower `kWidth` only Sᵀ += K Qᵀ.
  template <int kBegin, int kEnd, int kWidth = 2 * kMlaHeads>
  __device__ void start_scores(u32 tile) {
    if constexpr (kBegin < kEnd) {
      const Operands<Traits> operands(shared_, tile);
      await_keys<kBegin, kEnd>(tile);
      open_product();
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i) {
        Wgmma<kWidth>::template from_shared<Element, false, false>(
            scores_.values, operands.template kv<false>(16 * i).start,
            operands.template q<false>(16 * i).start, i > 0);
      }
      commit_product();
    }
  }

  /// The columns that are no values.
  __device__ void start_last_scores(u32 tile) {
    // Only products of one shape may follow one another into an accumulator.
    if constexpr (kValueDepth < kKeyDepth) wait_products<0>(scores_);
    start_scores<kValueDepth, kKeyDepth, kMlaHeads>(tile);
  }

  __device__ void read_factors() {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      factors_[half] =
          kFixedPoint ? shared_.factors[fragment_row(thread_index_anew()) + 8 * half] : shared_.scales().dkv;
  }

  /// P = exp(S - LSE), times 2 to the power of `lift`, and dS = P (dP - delta), with the softmax's scale.
  __device__ void make_operands(int keys_left) {
    const float scale = params_.forward.scale;
    const float lift = shared_.scales().lift;
    const u32 thread = thread_index_anew();
    const int key = fragment_row(thread);
    u32 viewers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      viewers[half] = Item::kIsGroup ? shared_.viewers[key + 8 * half] : key + 8 * half < keys_left;
#pragma unroll
    for (int row = 0; row < kMlaHeads; row += 8) {
      const RowPair rows = shared_.row_pairs[row / 2 + thread % 4];
      const u32 viewer = Item::kIsGroup ? 1 << (row >> params_.groups.rows_log2) : 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float exponent = viewers[half] & viewer ? lift : -kInfinity;
        float weights[2], gradients[2];
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const int i = row / 2 + 2 * half + odd;
          weights[odd] = fast_exp2(fmaf(log_weight(scores_[i], scale, rows.lse[odd]), kLog2E, exponent));
          // What is subnormal in fp16 is rounded at once, as in the pass that bounds dKV.
          if constexpr (kHasNarrowRange<Element>) weights[odd] = __fadd_rn(weights[odd], 0.5f) - 0.5f;
          gradients[odd] = weights[odd] * ((scores_[kMlaHeads / 2 + i] - rows.delta[odd]) * scale);
        }
        weights_.pairs[row / 4 + half] = Element::pack(weights[0], weights[1]);
        gradients_.pairs[row / 4 + half] = Element::pack(gradients[0], gradients[1]);
      }
    }
  }

  __device__ void pass_gradients(u32 tile) {
    passage_.await_room(first_message<Traits>(tile));
    anew(shared_.gradients(tile)).write(gradients_, 0);
    fence_shared_for_async();
    passage_.pass(first_message<Traits>(tile));
    named_arrive(kGradientsWritten, kTwoWarpgroups);
  }

  template <int kColumn>
  __device__ void start_panel(Accumulator<kPanelColumns>& sums, Operands<Traits> operands) {
    const auto start_term = [&](const Fragment<kMlaHeads>& left, auto right, Sum sum) {
#pragma unroll
      for (int i = 0; i < kMlaHeads / 16; ++i) {
        Wgmma<kPanelColumns>::template from_registers<Element, true>(
            sums.values, left.pairs + 4 * i, right.descriptor(i), i > 0 || sum == Sum::kAdd);
      }
    };
    pin(gradients_);
    if constexpr (kColumn < Traits::kValueDim) pin(weights_);
    open_product();
    start_term(gradients_, operands.template q<true>(kColumn), Sum::kReplace);
    if constexpr (kColumn < Traits::kValueDim) start_term(weights_, operands.dout(kColumn), Sum::kAdd);
    commit_product();
  }

  template <bool kHasNext, int kStep = 0>
  __device__ __forceinline__ void take_steps(u32 tile) {
    constexpr int kBegin = kHasNext ? depth_before(kStep) : 0;
    constexpr int kEnd = kHasNext ? depth_before(kStep + 1) : 0;
    constexpr bool kStartsOwnPart = OwnPart::kExists && kStep == 0;
    const u32 message = first_message<Traits>(tile) + 1 + kStep;

    Accumulator<kPanelColumns> sums;
    start_panel<kStep * kPanelColumns>(sums, {shared_, tile});
    if constexpr (kStartsOwnPart) {
      named_sync(kAmongScorer, kWarpgroupThreads);
      dq_.start({shared_, tile});
    }
    if constexpr (OwnPart::kExists && kStep == 1) {
      wait_products<1>();
      named_arrive(kGradientsUsed, kTwoWarpgroups);
    }
    start_scores<kBegin, kEnd>(tile + 1);
    passage_.await_room(message);
    wait_products<kStartsOwnPart + (kBegin < kEnd)>(sums);
    if constexpr (kFixedPoint || kHasNarrowRange<Element>) sums.scale_rows(factors_);
    passage_.put(message, to_fragment<Element>(sums));
    if constexpr (kStep + 1 < kSteps) take_steps<kHasNext, kStep + 1>(tile);
  }

  const MlaBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const PassageOf<kFixedPoint, kPaired> passage_;
  Accumulator<2 * kMlaHeads> scores_;  // Sᵀ and then dPᵀ
  Fragment<kMlaHeads> weights_;
  Fragment<kMlaHeads> gradients_;
  float factors_[2];  // on the thread's two rows of dKV, before they are rounded
  OwnPart dq_;
};

}  // namespace foveal::hopper::mla_backward_roles
