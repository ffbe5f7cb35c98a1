// P and dS for the kernels that form S and dP again, and the tiles that those kernels visit.
#pragma once

#include "flash/score_grads.hpp"
#include "variants/variant_steps.cuh"

namespace foveal::score_grads {

using Scores = Accumulator<kScoreGradColumns>;

/// The corner of a tile or a block of one head's scores.
struct Place {
  int batch;
  int head;
  int row;
  int column;
};

__device__ inline const QueryTileStats& stats_of(const ScoreGradParams& params, int batch, int head,
                                                 int query) {
  const i64 tile = i64{batch} * ceil_div(params.visible.queries, kQueryTileRows) + query / kQueryTileRows;
  return params.stats[tile * params.variant.heads + head];
}

/// The cell of the mask in which a block's first 64 rows lie.
template <bool kRowsAreKeys>
__device__ int cell_at(const VisibleCells& visible, const Place& at) {
  const int row = at.row / kCellQueries * kCellQueries;
  return visible.cell(visible.mask.mask_of(at.batch, at.head),
                      (kRowsAreKeys ? at.column : row) / kCellQueries, kRowsAreKeys ? row : at.column,
                      kCellQueries);
}

/// The tiles of a work item: a range of columns, for each of some heads of some sequences.
template <bool kRowsAreKeys, int kBlocks>
struct Walk {
  static constexpr int kColumns = kBlocks * kScoreGradColumns;

  Place first;
  int column_end;
  int head_step;
  int batch_step;

  /// All that the band lets one head's tile of rows see.
  static __device__ Walk along_rows(const ScoreGradParams& params, u32 item) {
    const u32 tiles = ceil_div(kRowsAreKeys ? params.visible.keys : params.visible.queries, kScoreGradRows);
    const int row = item % tiles * kScoreGradRows;
    const int heads = params.variant.heads;
    const int head = item / tiles;
    const auto [begin, end] = params.visible.band_of(row, kScoreGradRows, kRowsAreKeys);
    return {{head / heads, head % heads, row, begin / kColumns * kColumns}, end, heads, params.batch};
  }

  /// One tile of all heads that share it: sequence b has number b mod `bias_batches` of the bias, and
  /// likewise for heads.
  static __device__ Walk across_heads(const ScoreGradParams& params, u32 item) {
    const auto take = [&](u32 size) {
      const int place = item % size;
      item /= size;
      return place;
    };
    const int column = take(ceil_div(params.visible.keys, kColumns)) * kColumns;
    const int row = take(ceil_div(params.visible.queries, kScoreGradRows)) * kScoreGradRows;
    const int head = take(params.bias_heads);
    return {
        {take(params.bias_batches), head, row, column}, column + 1, params.bias_heads, params.bias_batches};
  }

  /// Moves on to the first tile from `at` in which some pair may be visible, if there is one.
  __device__ bool seek(const ScoreGradParams& params, Place& at) const {
    for (; at.batch < params.batch; at.batch += batch_step, at.head = first.head) {
      for (; at.head < params.variant.heads; at.head += head_step, at.column = first.column) {
        for (; at.column < column_end; at.column += kColumns) {
          if (!is_empty(params.visible, at)) return true;
        }
      }
    }
    return false;
  }

 private:
  static __device__ bool is_empty(const VisibleCells& visible, const Place& at) {
#pragma unroll 1
    for (int corner = 0; corner < 2 * kBlocks; ++corner) {
      const Place block = {at.batch, at.head, at.row + corner % 2 * kCellQueries,
                           at.column + corner / 2 * kScoreGradColumns};
      if (cell_at<kRowsAreKeys>(visible, block) != kEmptyCell) return false;
    }
    return true;
  }
};

/// The first of this thread's two rows in a tile.
__device__ inline int own_row() { return threadIdx.x / 32 * 16 + lane_index() / 4; }

/// Bit i tells whether the pair of the thread's value i of a block is visible.
template <bool kRowsAreKeys>
__device__ u32 seen_bits(const ScoreGradParams& params, const Place& at) {
  const int row = at.row + own_row();
  const int cell = cell_at<kRowsAreKeys>(params.visible, {at.batch, at.head, row, at.column});
  if (cell == kEmptyCell) return 0;
  const auto sees = [&](int down, int across) {
    const auto& [mask, band, queries, keys] = params.visible;
    const int query = kRowsAreKeys ? across : down;
    const int key = kRowsAreKeys ? down : across;
    const int ahead = key - (query + (keys - queries));
    if (query >= queries || key >= keys || ahead < -band.left || ahead > band.right) return false;
    return cell == kFullCell || mask.bits[cell].sees(query % kCellQueries, key % kCellKeys);
  };
  // These two corners have the extremes of the queries, of the keys and of their distance.
  if (cell == kFullCell && sees(row + 8, at.column) && sees(row, at.column + kScoreGradColumns - 1))
    return ~0u;
  u32 bits = 0;
#pragma unroll 4
  for (int i = 0; i < Scores::kSize; ++i) {
    const int across = at.column + fragment_column() + Scores::column_of(i);
    bits |= u32{sees(row + 8 * Scores::half_of(i), across)} << i;
  }
  return bits;
}

/// The statistics of a thread's queries in a tile. A kernel reads them before its GEMMs, which hide the wait.
template <bool kRowsAreKeys>
struct QueryStats {
  static constexpr int kCount = kRowsAreKeys ? Scores::kSize / 2 : 2;
  /// Which of them has value `i`.
  static constexpr int of(int i) { return kRowsAreKeys ? i / 4 * 2 + i % 2 : Scores::half_of(i); }

