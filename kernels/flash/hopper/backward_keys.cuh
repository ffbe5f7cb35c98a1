// The warpgroups of the flash attention backward that own 64 keys each, and make dS, dK and dV.
#pragma once

#include "flash/hopper/backward_shared.cuh"

namespace foveal::hopper::backward {

template <class Traits>
class KeyGradMaker {
 public:
  __device__ KeyGradMaker(const FlashBackwardParams& params, SharedPlan<Traits>& shared, int warpgroup)
      : params_(params), shared_(shared), first_key_(warpgroup * kWarpgroupRows) {}

  __device__ void run() {
    for (u32 item = 0;; ++item) {
      const Work<Traits>& work = shared_.work.receive(item);
      const int turns = uniform(work.turns);
      if (turns < 0) return;
      const int visits = uniform(work.walk.visits);
      const auto [own, full] = own_steps(work, visits);
      if constexpr (Traits::kMakesDkDq) dk_.clear();
      if constexpr (Traits::kMakesDv) dv_.clear();
      lifts_weights_ = work.lifts_weights();
      take_keys(item);

      const int steps = visits * Traits::kSteps;
      int step = uniform(work.first_visit) * Traits::kSteps;
#pragma unroll 1
      for (int left = turns * Traits::kSteps; left > 0; --left) {
        if (own.contains(step)) {
          run_step(work, !full.contains(step));
        } else {
          sit_out();
        }
        if (++step == steps) step = 0;
      }
      if constexpr (Traits::kOverlapsSteps) end_step<0>();

      shared_.k_ring.release(item);
      if constexpr (Traits::kMakesDkDq) shared_.v_ring.release(item);
      if (join_parts(work.part)) {
        if constexpr (Traits::kMakesDkDq) work.write_dk(params_, dk_, own_key());
        if constexpr (Traits::kMakesDv) work.write_dv(params_, dv_, own_key());
      }
      shared_.work.release(item);
    }
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kStepRows>;

  // Where the score policy or dP has needed the registers.
  static constexpr bool kReadsLseLate = Traits::Score::kUnscales || Traits::kHasEarlyRing;

  /// Under a listed mask, each step's note tells whether it is full.
  __device__ StepsOfKeys own_steps(const Work<Traits>& work, int visits) const {
    if constexpr (Traits::Mask::kIsListed) {
      return {{0, visits * Traits::kSteps}, {}};
    } else {
      return work.walk.template steps_of<kWarpgroupRows>(params_.band, uniform(work.diagonal) + first_key_,
                                                         uniform(work.real_key_rows) - first_key_,
                                                         params_.heads_per_item * Traits::kSteps);
    }
  }

  /// Returns whether this warp has the totals of dK and dV.
  __device__ bool join_parts(const KeyGradPart& part) {
    if constexpr (!Traits::kMakesDv) {
      return part.join(params_.parts, dk_);
    } else if constexpr (!Traits::kMakesDkDq) {
      return part.join(params_.parts, dv_);
    } else {
      return part.join(params_.parts, dk_, dv_);
    }
  }

  __device__ void take_keys(u32 item) {
    shared_.k_ring.wait_filled(item);
    if constexpr (Traits::kMakesDkDq) shared_.v_ring.wait_filled(item);
    if constexpr (Traits::kKeysInRegisters) shared_.k.read(keys_, first_key_);
    if constexpr (Traits::kValuesInRegisters) shared_.v.read(values_, first_key_);
  }

  __device__ void run_step(const Work<Traits>& work, bool is_masked) {
    const u32 stage = shared_.query_ring.stage(use_);
    const u32 visit = use_ / Traits::kSteps;
    const int row = use_ % Traits::kSteps * Traits::kStepRows;
    const QueryTileStats& stats = shared_.stats[visit % Traits::kVisitsInFlight];
    Scores weights;  // S, then P
    Scores grads;    // dP - delta, then dS
    if constexpr (Traits::kHasEarlyRing) {
      shared_.early_ring.wait_filled(use_);
      start_weight_grads(grads, stage, Sum::kReplace);
      wait_products<0>(grads);
      shared_.early_ring.release(use_);
    }
    shared_.query_ring.wait_filled(use_);
    if constexpr (Traits::kHasEarlyRing) {
      grads.add_columns(stats.minus_delta + row);
      pin(grads);
    }

    // Statistics are read before a product starts, since it will keep shared memory busy.
    const bool has_large_lse = uniform(stats.has_large_lse);
    const StepNote note = Traits::kTakesNotes ? shared_.notes[stage] : StepNote{};
    const bool has_bits = Traits::Mask::kIsListed ? uniform(note.has_bits) : Traits::Mask::kHasBits;
    if constexpr (Traits::Mask::kIsListed) is_masked = uniform(note.is_cut);
    if constexpr (Traits::Score::kUnscales)
      is_masked |= work.has_stray_queries(params_, uniform(stats.first_row) + row);
    ColumnValues<Traits::kStepRows, /*kIsHeld=*/!Traits::kHasEarlyRing> lse;
    if constexpr (!kReadsLseLate) lse.read(stats.lse + row);
    const float lse_shift = work.lse_shift(has_large_lse);
    u32 selected[Traits::kStepRows / 32] = {};
    if constexpr (Traits::Mask::kHasBits) {
#pragma unroll
      for (int part = 0; part < Traits::kStepRows / 32; ++part) {
        selected[part] = shared_.selected[stage][part][thread_index_anew() % (2 * kWarpgroupThreads)];
      }
    }
    Fragment<Traits::kStepRows> bias;
    if constexpr (Traits::Score::kStagesBias)
      shared_.bias[stage].read_transposed(bias, first_key_ / kPanelColumns);
    if constexpr (Traits::kStartsBoth) grads.fill_columns(stats.minus_delta + row);
    start_scores(weights, stage);
    if constexpr (Traits::kStartsBoth) start_weight_grads(grads, stage);
    if constexpr (Traits::kOverlapsSteps) end_step<1 + Traits::kStartsBoth>();
    if constexpr (kHasNarrowRange<Element> && !kReadsLseLate) lse.subtract(lse_shift);
    typename Work<Traits>::Kept kept;
    if constexpr (Traits::Score::kDrops)
      kept = work.kept_weights(params_, note.head, own_key(), stats.first_row + row);
    wait_products<Traits::kStartsBoth>(weights);

    Scores slopes;  // of the score policy
    if constexpr (Traits::Score::kStagesBias) {
      work.shape(weights, slopes, params_, stats.head_value, note.head, own_key(), stats.first_row + row,
                 bias);
    } else if constexpr (!Traits::Score::kIsPlain) {
      work.shape(weights, slopes, params_, stats.head_value, note.head, own_key(), stats.first_row + row);
    }
    if constexpr (kReadsLseLate) {
      pin(weights);
      lse.read(stats.lse + row);
      if constexpr (kHasNarrowRange<Element>) lse.subtract(lse_shift);
    }
    work.to_exponents(weights, params_, lse, has_large_lse, note.head, own_key(), stats.first_row + row);
    if (has_bits) mask_unselected(weights, [&](int i) { return selected[i / 16] >> i % 16 & 1; });
    if (is_masked) work.mask(weights, params_, own_key(), stats.first_row + row);
    if constexpr (Traits::kMakesDkDq && !Traits::kStartsBoth && !Traits::kHasEarlyRing) {
      grads.fill_columns(stats.minus_delta + row);
      start_weight_grads(grads, stage);
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) weights[i] = fast_exp2(weights[i]);  // P = exp(S - LSE)

    if constexpr (Traits::kMakesDkDq) {
      // With room for the rounded P beside P and dP, dV runs under the making of dS. Otherwise it follows dK.
      constexpr bool kDvFirst = Traits::kMakesDv && Traits::kStartsBoth;
      Fragment<Traits::kStepRows> p;
      if constexpr (kDvFirst) {
        p = work.round_weights(weights, lifts_weights_, kept);
        pin(p);
      } else {
        pin(weights);
      }
      // This wait also keeps ptxas from hoisting what follows above the exponentials.
      shared_.score_grad_ring.wait_free(visit);
      if constexpr (kDvFirst) start_adding(dv_, p, shared_.dout[stage]);  // dV += Pᵀ dO
      wait_products<kDvFirst>(grads);
      if constexpr (Traits::Score::kDrops) drop(grads, kept, stats.minus_delta + row);
        // dS = P (dP - delta), from the unrounded P: the rounded one would add a fifth to the error of dQ and
        // dK.
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) grads[i] *= work.times_slope(weights[i], slopes[i]);

      Fragment<Traits::kStepRows> ds = to_fragment<Element>(grads);
      shared_.score_grads[shared_.score_grad_ring.stage(visit)].write(ds, first_key_, row);
      start_adding(dk_, ds, shared_.q[stage]);  // dK += dSᵀ Q
      if constexpr (Traits::kMakesDv && !kDvFirst) {
        p = work.round_weights(weights, lifts_weights_, kept);
        start_adding(dv_, p, shared_.dout[stage]);
      }
      if (row + Traits::kStepRows == kQueryTileRows) hand_over_score_grads(visit);
      if constexpr (Traits::kOverlapsSteps) {
        wait_products<1>();
        is_in_step_ = true;
        ++use_;
        return;
      }
      wait_products<0>(dk_);
      if constexpr (Traits::kMakesDv) pin(dv_);
    } else {
      Fragment<Traits::kStepRows> p = work.round_weights(weights, lifts_weights_, kept);
      start_adding(dv_, p, shared_.dout[stage]);
      wait_products<0>(dv_);
    }
    shared_.query_ring.release(use_++);
  }

