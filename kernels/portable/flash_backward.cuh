// The flash attention backward.
//
// A block takes one tile of keys, 16 for each warp, and keeps their V, dK and dV in registers. It visits the
// query tiles that see them, from the last down, for all query heads of the group. A visit has steps of a few
// queries, whose Q and dO arrive during the step before. A step leaves dSᵀ in shared memory, and the next
// makes its share of dQ = dS K. Half of the warps do that first and half last, so that the additions to
// global memory of some run under the products of the others.
//
// Heads too wide for one warp's registers take two for each 16 keys: one holds K and makes P and dV, and the
// other holds V and makes dS and dK.
//
// Shares are added to zeroed fp32 sums, which `flash_finish` rounds. For determinism, each sum counts its
// shares, and a tile of keys waits for those before it. A sequence with one tile of keys needs no sums.
#pragma once

#include "common/flash_keys.cuh"
#include "portable/flash_sums.cuh"
#include "portable/handover.cuh"
#include "portable/mma.cuh"
#include "portable/sequence_rows.cuh"

namespace foveal::portable {

template <class Element_, int kHeadDim_, int kValueDim_, bool kCapped_, bool kSelects_, bool kPaired_,
          int kStepRows_>
struct FlashBackwardTraits {
  using Element = Element_;
  static constexpr int kHeadDim = kHeadDim_;  // both rounded up to kPieceColumns
  static constexpr int kValueDim = kValueDim_;
  static constexpr bool kCapped = kCapped_;
  static constexpr bool kSelects = kSelects_;
  static constexpr bool kPaired = kPaired_;
  static constexpr int kStepRows = kStepRows_;

  static constexpr int kKeys = backward_keys(kPaired);
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kWarps = kBackwardThreads / 32;
};

namespace backward {

struct Work : KeyTile {
  Sequence sequence;
  int rank;        // of the tile of keys in its sequence
  int first_head;  // of the queries
  int kv_head;
  TileRange visited;
  const u16* q;  // these three of the first head, at the start of the sequence
  const u16* dout;
  QueryTileStats* stats;
};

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
  Work work;
};

/// A step's first query in its sequence, and its head among those of the work item.
struct Step {
  int row;
  int head;

  __device__ int tile() const { return static_cast<u32>(row) / kQueryTileRows; }
  __device__ int row_in_tile() const { return static_cast<u32>(row) % kQueryTileRows; }

