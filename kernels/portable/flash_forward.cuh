// The flash attention forward.
//
// A block takes one head of 128 queries, which stay in shared memory beside one tile of keys and one of
// values. The values arrive while the warps form S = Q Kᵀ, and the next keys while they add P V to O. Where
// the registers allow, a warp has 32 queries, which halves its reads of K and V.
#pragma once

#include "common/flash_queries.cuh"
#include "portable/flash_params.hpp"
#include "portable/mma.cuh"
#include "portable/sequence_rows.cuh"

namespace foveal::portable {

template <class Element_, int kHeadDim_, int kValueDim_, ScoreForm kForm_, bool kSelects_, int kWarps_,
          int kKeys_>
struct FlashForwardTraits {
  using Element = Element_;
  static constexpr int kHeadDim = kHeadDim_;  // both rounded up to kPieceColumns
  static constexpr int kValueDim = kValueDim_;
  static constexpr ScoreForm kForm = kForm_;
  static constexpr bool kSelects = kSelects_;
  static constexpr int kKeys = kKeys_;

  static constexpr int kThreads = 32 * kWarps_;
  static constexpr int kRows = kForwardQueries / kWarps_;  // of a warp
  static constexpr int kBlocks = kRows / kWarpRows;
};

namespace forward {

template <class Traits>
struct SharedPlan {
  Tile<kForwardQueries, Traits::kHeadDim> q;
  Tile<Traits::kKeys, Traits::kHeadDim> k;
  Tile<Traits::kKeys, Traits::kValueDim> v;
};

__device__ inline Placement placement_of(const FlashForwardParams& params, u32 block) {
  return place<Side::kQueries, kForwardQueries>(params.sequences, params.schedule, block);
}

/// One warp's queries.
template <class Traits>
class Attender {
 public:
  __device__ Attender(const FlashForwardParams& params, SharedPlan<Traits>& shared, const QueryTile& work)
      : params_(params), shared_(shared), work_(work) {}

  /// Leaves the weights of the tile from `key` for `add_values`.
  template <class BeforeSoftmax>
  __device__ void weigh(int key, BeforeSoftmax before_softmax) {
    SelectedScores selected[kBlocks];
    if constexpr (Traits::kSelects) {
      const i64 query_tile =
          i64{work_.tile} * (kForwardQueries / kSelectionRows) + first_row_ / kSelectionRows;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        selected[block].read(params_.selection.of(query_tile, key / Traits::kKeys),
                             own_row(block) % kSelectionRows);
      }
    }
    Accumulator<Traits::kKeys> scores[kBlocks] = {};
    add_product<Element, Traits::kHeadDim>(scores, shared_.q.rows(first_row_), shared_.k.rows());
    before_softmax();

    const Band& band = params_.band;
    const bool has_early_keys = key < work_.clear_begin(band, first_row_ + Traits::kRows - 1);
    const bool has_late_keys = key + Traits::kKeys > work_.clear_end(band, first_row_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      shape_scores<Traits::kForm>(scores[block], params_.scales);
      if constexpr (Traits::kSelects) selected[block].mask(scores[block]);
      if (has_early_keys) work_.mask_early_keys(scores[block], band, own_row(block), key);
      if (has_late_keys) work_.mask_late_keys(scores[block], band, own_row(block), key);
      float corrections[2];
      if (softmax_[block].advance(scores[block], params_.scales.outer, corrections)) {
        out_[block].scale_rows(corrections);
      }
      weights_[block] = to_fragment<Element>(scores[block]);
    }
  }

  __device__ void add_values() { add_product<Element, Traits::kKeys>(out_, weights_, shared_.v.columns()); }

  /// The item is described again, so that what only the end needs holds no registers meanwhile.
  __device__ void write() const {
    QueryTile work;
    work.describe<kForwardQueries>(params_, placement_of(params_, anew(blockIdx.x)));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float factors[2];
      work.end_rows(softmax_[block], params_.scales.outer, own_row(block), factors);
      work.write_rows<Element>(params_, out_[block], own_row(block), factors);
    }
  }

 private:
  using Element = typename Traits::Element;
  static constexpr int kBlocks = Traits::kBlocks;

  __device__ int own_row(int block) const { return first_row_ + block * kWarpRows + lane_index() / 4; }

  const FlashForwardParams& params_;
  SharedPlan<Traits>& shared_;
  const QueryTile& work_;
  const int first_row_ = warp_index() * Traits::kRows;

  Fragment<Traits::kKeys> weights_[kBlocks];
  Accumulator<Traits::kValueDim> out_[kBlocks] = {};
  OnlineSoftmax softmax_[kBlocks];
};

}  // namespace forward

template <class Traits>
__global__ __launch_bounds__(Traits::kThreads,
                             1) void flash_forward(const __grid_constant__ FlashForwardParams params) {
  using namespace forward;
  constexpr int kThreads = Traits::kThreads;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes &&
                sizeof(SharedPlan<Traits>) ==
                    forward_shared_bytes(Traits::kHeadDim, Traits::kValueDim, Traits::kKeys));
  auto& shared = shared_plan<SharedPlan<Traits>>();

  const Placement placement = placement_of(params, blockIdx.x);
  if (placement.tiles == 0) return;
  const Sequence& sequence = placement.sequence;
  QueryTile work;
  const int row = work.describe<kForwardQueries>(params, placement);
  const auto load_keys = [&](auto& tile, const HeadTensor& tensor, int columns, int key) {
    const int head = placement.head / params.heads_per_kv;
    tile.template load<kThreads>(rows_from(tensor, sequence.batch, sequence.keys, head, key), 0, columns);
    commit_copies();
  };

  shared.q.template load<kThreads>(rows_from(params.q, sequence.batch, sequence.queries, placement.head, row),
                                   0, params.head_dim);
  load_keys(shared.k, params.k, params.head_dim, work.key_begin);
  Attender<Traits> attender(params, shared, work);
  for (int key = work.key_begin; key < work.key_end; key += Traits::kKeys) {
    wait_copies();
    __syncthreads();
    load_keys(shared.v, params.v, params.value_dim, key);
    attender.weigh(key, [&] {
      wait_copies();
      __syncthreads();
      if (key + Traits::kKeys < work.key_end)
        load_keys(shared.k, params.k, params.head_dim, key + Traits::kKeys);
    });
    attender.add_values();
  }
  attender.write();
}

}  // namespace foveal::portable
