// The flash attention forward.
//
// A block takes one head of 128 queries. Where the registers allow, a warp has 32 of them, which halves its
// reads of K and V. Shared memory then holds Q, one tile of keys and one of values: the values arrive while
// the warps form S = Q Kᵀ, and the next keys while they add P V to O. Otherwise a warp has 16 queries and
// keeps them in registers, and the keys and values stream through two buffers.
#pragma once

#include "arch/sm80/mma.cuh"
#include "flash/portable/params.hpp"
#include "flash/portable/sequence_rows.cuh"
#include "flash/queries.cuh"

namespace foveal::portable {

template <class Element_, class Score_, class Mask_, FlashForwardPlan kPlan>
struct FlashForwardTraits {
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kHeadDim = kPlan.head_dim;
  static constexpr int kValueDim = kPlan.value_dim;
  static constexpr int kKeys = kPlan.tile_keys;

  static constexpr int kQueries = kForwardQueries;
  static constexpr int kThreads = kPlan.threads();
  static constexpr int kRows = kForwardQueries / kPlan.warps;  // of a warp
  static constexpr int kBlocks = kRows / kWarpRows;
  static constexpr bool kHoldsQueries = holds_queries(kPlan.warps);
};

namespace forward {

template <class Traits>
struct Work : QueryTile<Traits> {
  StridedRows q;  // from the tile's first
  StridedRows k;  // from the sequence's first
  StridedRows v;
};

template <class Traits>
struct Stage {
  Tile<Traits::kKeys, Traits::kHeadDim> k;
  Tile<Traits::kKeys, Traits::kValueDim> v;
};

template <class Traits, bool = Traits::kHoldsQueries>
struct SharedPlan {
  Tile<kForwardQueries, Traits::kHeadDim> q;
  Stage<Traits> stage;
  Work<Traits> work;  // The registers have no room for it.
};

template <class Traits>
struct SharedPlan<Traits, true> {
  Stage<Traits> stages[2];
  Work<Traits> work;
};

/// A spare block gets an empty range of keys.
template <class Traits>
__device__ void describe_work(const FlashForwardParams& params, Work<Traits>& work) {
  const Placement placement =
      place<Side::kQueries, kForwardQueries>(params.sequences, params.schedule, blockIdx.x);
  const auto& [sequence, head, rank, tiles] = placement;
  work.walk.key_end = 0;
  if (tiles == 0) return;
  const int row = work.describe(params, placement);
  work.q = rows_from(params.q, sequence.batch, sequence.queries, head, row);
  work.k = rows_from(params.k, sequence.batch, sequence.keys, head / params.heads_per_kv, 0);
  work.v = rows_from(params.v, sequence.batch, sequence.keys, head / params.heads_per_kv, 0);
}

/// One warp's queries.
template <class Traits>
class Attender {
 public:
  __device__ Attender(const FlashForwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  __device__ void run() {
    if constexpr (Traits::kHoldsQueries) {
      attend_from_registers();
    } else {
      attend_from_shared();
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float factors[2];
      work_.end_rows(softmax_[block], params_, own_row(block), factors);
      work_.write_rows(params_, out_[block], own_row(block), factors);
    }
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kKeys>;
  static constexpr int kBlocks = Traits::kBlocks;
  static constexpr int kKeys = Traits::kKeys;

  static __device__ int first_row() { return anew(threadIdx.x) / 32 * Traits::kRows; }
  static __device__ int own_row(int block) {
    return first_row() + block * kWarpRows + anew(threadIdx.x) % 32 / 4;
  }

  template <class Buffer>
  static __device__ void load(Buffer& tile, const StridedRows& rows, int columns) {
    tile.template load<Traits::kThreads>(rows, 0, columns);
    commit_copies();
  }

  __device__ void attend_from_shared() {
    Stage<Traits>& stage = shared_.stage;
    shared_.q.template load<Traits::kThreads>(work_.q, 0, params_.head_dim);
    load(stage.k, tile_of(work_.k, work_.walk.key_begin), params_.head_dim);
    for (int step = work_.walk.key_begin; step < work_.walk.key_end; step = work_.walk.after(step)) {
      const StridedRows values = tile_of(work_.v, step);
      wait_copies();
      __syncthreads();
      load(stage.v, values, params_.value_dim);
      Scores scores[kBlocks] = {};
      add_product<Element, Traits::kHeadDim>(scores, shared_.q.rows(first_row()), stage.k.rows());

      const StridedRows next_keys = tile_of(work_.k, work_.walk.after(step));
      const bool has_next = work_.walk.after(step) < work_.walk.key_end;
      wait_copies();
      __syncthreads();
      if (has_next) load(stage.k, next_keys, params_.head_dim);
      add_values(scores, step, stage);
    }
  }

  __device__ void attend_from_registers() {
    Fragment<Traits::kHeadDim> queries;
    const auto load_stage = [&](int step) {
      Stage<Traits>& stage = stage_of(step);
      load(stage.k, tile_of(work_.k, step), params_.head_dim);
      load(stage.v, tile_of(work_.v, step), params_.value_dim);
    };
    load_stage(work_.walk.key_begin);
    load_fragment(queries, work_.q, first_row(), 0, params_.head_dim);
    for (int step = work_.walk.key_begin; step < work_.walk.key_end; step = work_.walk.after(step)) {
      wait_copies();
      __syncthreads();
      const bool has_next = work_.walk.after(step) < work_.walk.key_end;
      // Half of the warps load under the others' product.
      if (has_next && thread_index_anew() < Traits::kThreads / 2) load_stage(work_.walk.after(step));
      Scores scores[kBlocks] = {};
      add_product<Element, Traits::kHeadDim>(scores, queries, stage_of(step).k.rows());
      if (has_next && thread_index_anew() >= Traits::kThreads / 2) load_stage(work_.walk.after(step));
      add_values(scores, step, stage_of(step));
    }
  }

  __device__ Stage<Traits>& stage_of(u32 step) const { return shared_.stages[step / kKeys % 2]; }
  __device__ StridedRows tile_of(const StridedRows& rows, int step) const {
    return rows.from(work_.walk.key_at(step));
  }

  __device__ void add_values(Scores (&scores)[kBlocks], int step, const Stage<Traits>& stage) {
    const int key = work_.walk.key_at(step);
    mask(scores, step, key);
    Fragment<Traits::kKeys> weights[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float corrections[2];
      if (softmax_[block].advance(scores[block], params_.scales.outer, corrections))
        out_[block].scale_rows(corrections);
      if constexpr (Traits::Score::kDrops)
        work_.kept_weights(params_, own_row(block), key).apply(scores[block]);
      weights[block] = to_fragment<Element>(scores[block]);
    }
    add_product<Element, Traits::kKeys>(out_, weights, stage.v.columns());
  }

  __device__ void mask(Scores (&scores)[kBlocks], int step, int key) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if constexpr (!Traits::Score::kIsPlain) work_.shape(scores[block], params_, own_row(block), key);
      if constexpr (Traits::Mask::kHasBits) {
        const u32 row = own_row(block);
        typename Traits::Mask::template TileBits<kKeys> bits;
        bits.find(work_.walk, step, row);
        bits.read(params_, work_, step, row / kSelectionRows, row % kSelectionRows);
        bits.mask(scores[block]);
      }
    }
    const Band& band = params_.band;
    if (key >= work_.walk.full_begin(band, first_row() + Traits::kRows - 1) &&
        key + Traits::kKeys <= work_.walk.full_end(band, first_row()))
      return;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      work_.walk.hide_early_keys(scores[block], band, own_row(block), key);
      work_.walk.hide_late_keys(scores[block], band, own_row(block), key);
    }
  }

  const FlashForwardParams& params_;
  SharedPlan<Traits>& shared_;
  const Work<Traits>& work_;

  Accumulator<Traits::kValueDim> out_[kBlocks] = {};
  OnlineSoftmax<Element> softmax_[kBlocks];
};

}  // namespace forward

template <class Element, class Score, class Mask, FlashForwardPlan kPlan>
__global__ __launch_bounds__(kPlan.threads(),
                             1) void flash_forward(const __grid_constant__ FlashForwardParams params) {
  using Traits = FlashForwardTraits<Element, Score, Mask, kPlan>;
  using namespace forward;
  static_assert(
      sizeof(SharedPlan<Traits>) <=
      smaller(forward_shared_bytes(Traits::kHeadDim, Traits::kValueDim, Traits::kThreads / 32, Traits::kKeys),
              kMaxSharedBytes));
  auto& shared = held_shared_plan<SharedPlan<Traits>>();
  if (threadIdx.x == 0) describe_work(params, shared.work);
  __syncthreads();
  if (shared.work.walk.key_end > 0) Attender<Traits>(params, shared).run();
}

}  // namespace foveal::portable
