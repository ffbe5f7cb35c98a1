// The flash attention forward's work item, one head of a tile of queries: its keys, masks and results.
#pragma once

#include "attention/online_softmax.cuh"
#include "flash/params.hpp"
#include "flash/schedule.cuh"
#include "variants/listed_mask.cuh"
#include "variants/variant_steps.cuh"

namespace foveal {

/// In its methods, `row` is the first of the thread's two rows, and `key` the first of a tile of scores.
template <class Traits>
struct QueryTile : HeldHeadValue<typename Traits::Score>, HeldPlace<typename Traits::Score> {
  using Element = typename Traits::Element;
  using Score = typename Traits::Score;
  using Kept = KeptWeights<Traits::kKeys, false>;
  static constexpr int kRows = Traits::kQueries;

  typename Traits::Mask::template KeyWalk<Traits::kKeys> walk;
  int rows;       // to write
  int real_rows;  // that are not padding
  u16* out;
  float* lse;
  float sink;
  int tile;  // in the whole batch, under a band

  /// Returns the first row in its sequence of a tile of `tile_rows`.
  template <class Params>
  __device__ int describe(const Params& params, const Placement& placement, int tile_rows = kRows) {
    const auto& [sequence, head, rank, tiles] = placement;
    const auto& [queries, keys, batch, first_shared_tile, number] = sequence;
    const int own_tile = walk.tile_of_rank(params, batch, head, rank, tiles);
    const int row = own_tile * tile_rows;
    const int real = smaller(queries.length - row, tile_rows);
    walk.describe(params, sequence, head, row, real, tile_rows);
    rows = queries.extent - row;
    real_rows = real;
    out = static_cast<u16*>(params.out.data) + params.out.offset(batch, queries.start + row, head);
    lse = params.lse + (i64{batch} * params.schedule.heads + head) * params.sequences.query_tokens +
          queries.start + row;
    tile = queries.first_tile + tiles - 1 - rank;
    sink = params.sink ? params.sink[head] : -kInfinity;
    this->read_head_value(params.head_values, number, head);
    this->hold_place(params.variant, {number, head, row, 0});
    return row;
  }

  /// Where the thread's scores lie.
  __device__ PairSites sites(const auto& params, int row, int key) const {
    const Pair first = this->place();
    return {{walk.diagonal + row - key, 1.f, this->head_value()},
            params.variant,
            {first.batch, first.head, first.query + row, key}};
  }

  /// Applies the score policy.
  __device__ void shape(Accumulator<Traits::kKeys>& scores, const auto& params, int row, int key) const {
    shape_scores<Score>(scores, params.scales, sites(params, row, key));
  }
  __device__ void shape(Accumulator<Traits::kKeys>& scores, Accumulator<Traits::kKeys>& slopes,
                        const auto& params, int row, int key) const {
    shape_scores<Score>(scores, slopes, params.scales, sites(params, row, key));
  }

  /// Which of the thread's weights dropout keeps. The others still count in the softmax's sum.
  __device__ Kept kept_weights(const auto& params, int row, int key) const {
    return {this->stream, params.variant.dropout.rate, this->place().query + row, key};
  }

  /// Writes the LSE, and gives the factors that normalise the rows: 0 for a row of zeros.
  __device__ void end_rows(const OnlineSoftmax<Element>& softmax, const auto& params, int row,
                           float (&factors)[2]) const {
    const float scale = params.scales.outer;
    if constexpr (Score::kRecordsMaximum) {
      const auto largest = [&](int half) {
        return row + 8 * half < real_rows ? softmax.largest(half) : -kInfinity;
      };
      const float top = __fmul_rn(lanes_max<32>(fmaxf(largest(0), largest(1))), scale);
      if (lane_index() == 0) raise_float(params.variant.max_logits + this->place().head, top);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half, row += 8) {
      const RowTotal total = softmax.finish(half, scale, sink);
      const bool is_padding = row >= real_rows;
      if (row < rows && lane_index() % 4 == 0) __stwb(lse + row, is_padding ? -kInfinity : total.lse);
      factors[half] = is_padding ? 0.f : total.factor;
      if constexpr (Score::kDrops) factors[half] *= params.variant.dropout.factor;
    }
  }

  template <int kColumns, class Params>
  __device__ void write_rows(const Params& params, const Accumulator<kColumns>& sums, int row,
                             const float (&factors)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half, row += 8) {
      store_row<Element>(sums, half, factors[half], factors[half] == 0.f,
                         row < rows ? out + row * params.out.token_stride : nullptr, params.value_dim);
    }
  }
};

}  // namespace foveal
