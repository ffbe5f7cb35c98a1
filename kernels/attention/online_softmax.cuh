// The softmax of a thread's two rows, taken one tile of scores at a time.
//
// Exponents are measured from a reference that follows the row's maximum lazily: it moves only when a score
// passes it by a factor of 2^kSlack. Most tiles thus need no exchange between lanes and no rescaling.
//
// A row's own scores alone decide when its reference moves, and a tile that it does not see changes nothing.
// Its bits therefore do not depend on the other rows of its warp.
#pragma once

#include "base/fragment.cuh"

namespace foveal {

/// Up to this size, a base-2 exponent may be formed as one fused score * scale - reference. Beyond it, the
/// rounding of the reference would show, and the subtraction comes first.
inline constexpr float kLargestFusedExponent = 256.f;

struct RowTotal {
  float lse;
  float factor;  // normalises the row's weighted sum; 0 if it saw no key
};

/// Ends a row whose weights exp(score - top) add up to `sum`. A row without a sink has one of -inf.
__device__ inline RowTotal total_of_row(float top, float sum, float sink) {
  if (sum == 0.f || sink == kInfinity) return {sink, 0.f};
  const float joint_top = fmaxf(top, sink);
  const float weight = fast_exp(top - joint_top);
  const float joint_sum = fmaf(sum, weight, fast_exp(sink - joint_top));
  return {joint_top + __logf(joint_sum), weight * fast_reciprocal(joint_sum)};
}

/// The sink's probability, exp(sink - lse). An infinite sink has it all.
__device__ inline float sink_share(float sink, float lse) { return sink == lse ? 1.f : expf(sink - lse); }

/// `Element` is the type to which the weights will be rounded.
template <class Element>
class OnlineSoftmax {
 public:
  /// Weights are 2^kLift times too large, which keeps the many small ones of a long row within fp16's range.
  static constexpr float kLift = kHasNarrowRange<Element> ? 7.f : 0.f;
  static constexpr float kUnlift = 1.f / (1 << static_cast<int>(kLift));

  /// Replaces scores by unnormalised weights, at most 2^(kSlack + kLift). `scale` is positive. Returns, for
  /// the whole warp, whether what was summed under earlier weights must be multiplied by `corrections`.
  template <int kColumns>
  __device__ bool advance(Accumulator<kColumns>& scores, float scale, float (&corrections)[2]) {
    const Step step = follow(scores, scale, corrections);
    exponentiate(scores, scale, step);
    return step.moves;
  }

  struct Step {
    bool moves;
    float offset[2];  // of the base-2 exponents
  };

  /// The first half of `advance`, which moves the references. `kScreens` changes no weight. It is faster on
  /// Hopper where they seldom move, but keeps no `largest`.
  template <bool kScreens = false, int kColumns>
  __device__ Step follow(Accumulator<kColumns>& scores, float scale, float (&corrections)[2]) {
    const float scale2 = scale * kLog2E;
    float tile_top[2];
    const bool moves = (!kScreens || may_pass_limits(scores)) && passes_limits(scores, tile_top);

    float offset[2] = {fmaf(reference_[0], scale2, -kLift), fmaf(reference_[1], scale2, -kLift)};
    if (moves) {
      float origin[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // A row that stays gets a correction of exactly 1, and the same exponents as outside this branch.
        const float row_top = lanes_max<4>(tile_top[half]);
        const bool stays = row_top <= limit_[half];
        const float moved = stays ? reference_[half] : fmaxf(reference_[half], row_top);
        const float finite = moved == -kInfinity ? 0.f : moved;
        corrections[half] = fast_exp2((reference_[half] - finite) * scale2);
        sum_[half] = __fmul_rn(sum_[half], corrections[half]);
        reference_[half] = moved;
        const bool may_fuse = fabsf(moved * scale2) <= kLargestFusedExponent;
        limit_[half] = may_fuse ? fmaf(kSlack, fast_reciprocal(scale2), moved) : kNaN;
        origin[half] = stays ? 0.f : finite;
        offset[half] = stays ? offset[half] : -kLift;
      }
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= origin[scores.half_of(i)];
    }
    return {moves, {offset[0], offset[1]}};
  }

  /// The second half.
  template <int kColumns>
  __device__ void exponentiate(Accumulator<kColumns>& scores, float scale, const Step& step) {
    const float scale2 = scale * kLog2E;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale2, -step.offset[scores.half_of(i)]));
      sum_[scores.half_of(i)] += scores[i];
    }
  }

  __device__ RowTotal finish(int half, float scale, float sink) const {
    // The backward must be able to reproduce the rounding of this product, so it is never fused.
    const RowTotal total = total_of_row(__fmul_rn(reference_[half], scale), sum(half), sink);
    return {total.lse, total.factor * kUnlift};
  }

  /// The row so far: the sum of its weights times kUnlift, and the unscaled score for which that adds 1.
  __device__ float sum(int half) const { return lanes_sum<4>(sum_[half]) * kUnlift; }
  __device__ float reference(int half) const { return reference_[half]; }

  /// The largest unscaled score among this thread's columns. It costs nothing unless it is asked for.
  __device__ float largest(int half) const { return largest_[half]; }

 private:
  static constexpr float kSlack = 8.f;

  /// Whether any score of the warp passes its row's limit. `tile_top` gets the thread's largest.
  template <int kColumns>
  __device__ bool passes_limits(const Accumulator<kColumns>& scores, float (&tile_top)[2]) {
    float top[2][2];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      float& chain = top[scores.half_of(i)][i % 2];
      chain = i < 4 ? scores[i] : fmaxf(chain, scores[i]);
    }
    tile_top[0] = fmaxf(top[0][0], top[0][1]);
    tile_top[1] = fmaxf(top[1][0], top[1][1]);
    largest_[0] = fmaxf(largest_[0], tile_top[0]);
    largest_[1] = fmaxf(largest_[1], tile_top[1]);
    return any_passes(tile_top[0], tile_top[1]);
  }

  /// The same for max(score, 0), whose bits are in the order of integers. Hopper takes the largest of three
  /// integers in one instruction, but only of two floats.
  template <int kColumns>
  __device__ bool may_pass_limits(const Accumulator<kColumns>& scores) const {
    int top[2][2] = {};
#pragma unroll
    for (int i = 0; i < scores.kSize; i += 2) {
      int& chain = top[scores.half_of(i)][i / 4 % 2];
      chain = max(max(chain, __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
    }
    return any_passes(__int_as_float(max(top[0][0], top[0][1])), __int_as_float(max(top[1][0], top[1][1])));
  }

  __device__ bool any_passes(float first, float second) const {
    const bool holds = first <= limit_[0] && second <= limit_[1];
    return __any_sync(kAllLanes, !holds);
  }

  float reference_[2] = {-kInfinity, -kInfinity};  // an unscaled score
  float limit_[2] = {kNaN, kNaN};                  // the largest score it serves; NaN serves none
  float sum_[2] = {0.f, 0.f};                      // of this thread's columns
  float largest_[2] = {-kInfinity, -kInfinity};
};

}  // namespace foveal