  /// Waits for the last GEMM of the step before, and frees its queries.
  template <int kPending>
  __device__ void end_step() {
    wait_products<kPending>();
    if constexpr (kPending == 0) pin(dk_), pin(dv_);
    if (is_in_step_) shared_.query_ring.release(use_ - 1);
    is_in_step_ = false;
  }

  /// Takes dP out of dP - delta where the weight was dropped.
  static __device__ void drop(Scores& grads, auto kept, const float* minus_delta) {
    Scores without;
    without.fill_columns(minus_delta);
    kept.merge(grads, without);
  }

  /// Starts Sᵀ = K Qᵀ.
  __device__ void start_scores(Scores& scores, u32 stage) {
    start_against<Traits::kKeysInRegisters>(scores, keys_, shared_.k, shared_.q[stage], Sum::kReplace);
  }

  /// Starts dPᵀ = V dOᵀ.
  __device__ void start_weight_grads(Scores& grads, u32 stage, Sum sum = Sum::kAdd) {
    start_against<Traits::kValuesInRegisters>(grads, values_, shared_.v, shared_.dout[stage], sum);
  }

  /// A step of a visit whose queries see none of this warpgroup's keys.
  __device__ void sit_out() {
    if constexpr (Traits::kOverlapsSteps) end_step<0>();
    if (Traits::kMakesDkDq && use_ % Traits::kSteps == 0) {
      const u32 visit = use_ / Traits::kSteps;
      shared_.score_grad_ring.wait_free(visit);
      auto& tile = shared_.score_grads[shared_.score_grad_ring.stage(visit)];
      uint4* own_rows = reinterpret_cast<uint4*>(tile.bytes + tile_bytes(first_key_, kQueryTileRows));
      for (u32 i = thread_index_anew() % kWarpgroupThreads; i < tile.kBytes / 2 / sizeof(uint4);
           i += kWarpgroupThreads) {
        own_rows[i] = {};
      }
      hand_over_score_grads(visit);
    }
    if constexpr (Traits::kHasEarlyRing) {
      shared_.early_ring.wait_filled(use_);
      shared_.early_ring.release(use_);
    }
    shared_.query_ring.wait_filled(use_);
    shared_.query_ring.release(use_++);
  }

