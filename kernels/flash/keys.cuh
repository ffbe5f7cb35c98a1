// The flash attention backward's work item, one head of a tile of keys: its queries, weights and results.
//
// Scores are transposed, keys by queries, so that Pᵀ and dSᵀ feed the next products from registers.
//
// Under dropout with the factor r, dS = r P (kept · dP - delta / r). The kernels leave r to the results.
#pragma once

#include "flash/params.hpp"
#include "flash/range.cuh"
#include "flash/schedule.cuh"
#include "variants/listed_mask.cuh"
#include "variants/variant_steps.cuh"

namespace foveal {

/// One of a key tile's visits: the `tile`-th of its query tiles, for one of its query heads.
struct Visit {
  int tile;
  int head;

  __device__ Visit(u32 number, u32 heads) : tile(number / heads), head(number % heads) {}
};

/// What `to_exponents` needs taken from the LSE of a QueryTileStats. range.cuh explains `grad_lift`.
template <class Element>
__device__ float lse_shift(const int& grad_lift, bool has_large_lse) {
  return kHasNarrowRange<Element> && !has_large_lse ? grad_lift : 0;
}

/// Turns shaped products into the base-2 logarithms of their weights, in the scale of dS.
template <class Traits, int kColumns>
__device__ void to_exponents(Accumulator<kColumns>& scores, const auto& params, const auto& lse,
                             bool has_large_lse, const int& grad_lift, const PairSites& sites) {
  // A plain score needs no maximum here, so its scale may have any sign.
  const float scale = Traits::Score::kIsPlain ? params.softmax_scale : params.scales.outer;
  if (has_large_lse) {
    const float lift =
        kHasNarrowRange<typename Traits::Element> ? grad_lift : -0.f;  // Adding -0 costs nothing.
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      scores[i] = fmaf(log_weight(scores[i], scale, lse.of(i)), kLog2E,
                       lift - lse_remainder<typename Traits::Score>(sites.of(scores, i)));
  } else {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = fmaf(scores[i], scale * kLog2E, -lse.of(i));
  }
}

/// The factor on the GEMMs of dS.
template <class Element>
__device__ float grad_unit(const auto& params, const int& grad_lift) {
  return params.softmax_scale * (kHasNarrowRange<Element> ? power_of_two(-grad_lift) : 1.f);
}

/// In its methods, `key` is the first of the thread's two rows.
template <class Traits>
struct KeyTile : HeldPlace<typename Traits::Score> {
  using Element = typename Traits::Element;
  using Score = typename Traits::Score;
  using Scores = Accumulator<Traits::kStepRows>;
  using Kept = KeptWeights<Traits::kStepRows, true>;

  int diagonal;  // the query aligned with the first key
  int key_rows;  // to write
  int real_key_rows;
  int grad_lift;  // dS is 2 to this power times too large; see range.cuh
  i64 dk_offset;
  i64 dv_offset;
  typename Traits::Mask::template QueryWalk<Traits::kKeys> walk;

  template <class Params>
  __device__ void describe(const Params& params, const Sequence& sequence, int head, int first_key) {
    const Span& keys = sequence.keys;
    diagonal = first_key + sequence.queries.length - keys.length;
    key_rows = keys.extent - first_key;
    real_key_rows = keys.length - first_key;
    if constexpr (kHasNarrowRange<Element>) {
      grad_lift =
          keys.length > 0 ? score_grad_lift<Element>(params.bounds, sequence, head / params.items_per_kv) : 0;
    }
    const int grad_head = params.writes_partials ? head : head / params.items_per_kv;
    dk_offset = params.dk.offset(sequence.batch, keys.start + first_key, grad_head);
    dv_offset = params.dv.offset(sequence.batch, keys.start + first_key, grad_head);
    this->hold_place(params.variant, {sequence.number, 0, 0, first_key});
  }

  /// Where the thread's scores with the queries from `first_query` lie.
  __device__ PairSites sites(const auto& params, float head_value, int head, int key, int first_query) const {
    const Pair first = this->place();
    return {{first_query - diagonal - key, -1.f, head_value},
            params.variant,
            {first.batch, head, first_query, first.key + key}};
  }

