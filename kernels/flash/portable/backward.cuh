// The flash attention backward.
//
// A block takes one tile of keys, 16 for each warp, and keeps their V, dK and dV in registers. It meets their
// queries in steps (steps.cuh), whose Q and dO arrive during the step before. A step leaves dSᵀ in
// shared memory, and the next makes its partial sum of dQ = dS K. Half of the warps do that first and half
// last, so that the additions to global memory of some run under the products of the others.
//
// Heads too wide for one warp's registers take two for each 16 keys: one holds K and makes P and dV, and the
// other holds V and makes dS and dK.
//
// Partial sums are added to a zeroed fp32 buffer, which `flash_finish` rounds. For determinism, each tile has
// an arrival counter, and a tile of keys waits for those before it. A sequence with one tile of keys needs no
// sums.
#pragma once

#include "arch/sm80/handover.cuh"
#include "arch/sm80/mma.cuh"
#include "flash/portable/steps.cuh"

namespace foveal::portable {

template <class Element_, class Score_, class Mask_, FlashBackwardPlan kPlan>
struct FlashBackwardTraits {
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kHeadDim = kPlan.head_dim;
  static constexpr int kValueDim = kPlan.value_dim;
  static constexpr bool kPaired = kPlan.paired;
  static constexpr int kStepRows = kPlan.step_rows;

