// The flash attention backward's work item, one head of a tile of keys: its queries, weights and results.
//
// Scores are transposed, keys by queries, so that Pᵀ and dSᵀ feed the next products from registers.
#pragma once

#include "common/flash_params.hpp"
#include "common/schedule.cuh"
#include "common/scores.cuh"

namespace foveal {

struct TileRange {
  int begin;
  int end;
};

/// The query tiles that see any of the `kKeys` keys from `key`.
template <int kKeys>
__device__ TileRange visited_tiles(const Sequence& sequence, const Band& band, int key) {
  const int rows = sequence.queries.length;
  const int keys = smaller(sequence.keys.length - key, kKeys);
  const int diagonal = key + rows - sequence.keys.length;
  if (key < 0 || keys <= 0) return {0, 0};
  const u32 begin = larger(diagonal - band.right, 0);
  const u32 end = clamped(diagonal + keys + band.left, 0, rows);
  return {static_cast<int>(begin / kQueryTileRows), static_cast<int>(ceil_div<u32>(end, kQueryTileRows))};
}

/// In its methods, `key` is the first of the thread's two rows.
struct KeyTile {
  int diagonal;  // the query aligned with the first key
  int key_rows;  // to write
  int real_key_rows;
  i64 dk_offset;
  i64 dv_offset;

  template <class Params>
  __device__ void describe(const Params& params, const Sequence& sequence, int head, int first_key) {
    const Span& keys = sequence.keys;
    diagonal = first_key + sequence.queries.length - keys.length;
    key_rows = keys.extent - first_key;
    real_key_rows = keys.length - first_key;
    dk_offset = params.dk.offset(sequence.batch, keys.start + first_key, head);
    dv_offset = params.dv.offset(sequence.batch, keys.start + first_key, head);
  }

  template <int kQueries>
  __device__ void mask(Accumulator<kQueries>& exponents, const Band& band, int key, int first_query) const {
    const int aligned = diagonal + key - first_query;
    const int begin = aligned - band.right;
    const int end = aligned + band.left + 1;
    mask_before(exponents, {begin, begin + 8});
    mask_from(exponents, {key < real_key_rows ? end : 0, key + 8 < real_key_rows ? end + 8 : 0});
  }

  template <class Element, int kColumns, class Params>
  __device__ void write_dk(const Params& params, const Accumulator<kColumns>& sums, int key) const {
    write<Element>(sums, params.softmax_scale, params.dk, dk_offset, params.head_dim, key,
                   params.writes_partials);
  }

  template <class Element, int kColumns, class Params>
  __device__ void write_dv(const Params& params, const Accumulator<kColumns>& sums, int key) const {
    write<Element>(sums, 1.f, params.dv, dv_offset, params.value_dim, key, params.writes_partials);
  }

 private:
  template <class Element, int kColumns>
  __device__ void write(const Accumulator<kColumns>& sums, float factor, const HeadTensor& to, i64 offset,
                        int columns, int key, bool is_partial) const {
#pragma unroll
    for (int half = 0; half < 2; ++half, key += 8) {
      const i64 row = offset + key * to.token_stride;
      const bool is_zero = key >= real_key_rows;
      const bool is_wanted = key < key_rows;
      if (!is_partial) {
        store_row<Element>(sums, half, factor, is_zero,
                           is_wanted ? static_cast<u16*>(to.data) + row : nullptr, columns);
      } else if (is_wanted) {
        store_float_row(sums, half, factor, is_zero, static_cast<float*>(to.data) + row, columns);
      }
    }
  }
};

/// Takes tanh of the scores, and gives its slopes.
template <int kQueries>
__device__ void cap_scores(Accumulator<kQueries>& scores, const ScoreScales& scales,
                           Accumulator<kQueries>& slopes) {
  shape_scores<ScoreForm::kCapped>(scores, scales);
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) slopes[i] = fmaf(-scores[i], scores[i], 1.f);
}

/// Turns scores into the base-2 logarithms of their weights; `lse` is as in QueryTileStats.
template <int kQueries>
__device__ void to_exponents(Accumulator<kQueries>& scores, float scale, const ColumnValues<kQueries>& lse,
                             bool has_large_lse) {
  if (has_large_lse) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = log_weight(scores[i], scale, lse.of(i)) * kLog2E;
  } else {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = fmaf(scores[i], scale * kLog2E, -lse.of(i));
  }
}

}  // namespace foveal