  /// Applies the score policy to the products. A policy that stages its bias needs that tile.
  __device__ void shape(Scores& scores, Scores& slopes, const auto& params, float head_value, int head,
                        int key, int first_query, const auto&... bias) const {
    shape_scores<Score>(scores, slopes, params.scales,
                        with_bias(sites(params, head_value, head, key, first_query), bias...));
  }

  /// An infinite LSE hides the queries past the end, but not if a score function gives them NaN.
  static __device__ bool has_stray_queries(const auto& params, int first_query) {
    return Score::kUnscales && params.variant.last_query - first_query < Traits::kStepRows - 1;
  }

  /// P times the score policy's derivative, which a traced function may make NaN at a hidden pair.
  static __device__ float times_slope(float weight, float slope) {
    if constexpr (!Score::kHasSlope) return weight;
    return Score::kReadsPair ? chain(weight, slope) : weight * slope;
  }

  /// Which of the thread's weights dropout keeps.
  __device__ Kept kept_weights(const auto& params, int head, int key, int first_query) const {
    if constexpr (Score::kDrops) {
      return {this->stream.after(head), params.variant.dropout.rate, this->place().key + key, first_query};
    } else {
      return {};
    }
  }

  __device__ void mask(Scores& exponents, const auto& params, int key, int first_query) const {
    walk.hide(exponents, params.band, diagonal + key - first_query, key, real_key_rows);
    const int queries = params.variant.last_query + 1 - first_query;
    if constexpr (Score::kUnscales) mask_from(exponents, {queries, queries});
  }

  __device__ float lse_shift(bool has_large_lse) const {
    return foveal::lse_shift<Element>(grad_lift, has_large_lse);
  }

  template <class Params>
  __device__ void to_exponents(Scores& scores, const Params& params, const auto& lse, bool has_large_lse,
                               int head, int key, int first_query) const {
    foveal::to_exponents<Traits>(scores, params, lse, has_large_lse, grad_lift,
                                 sites(params, 0.f, head, key, Score::kUnscales ? anew(first_query) : 0));
  }

  /// Whether P needs another scale than dS. A whole warp calls it.
  __device__ bool lifts_weights() const {
    return kHasNarrowRange<Element> && uniform(grad_lift) < kLeastWeightLift;
  }

  /// Takes such weights to the scale of P, and rounds those that are `kept` for the GEMM of dV.
  __device__ Fragment<Traits::kStepRows> round_weights(const Scores& weights, bool lifts_weights,
                                                       Kept kept) const {
    Fragment<Traits::kStepRows> rounded = lifts_weights ? lift(weights) : to_fragment<Element>(weights);
    if constexpr (Score::kDrops) kept.apply(rounded);
    return rounded;
  }

  template <class Params>
  __device__ float grad_unit(const Params& params) const {
    return foveal::grad_unit<Element>(params, grad_lift);
  }

  /// These write the columns from `column` on.
  template <int kColumns, class Params>
  __device__ void write_dk(const Params& params, const Accumulator<kColumns>& sums, int key,
                           int column = 0) const {
    write(sums, grad_unit(params), params.dk, dk_offset + column, params.head_dim - column, key,
          params.writes_partials);
  }

  template <int kColumns, class Params>
  __device__ void write_dv(const Params& params, const Accumulator<kColumns>& sums, int key,
                           int column = 0) const {
    const float unit = kHasNarrowRange<Element> ? power_of_two(-larger(grad_lift, kLeastWeightLift)) : 1.f;
    write(sums, Score::kDrops ? unit * params.variant.dropout.factor : unit, params.dv, dv_offset + column,
          params.value_dim - column, key, params.writes_partials);
  }

 private:
  __device__ Fragment<Traits::kStepRows> lift(Scores weights) const {
    const float factor = power_of_two(kLeastWeightLift - grad_lift);
    weights.scale_rows({factor, factor});
    return to_fragment<Element>(weights);
  }

  template <int kColumns>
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

}  // namespace foveal