  static constexpr int kKeys = backward_keys(kPaired);
  static constexpr int kVisitSteps = kQueryTileRows / kStepRows;
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kWarps = kBackwardThreads / 32;
};

namespace backward {

template <class Traits>
struct Stage {
  Tile<Traits::kStepRows, Traits::kHeadDim> q;
  Tile<Traits::kStepRows, Traits::kValueDim> dout;
  QueryTileStats stats;
};

template <class Traits>
struct SharedPlan {
  Tile<Traits::kKeys, Traits::kHeadDim> k;
  Stage<Traits> stages[2];
  Tile<Traits::kKeys, 2 * Traits::kStepRows> score_grads;  // dSᵀ of two steps
  Handover<Accumulator<Traits::kPaired ? Traits::kStepRows : 8>>
      weights[Traits::kPaired ? Traits::kKeyWarps : 1];
  Work<Traits> work;
  Itinerary<Traits> steps;
};

/// One warp's keys.
template <class Traits, bool kMakesDv, bool kMakesDk>
class GradMaker {
 public:
  __device__ GradMaker(const FlashBackwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  __device__ void run() {
    const u32 steps = work_.steps;
    if (steps > 0) load_keys();
    load_queries(0);
    for (u32 step = 0; step <= steps; ++step) {
      const bool is_ordered = params_.order_slack == 0 && step > 0;
      if (is_ordered && row_in_tile(step - 1) == 0) await_turn(step - 1);
      wait_copies();
      sync_block();
      if constexpr (kMakesDv) shared_.steps.plan_ahead(params_, work_, step);

      const bool begins_with_dq = Traits::kPaired ? kMakesDk : thread_index_anew() >= kThreads / 2;
      if (begins_with_dq && step > 0) add_to_dq(step - 1);
      if (step < steps) run_step(step);
      if (!begins_with_dq && step > 0) add_to_dq(step - 1);

      if (is_ordered && row_in_tile(step) == 0) pass_turn(shared_.steps[step - 1]);
    }
    if constexpr (kMakesDk) work_.write_dk(params_, dk_, own_key());
    if constexpr (kMakesDv) work_.write_dv(params_, dv_, own_key());
    wait_copies();
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kStepRows>;
  static constexpr int kThreads = kBackwardThreads;

  static __device__ void sync_block() {
    if constexpr (Traits::kPaired) {
      sync_roles();
    } else {
      __syncthreads();
    }
  }

  __device__ int own_key() const { return first_key_ + lane_index() / 4; }

  static __device__ int row_in_tile(u32 step) { return step % Traits::kVisitSteps * Traits::kStepRows; }

  __device__ void load_keys() {
    const Sequence& sequence = work_.sequence;
    const auto rows_of = [&](const HeadTensor& tensor) {
      return rows_from(tensor, sequence.batch, sequence.keys, work_.kv_head, work_.rank * Traits::kKeys);
    };
    shared_.k.template load<kThreads>(rows_of(params_.k), 0, params_.head_dim);
    load_fragment(held_, rows_of(kMakesDk ? params_.v : params_.k), first_key_, 0,
                  kMakesDk ? params_.value_dim : params_.head_dim);
  }

  /// It has no branch, so that its arithmetic can run under a product.
  __device__ void load_queries(u32 step) const {
    const Step& from = shared_.steps[step];
    Stage<Traits>& stage = shared_.stages[step % 2];
    const StridedRows q{from.q, params_.q.token_stride, from.rows_left};
    const StridedRows dout{from.dout, params_.dout.token_stride, from.rows_left};
    const uint4* stats = reinterpret_cast<const uint4*>(from.stats);
    stage.q.template load<kThreads>(q, 0, params_.head_dim);
    stage.dout.template load<kThreads>(dout, 0, params_.value_dim);
    if (threadIdx.x < sizeof(QueryTileStats) / sizeof(uint4)) {
      copy_chunk(shared_address(&stage.stats) + sizeof(uint4) * threadIdx.x, stats + threadIdx.x,
                 static_cast<int>(step) < work_.steps);
    }
    commit_copies();
  }

  /// The next step's loads follow the first product.
  __device__ void run_step(u32 step) {
    const Stage<Traits>& stage = shared_.stages[step % 2];
    Scores weights = {};  // S, then P, then P times the score policy's slope
    Fragment<Traits::kStepRows> p;
    typename KeyTile<Traits>::Kept kept;
    if constexpr (Traits::Score::kDrops)
      kept = work_.kept_weights(params_, shared_.steps[step].head, own_key(), shared_.steps[step].row);
    if constexpr (kMakesDv) {
      if constexpr (kMakesDk) {
        add_product<Element, Traits::kHeadDim>(weights, shared_.k.rows(first_key_), stage.q.rows());
      } else {
        add_product<Element, Traits::kHeadDim>(weights, held_, stage.q.rows());
      }
      load_queries(step + 1);
      p = weigh(weights, step, stage.stats, kept);
    }
    if constexpr (!kMakesDk) {
      shared_.weights[first_key_ / kWarpRows].put(weights);
      sync_roles();
    }

    Scores grads = {};  // dP, then dS
    if constexpr (kMakesDk) add_product<Element, Traits::kValueDim>(grads, held_, stage.dout.rows());
    if constexpr (kMakesDv) {
      add_product<Element, Traits::kStepRows>(dv_, p, stage.dout.columns());
    } else {
      load_queries(step + 1);
      sync_roles();
      weights = shared_.weights[first_key_ / kWarpRows].take();
    }
    if constexpr (kMakesDk) {
      ColumnValues<Traits::kStepRows> minus_delta;
      minus_delta.read(stage.stats.minus_delta + row_in_tile(step));
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i)
        grads[i] = ((kept.has(i) ? grads[i] : 0.f) + minus_delta.of(i)) * weights[i];
      const auto ds = to_fragment<Element>(grads);
      shared_.score_grads.write(ds, first_key_, step % 2 * Traits::kStepRows);
      add_product<Element, Traits::kStepRows>(dk_, ds, stage.q.columns());
    }
  }

  /// Returns P, and replaces the scores by what turns dP - delta into dS.
  __device__ Fragment<Traits::kStepRows> weigh(Scores& scores, u32 step, const QueryTileStats& stats,
                                               auto kept) const {
    Scores slopes;
    if constexpr (!Traits::Score::kIsPlain)
      work_.shape(scores, slopes, params_, stats.head_value, shared_.steps[step].head, own_key(),
                  shared_.steps[step].row);
    ColumnValues<Traits::kStepRows> lse;
    lse.read(stats.lse + row_in_tile(step));
    if constexpr (kHasNarrowRange<Element>) lse.subtract(work_.lse_shift(stats.has_large_lse));
    work_.to_exponents(scores, params_, lse, stats.has_large_lse, shared_.steps[step].head, own_key(),
                       shared_.steps[step].row);
    if constexpr (Traits::Mask::kHasBits) mask_selection(scores, step);
    if (shared_.steps[step].needs_mask || work_.has_stray_queries(params_, shared_.steps[step].row))
      work_.mask(scores, params_, own_key(), shared_.steps[step].row);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = fast_exp2(scores[i]);
    const auto p = work_.round_weights(scores, work_.lifts_weights(), kept);
    if constexpr (Traits::Score::kHasSlope) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] = work_.times_slope(scores[i], slopes[i]);
    }
    return p;
  }

