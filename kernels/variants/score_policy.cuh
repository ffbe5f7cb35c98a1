// Applies a score policy to a tile of q·k in registers.
#pragma once

#include "base/fragment.cuh"
#include "variants/score_steps.hpp"
#include "variants/variant_inputs.hpp"

namespace foveal {

struct DeviceMath {
  static __device__ float product(float a, float b) { return __fmul_rn(a, b); }
  static __device__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  static __device__ float abs(float x) { return fabsf(x); }
  static __device__ float tanh(float x) { return fast_tanh(x); }
};

/// The sites of a thread's scores, from that of its first row and the tile's first column.
struct TileSites {
  int lag = 0;
  float lag_per_row = 0;  // 1 if the rows are queries and the columns keys, and -1 the other way round
  float head_value = 0;

  /// That of value `i`. Lags are whole numbers, so every tile finds the same.
  template <int kColumns>
  __device__ ScoreSite<float> of(const Accumulator<kColumns>& scores, int i) const {
    const float first = lag - static_cast<int>(lag_per_row) * fragment_column();
    return {first + lag_per_row * (8 * scores.half_of(i) - scores.column_of(i)), head_value};
  }
};

/// A site that also knows its pair.
struct PairSite : ScoreSite<float> {
  const VariantInputs& inputs;
  Pair pair;  // the nearest that exists, so that what is read for it does too
  int unclamped_key;
  bool rows_are_keys;
};

struct PairSites : TileSites {
  const VariantInputs& inputs;
  Pair corner;

  template <int kColumns>
  __device__ PairSite of(const Accumulator<kColumns>& scores, int i) const {
    const int down = 8 * scores.half_of(i);
    const int across = fragment_column() + scores.column_of(i);
    const int query = corner.query + (lag_per_row > 0 ? down : across);
    const int key = corner.key + (lag_per_row > 0 ? across : down);
    return {TileSites::of(scores, i),
            inputs,
            {corner.batch, corner.head, smaller(query, inputs.last_query), smaller(key, inputs.last_key)},
            key,
            lag_per_row < 0};
  }
};

/// A site whose bias the kernel has brought into a register.
struct StagedSite : PairSite {
  u32 bias_pair;
  bool is_second;  // of the two elements
};

struct StagedSites : PairSites {
  const u32* bias;  // a Fragment's pairs

  template <int kColumns>
  __device__ StagedSite of(const Accumulator<kColumns>& scores, int i) const {
    return {PairSites::of(scores, i), bias[i / 2], i % 2 == 1};
  }
};

__device__ inline PairSites with_bias(const PairSites& sites) { return sites; }

template <int kColumns>
__device__ StagedSites with_bias(const PairSites& sites, const Fragment<kColumns>& bias) {
  return {sites, bias.pairs};
}

/// Shapes the products, and gives the derivatives if the policy has any.
template <class Policy, int kColumns, class Sites>
__device__ void shape_scores(Accumulator<kColumns>& scores, Accumulator<kColumns>& slopes,
                             const ScoreScales& scales, const Sites& sites) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    slopes[i] = 1.f;
    Policy::template apply<DeviceMath>(scores[i], slopes[i], scales, sites.of(scores, i));
  }
}

template <class Policy, int kColumns, class Sites = TileSites>
__device__ void shape_scores(Accumulator<kColumns>& scores, const ScoreScales& scales,
                             const Sites& sites = {}) {
  Accumulator<kColumns> unused;
  shape_scores<Policy>(scores, unused, scales, sites);
}

/// A work item's head value, which takes no room unless the policy reads it.
template <class Policy, bool = Policy::kReadsHeadValue>
struct HeldHeadValue {
  __device__ void read_head_value(const HeadValues&, int, int) {}
  __device__ float head_value() const { return 0.f; }
};

template <class Policy>
struct HeldHeadValue<Policy, true> {
  __device__ void read_head_value(const HeadValues& values, int sequence, int head) {
    value = values.of(sequence, head);
  }
  __device__ float head_value() const { return value; }

  float value;
};

/// The logarithm of a score's weight. The product is rounded as in the forward's LSE, so that the difference
/// is exact even between huge scores.
__device__ inline float log_weight(float score, float scale, float lse) {
  return min_or_nan(__fmul_rn(score, scale) - lse, 0.f);
}

}  // namespace foveal
