// How q·k becomes a score. Shared by the CPU and both GPU back ends.
//
// A score is `outer` times a shaped product. `outer` is positive, so a kernel can fold it into the
// exponential. A policy shapes the product by a list of steps, and plain attention has none. score_steps.hpp
// has the steps.
#pragma once

#include "base/integer.hpp"

namespace foveal {

struct ScoreScales {
  float inner;
  float outer;
};

/// A number for each head of each sequence, such as ALiBi's slope.
struct HeadValues {
  const float* values;  // [sequence, head]; null if no step reads them
  int sequence_stride;
  float factor;  // 1 / outer, which gives them the unit of a shaped product

  constexpr float of(int sequence, int head) const {
    return values != nullptr ? values[i64{sequence} * sequence_stride + head] * factor : 0.f;
  }
};

/// Where a score lies. `Number` is a float on a GPU, and a vector of them on the CPU.
template <class Number>
struct ScoreSite {
  Number lag;  // how far the key is before the query's own, with the last query aligned to the last key
  Number head_value;
};

/// The defaults of a step. Each also has a `kName`, by which the host spells it, and
///
///   template <class Math, class Number>
///   static Number apply(Number x, const ScoreScales& scales, const ScoreSite<Number>& site);
///
/// `Math` has the back end's `product`, `multiply_add`, `abs` and `tanh`. The forward and the backward must
/// get the same bits from a step, so it leaves the compiler no product to fuse.
struct ScoreStep {
  /// Whether it has `slope<Math>(y)`, its derivative where its result is y. That leaves out `inner`. Its
  /// magnitude must not pass 1, on which the bound on dS in flash/range.cuh relies.
  static constexpr bool kHasSlope = false;
  static constexpr bool kReadsHeadValue = false;
  /// What it takes of a thread's registers in the forward, beside the scores.
  static constexpr int kRegisters = 0;
  /// These mark the steps of variant_steps.cuh, which are for GPUs. Such a step has
  /// `apply(x, slope, const PairSite&)` instead.
  static constexpr bool kReadsPair = false;
  static constexpr bool kUnscales = false;
  static constexpr bool kStagesBias = false;
  static constexpr bool kDrops = false;
  static constexpr bool kRecordsMaximum = false;
};

template <class... Steps>
struct ScorePolicy {
  static constexpr bool kIsPlain = sizeof...(Steps) == 0;
  static constexpr bool kHasSlope = (Steps::kHasSlope || ...);
  static constexpr bool kReadsHeadValue = (Steps::kReadsHeadValue || ...);
  static constexpr bool kReadsPair = (Steps::kReadsPair || ...);
  static constexpr bool kUnscales = (Steps::kUnscales || ...);
  static constexpr bool kStagesBias = (Steps::kStagesBias || ...);
  static constexpr bool kDrops = (Steps::kDrops || ...);
  static constexpr bool kRecordsMaximum = (Steps::kRecordsMaximum || ...);

  /// Shapes `x`, and multiplies `slope` by the derivative.
  template <class Math, class Number>
  static void apply(Number& x, Number& slope, const ScoreScales& scales, const auto& site) {
    for_each([&]<class Step>(Step, int) {
      if constexpr (Step::kReadsPair) {
        Step::apply(x, slope, site);
      } else {
        x = Step::template apply<Math>(x, scales, site);
        if constexpr (Step::kHasSlope) slope *= Step::template slope<Math>(x);
      }
    });
  }

  /// Calls `visit(step, its place in the list)`.
  template <class Visit>
  static constexpr void for_each([[maybe_unused]] Visit visit) {
    [[maybe_unused]] int place = 0;
    (visit(Steps{}, place++), ...);
  }
};

}  // namespace foveal