  __device__ void hand_over_score_grads(u32 visit) {
    fence_shared_for_async();
    __syncwarp();
    shared_.score_grad_ring.filled(visit).arrive_as_warp();
  }

  /// Starts the product of this warpgroup's keys or values with a step's Qᵀ or dOᵀ.
  template <bool kIsHeld, int kDepth, class Keys, class Queries>
  __device__ void start_against(Scores& product, Fragment<kDepth>& held, const Keys& keys,
                                const Queries& queries, Sum sum) const {
    if constexpr (kIsHeld) {
      start_product<Element, kDepth>(product, held, queries.rows(), sum);
    } else {
      start_product<Element, kDepth>(product, keys.rows(first_key_), queries.rows(), sum);
    }
  }

  /// Starts `sums` += `weights` `queries`.
  template <int kWidth, class Queries>
  static __device__ void start_adding(Accumulator<kWidth>& sums, Fragment<Traits::kStepRows>& weights,
                                      const Queries& queries) {
    // One instruction must fit in the 128 registers that a thread is launched with.
    if constexpr (kWidth <= 192) {
      start_product<Element, Traits::kStepRows>(sums, weights, queries.columns(), Sum::kAdd);
    } else {
      start_split_product<Element, 128>(sums, weights, queries.columns(), queries.columns(2));
    }
  }

  __device__ int own_key() const { return first_key_ + fragment_row(thread_index_anew()); }

  const FlashBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const int first_key_;
  bool lifts_weights_;
  bool is_in_step_ = false;  // the last GEMM of a step still runs
  u32 use_ = 0;              // the steps so far, in all items

  Accumulator<Traits::kHeadDim> dk_;
  Accumulator<Traits::kValueDim> dv_;
  Fragment<Traits::kHeadDim> keys_;
  Fragment<Traits::kValueDim> values_;
};

}  // namespace foveal::hopper::backward