  template <int kRows>
  __device__ Step next(int heads) const {
    if (row_in_tile() + kRows < kQueryTileRows) return {row + kRows, head};
    const int first_row = row + kRows - kQueryTileRows;
    return head + 1 < heads ? Step{first_row, head + 1} : Step{first_row - kQueryTileRows, 0};
  }
};

/// A block waits only for ones with lower tickets, which are therefore running.
template <class Traits>
__device__ void draw_work(const FlashBackwardParams& params, Work& work) {
  const auto [sequence, head, rank, tiles] = place<Side::kKeys, Traits::kKeys>(
      params.sequences, params.schedule, atomicAdd(params.schedule.ticket, 1));
  work.describe(params, sequence, head, rank * Traits::kKeys);
  work.sequence = sequence;
  work.rank = tiles == 0 ? -1 : rank;
  work.first_head = head * params.heads_per_item;
  work.q = rows_from(params.q, sequence.batch, sequence.queries, work.first_head, 0).first;
  work.dout = rows_from(params.dout, sequence.batch, sequence.queries, work.first_head, 0).first;
  work.stats = params.stats +
               (i64{sequence.queries.first_tile} * params.schedule.heads + head) * params.heads_per_item;
  work.kv_head = head / params.items_per_kv;
  work.visited = visited_tiles<Traits::kKeys>(sequence, params.band, rank * Traits::kKeys);
}

/// One warp's keys.
template <class Traits, bool kMakesDv, bool kMakesDk>
class GradMaker {
 public:
  __device__ GradMaker(const FlashBackwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  __device__ void run() {
    const int end_row = work_.visited.begin * kQueryTileRows;
    Step step{(work_.visited.end - 1) * kQueryTileRows, 0};
    load_keys(step.row >= end_row);
    load_queries(step, step.row >= end_row, shared_.stages[0]);
    Step last{-1, 0};
    for (int stage = 0; step.row >= end_row || last.row >= 0; stage ^= 1) {
      const bool has_step = step.row >= end_row;
      const bool is_ordered = params_.order_slack == 0 && last.row >= 0;
      if (is_ordered && last.row_in_tile() == 0) await_turn(last);
      wait_copies();
      sync_block();

      const Step next = step.next<Traits::kStepRows>(params_.heads_per_item);
      const bool begins_with_dq = Traits::kPaired ? kMakesDk : thread_index_anew() >= kThreads / 2;
      if (begins_with_dq && last.row >= 0) add_to_dq(last, stage ^ 1);
      if (has_step)
        run_step(step, stage, [&] { load_queries(next, next.row >= end_row, shared_.stages[stage ^ 1]); });
      if (!begins_with_dq && last.row >= 0) add_to_dq(last, stage ^ 1);

      if (is_ordered && last.row_in_tile() == kQueryTileRows - Traits::kStepRows) pass_turn(last);
      last = has_step ? step : Step{-1, 0};
      step = next;
    }
    if constexpr (kMakesDk) work_.write_dk<Element>(params_, dk_, own_key());
    if constexpr (kMakesDv) work_.write_dv<Element>(params_, dv_, own_key());
    wait_copies();
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kStepRows>;
  static constexpr int kThreads = kBackwardThreads;

  static __device__ void sync_block() {
    if constexpr (Traits::kPaired) {
      sync_roles<kThreads, kMakesDv>();
    } else {
      __syncthreads();
    }
  }

  __device__ int own_key() const { return first_key_ + lane_index() / 4; }

  __device__ QueryTileStats& stats_of(Step step) const {
    return work_.stats[i64{step.tile()} * (params_.schedule.heads * params_.heads_per_item) + step.head];
  }

  __device__ void load_keys(bool is_needed) {
    if (!is_needed) return;
    const Sequence& sequence = work_.sequence;
    const auto rows_of = [&](const HeadTensor& tensor) {
      return rows_from(tensor, sequence.batch, sequence.keys, work_.kv_head, work_.rank * Traits::kKeys);
    };
    shared_.k.template load<kThreads>(rows_of(params_.k), 0, params_.head_dim);
    load_fragment(held_, rows_of(kMakesDk ? params_.v : params_.k), first_key_, 0,
                  kMakesDk ? params_.value_dim : params_.head_dim);
  }

  /// It has no branch, so that its arithmetic can run under a product.
  __device__ void load_queries(Step step, bool exists, Stage<Traits>& stage) const {
    const auto rows_of = [&](const HeadTensor& tensor, const u16* first) {
      return StridedRows{first + tensor.offset(0, step.row, step.head), tensor.token_stride,
                         exists ? work_.sequence.queries.length - step.row : 0};
    };
    stage.q.template load<kThreads>(rows_of(params_.q, work_.q), 0, params_.head_dim);
    stage.dout.template load<kThreads>(rows_of(params_.dout, work_.dout), 0, params_.value_dim);
    if (threadIdx.x < sizeof(QueryTileStats) / sizeof(uint4)) {
      copy_chunk(shared_address(&stage.stats) + sizeof(uint4) * threadIdx.x,
                 reinterpret_cast<const uint4*>(&stats_of(step)) + threadIdx.x, exists);
    }
    commit_copies();
  }

  __device__ bool needs_mask(Step step) const {
    const int aligned = work_.diagonal + first_key_ - step.row;
    return aligned + kWarpRows - 1 > params_.band.right ||
           aligned + params_.band.left < Traits::kStepRows - 1 ||
           first_key_ + kWarpRows > work_.real_key_rows;
  }

  /// `load_next` follows the first product.
  template <class LoadNext>
  __device__ void run_step(Step step, int stage_index, LoadNext load_next) {
    const Stage<Traits>& stage = shared_.stages[stage_index];
    Scores weights = {};  // S, then P, then P times the cap's slope
    Fragment<Traits::kStepRows> p;
    const int barrier = 1 + first_key_ / kWarpRows;
    if constexpr (kMakesDv) {
      if constexpr (kMakesDk) {
        add_product<Element, Traits::kHeadDim>(weights, shared_.k.rows(first_key_), stage.q.rows());
      } else {
        add_product<Element, Traits::kHeadDim>(weights, held_, stage.q.rows());
      }
      load_next();
      p = weigh(weights, step, stage.stats);
    }
    if constexpr (!kMakesDk) {
      shared_.weights[first_key_ / kWarpRows].put(weights);
      signal_partner(barrier);
    }

    Scores grads = {};  // dP, then dS
    if constexpr (kMakesDk) add_product<Element, Traits::kValueDim>(grads, held_, stage.dout.rows());
    if constexpr (kMakesDv) {
      add_product<Element, Traits::kStepRows>(dv_, p, stage.dout.columns());
    } else {
      load_next();
      await_partner(barrier);
      weights = shared_.weights[first_key_ / kWarpRows].take();
    }
    if constexpr (kMakesDk) {
      ColumnValues<Traits::kStepRows> delta;
      delta.read(stage.stats.delta + step.row_in_tile());
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) grads[i] = (grads[i] - delta.of(i)) * weights[i];
      const auto ds = to_fragment<Element>(grads);
      shared_.score_grads.write(ds, first_key_, stage_index * Traits::kStepRows);
      add_product<Element, Traits::kStepRows>(dk_, ds, stage.q.columns());
    }
  }

  /// Returns P, and replaces the scores by what turns dP - delta into dS.
  __device__ Fragment<Traits::kStepRows> weigh(Scores& scores, Step step, const QueryTileStats& stats) const {
    Scores slopes;
    if constexpr (Traits::kCapped) cap_scores(scores, params_.scales, slopes);
    ColumnValues<Traits::kStepRows> lse;
    lse.read(stats.lse + step.row_in_tile());
    to_exponents(scores, Traits::kCapped ? params_.scales.outer : params_.softmax_scale, lse,
                 stats.has_large_lse);
    if constexpr (Traits::kSelects) mask_selection(scores, step);
    if (needs_mask(step)) work_.mask(scores, params_.band, own_key(), step.row);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = fast_exp2(scores[i]);
    const auto p = to_fragment<Element>(scores);
    if constexpr (Traits::kCapped) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] *= slopes[i];
    }
    return p;
  }