  __device__ QueryStats(const ScoreGradParams& params, const Place& at) {
    const VariantInputs& variant = params.variant;
    const int first = kRowsAreKeys ? at.column + fragment_column() : at.row + own_row();
    const QueryTileStats& stats = stats_of(params, at.batch, at.head, smaller(first, variant.last_query));
    const float* remainders =
        variant.lse_remainders + (i64{at.batch} * variant.heads + at.head) * (variant.last_query + 1);
    has_large_lse = stats.has_large_lse;
    head_value = stats.head_value;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const u32 query = smaller(first + (kRowsAreKeys ? n / 2 * 8 + n % 2 : 8 * n), variant.last_query);
      lse[n] = stats.lse[query % kQueryTileRows];
      minus_delta[n] = stats.minus_delta[query % kQueryTileRows];
      lse_remainder[n] = remainders[query];
    }
  }

  /// The base-2 logarithm of P: both forms of `to_exponents` in flash/keys.cuh, without a branch.
  __device__ float exponent(int i, float score) const {
    const float shift = has_large_lse ? lse[of(i)] : 0.f;
    const float offset = has_large_lse ? lse_remainder[of(i)] : lse[of(i)];
    return fmaf(min_or_nan(score - shift, has_large_lse ? 0.f : kInfinity), kLog2E, -offset);
  }

  int has_large_lse;
  float head_value;
  float lse[kCount];
  float minus_delta[kCount];
  float lse_remainder[kCount];
};

/// A warp's 16 rows of a block. `Score` is the policy without the score function, which is `Mod`.
template <class Score, class Mod, bool kRowsAreKeys>
struct Terms {
  const ScoreGradParams& params;
  Place at;
  u32 seen;
  const QueryStats<kRowsAreKeys>& stats;
  const Scores& products;
  const Scores& weight_grads;

  /// For each of the thread's values `i` and each instruction that reads a float, it calls
  /// `use<number>(i, gradient, index in a table)`. The score's gradient is also the bias's.
  template <class Use>
  __device__ __forceinline__ void differentiate(Use use, const auto&... bias) const {
    for_each_pair(
        [&](int i, const typename Mod::Trace& trace, float weight, float weight_grad) {
          trace.differentiate(chain(weight, weight_grad), [&]<int kAt>(float gradient, i64 index) {
            use.template operator()<kAt>(i, gradient, index);
          });
        },
        bias...);
  }

  /// Likewise, it calls `use(i, the score function's trace, P, dS / P)`. P is 0 at a hidden pair.
  template <class Use>
  __device__ __forceinline__ void for_each_pair(Use use, const auto&... bias) const {
    const VisibleCells& visible = params.visible;
    const VariantInputs& variant = params.variant;
    const int row = at.row + own_row();
    if (!__any_sync(kAllLanes, seen != 0)) return;

    const Pair corner = {at.batch, at.head, kRowsAreKeys ? at.column : row, kRowsAreKeys ? row : at.column};
    const auto sites = with_bias({{corner.query + (visible.keys - visible.queries) - corner.key,
                                   kRowsAreKeys ? -1.f : 1.f, stats.head_value},
                                  variant,
                                  corner},
                                 bias...);
    KeptWeights<kScoreGradColumns, kRowsAreKeys> kept;
    if constexpr (Score::kDrops) {
      kept = {DropoutStream::of(*variant.dropout.seed, at.batch, variant.heads, at.head),
              variant.dropout.rate, row, at.column};
    }

#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const auto site = sites.of(products, i);
      float score = products[i];
      float unused = 1.f;
      Score::template apply<DeviceMath>(score, unused, params.scales, site);
      const typename Mod::Trace trace(score, site);
      const float exponent = stats.exponent(i, trace.result());
      float grad = (kept.has(i) ? weight_grads[i] : 0.f) + stats.minus_delta[stats.of(i)];
      if constexpr (Score::kDrops) grad *= variant.dropout.factor;
      use(i, trace, fast_exp2(seen >> i & 1 ? exponent : -kInfinity), grad);
    }
  }
};

}  // namespace foveal::score_grads