  __device__ void mask_selection(Scores& exponents, u32 step) const {
    const u16* halves;
    if constexpr (Traits::Mask::kIsListed) {
      const SelectionTile* tile =
          work_.walk.bits(params_, Visit(step / Traits::kVisitSteps, params_.heads_per_item).tile);
      if (tile == nullptr) return;
      halves = reinterpret_cast<const u16*>(tile->words) + work_.walk.first_thread() + threadIdx.x;
    } else {
      const int tile = work_.sequence.queries.first_tile + shared_.steps[step].tile();
      halves = reinterpret_cast<const u16*>(params_.selection.of(tile, work_.rank)->words) + threadIdx.x;
    }
    const u32 bits =
        (__ldg(halves) | u32{__ldg(halves + SelectionTile::kWords)} << 16) >> row_in_tile(step) / 2;
    mask_unselected(exponents, [&](int i) { return bits >> i & 1; });
  }

  __device__ void add_to_dq(u32 step) const {
    constexpr u32 kAcross = Traits::kHeadDim / kPieceColumns;
    constexpr u32 kPieces = Traits::kStepRows / kWarpRows * kAcross;
    const Step& to = shared_.steps[step];
    SumPiece* sums = to.sums;
#pragma unroll 1
    for (u32 round = 0; round < ceil_div<u32>(kPieces, Traits::kWarps); ++round) {
      const u32 piece = round * Traits::kWarps + threadIdx.x / 32;
      if (kPieces % Traits::kWarps != 0 && piece >= kPieces) break;
      const int row = kPieces == kAcross ? 0 : piece / kAcross * kWarpRows;
      const int column = piece % kAcross * kPieceColumns;
      Piece partial = {};
      add_product<Element, Traits::kKeys>(partial,
                                          shared_.score_grads.columns(step % 2 * Traits::kStepRows + row),
                                          shared_.k.columns(column));
      if (sums != nullptr) {
        sums[piece].add(partial);
      } else {
        const QueryGrads<Element, Traits::kHeadDim> dq{params_, work_.sequence, to.tile(), to.head};
        dq.write(partial, work_.grad_unit(params_), row_in_tile(step) + row, column);
      }
    }
  }

  /// Waits for the earlier tiles of keys that see the step's tile. A barrier must follow.
  __device__ void await_turn(u32 step) const {
    if (threadIdx.x != 0) return;
    const Visit visit(step / Traits::kVisitSteps, params_.heads_per_item);
    await_count(&shared_.steps[step].stats->arrivals, work_.walk.earlier_sums(visit.tile));
  }

  __device__ void pass_turn(const Step& step) const {
    sync_block();
    if (threadIdx.x == 0) increment_release(&step.stats->arrivals);
  }

  const FlashBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const Work<Traits>& work_;
  const int first_key_ = warp_index() % Traits::kKeyWarps * kWarpRows;

  Accumulator<Traits::kHeadDim> dk_ = {};
  Accumulator<Traits::kValueDim> dv_ = {};
  Fragment<kMakesDk ? Traits::kValueDim : Traits::kHeadDim> held_;  // V for dP, or else K
};

}  // namespace backward

template <class Element, class Score, class Mask, FlashBackwardPlan kPlan>
__global__ __launch_bounds__(kBackwardThreads,
                             1) void flash_backward(const __grid_constant__ FlashBackwardParams params) {
  using Traits = FlashBackwardTraits<Element, Score, Mask, kPlan>;
  using namespace backward;
  static_assert(
      sizeof(SharedPlan<Traits>) <=
      smaller(backward_shared_bytes(Traits::kHeadDim, Traits::kValueDim, Traits::kPaired, Traits::kStepRows),
              kMaxSharedBytes));
  auto& shared = held_shared_plan<SharedPlan<Traits>>();
  if (threadIdx.x == 0) draw_work<Traits>(params, shared.work);
  __syncwarp();
  shared.steps.plan(params, shared.work, 0);
  __syncthreads();
  if (shared.work.rank < 0) return;
  if constexpr (!Traits::kPaired) {
    GradMaker<Traits, true, true>(params, shared).run();
  } else if (warp_index() < Traits::kKeyWarps) {
    GradMaker<Traits, true, false>(params, shared).run();
  } else {
    GradMaker<Traits, false, true>(params, shared).run();
  }
}

}  // namespace foveal::portable