  __device__ void mask_selection(Scores& exponents, Step step) const {
    const SelectionTile* tile =
        params_.selection.of(work_.sequence.queries.first_tile + step.tile(), work_.rank);
    const u16* halves = reinterpret_cast<const u16*>(tile->words) + threadIdx.x;
    const u32 bits =
        (__ldg(halves) | u32{__ldg(halves + SelectionTile::kWords)} << 16) >> step.row_in_tile() / 2;
    mask_unselected(exponents, [&](int i) { return bits >> i & 1; });
  }

  __device__ void add_to_dq(Step step, int stage_index) const {
    const QueryGrads<Element, Traits::kHeadDim> dq{params_, work_.sequence, step.tile(),
                                                   work_.first_head + step.head};
    constexpr u32 kDown = Traits::kStepRows / kWarpRows;
    constexpr u32 kPieces = kDown * Traits::kHeadDim / kPieceColumns;
#pragma unroll 1
    for (u32 piece = thread_index_anew() / 32; piece < kPieces; piece += Traits::kWarps) {
      const int row = piece % kDown * kWarpRows;
      const int column = piece / kDown * kPieceColumns;
      Piece share = {};
      add_product<Element, Traits::kKeys>(share,
                                          shared_.score_grads.columns(stage_index * Traits::kStepRows + row),
                                          shared_.k.columns(column));
      if (dq.has_sum()) {
        dq.sum(step.row_in_tile() + row, column).add(share);
      } else {
        dq.write(share, step.row_in_tile() + row, column);
      }
    }
  }

  /// Waits for the earlier tiles of keys that see the step's tile. A barrier must follow.
  __device__ void await_turn(Step step) const {
    if (threadIdx.x != 0) return;
    const int first_key = step.row + work_.rank * Traits::kKeys - work_.diagonal - params_.band.left;
    await_count(&stats_of(step).shares, work_.rank - larger(first_key, 0) / Traits::kKeys);
  }

  __device__ void pass_turn(Step step) const {
    sync_block();
    if (threadIdx.x == 0) increment_release(&stats_of(step).shares);
  }

  const FlashBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const Work& work_;
  const int first_key_ = warp_index() % Traits::kKeyWarps * kWarpRows;

  Accumulator<Traits::kHeadDim> dk_ = {};
  Accumulator<Traits::kValueDim> dv_ = {};
  Fragment<kMakesDk ? Traits::kValueDim : Traits::kHeadDim> held_;  // V for dP, or else K
};

}  // namespace backward

template <class Traits>
__global__ __launch_bounds__(kBackwardThreads,
                             1) void flash_backward(const __grid_constant__ FlashBackwardParams params) {
  using namespace backward;
  static_assert(
      sizeof(SharedPlan<Traits>) <=
      smaller(backward_shared_bytes(Traits::kHeadDim, Traits::kValueDim, Traits::kPaired, Traits::kStepRows),
              kMaxSharedBytes));
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (threadIdx.x == 0) draw_work<Traits>(params, shared.work);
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
