// The steps of a score policy that need to know their pair, and those that act around the softmax. They
// follow the steps of score_steps.hpp.
#pragma once

#include "variants/kept_weights.cuh"
#include "variants/score_policy.cuh"

namespace foveal {

struct PairStep : ScoreStep {
  static constexpr bool kReadsPair = true;
};

/// Applies the outer scale, since a bias and a score function work on the score itself.
struct Unscale : PairStep {
  static constexpr bool kUnscales = true;

  static __device__ void apply(float& x, float& /*slope*/, const PairSite& site) {
    x = __fmul_rn(x, site.inputs.unit);
  }
};

template <class Policy>
__device__ float lse_remainder(const PairSite& site) {
  if constexpr (!Policy::kUnscales) return 0.f;
  const auto& [batch, head, query, key] = site.pair;
  const VariantInputs& inputs = site.inputs;
  return inputs.lse_remainders[(i64{batch} * inputs.heads + head) * (inputs.last_query + 1) + query];
}

/// `Type` is float or a 16-bit element.
template <class Type>
struct Bias : PairStep {
  static __device__ void apply(float& x, float& /*slope*/, const PairSite& site) {
    const void* bias = site.inputs.bias.address(site.pair, site.rows_are_keys);
    if constexpr (sizeof(Type) == sizeof(float)) {
      x = __fadd_rn(x, __ldg(static_cast<const float*>(bias)));
    } else {
      x = __fadd_rn(x, Type::unpack(__ldg(static_cast<const u16*>(bias))).x);
    }
  }
};

/// A bias that reaches the kernel in tiles, through TMA. `Type` is a 16-bit element.
template <class Type>
struct StagedBias : PairStep {
  static constexpr bool kStagesBias = true;

  static __device__ void apply(float& x, float& /*slope*/, const StagedSite& site) {
    const float2 pair = Type::unpack(site.bias_pair);
    x = __fadd_rn(x, site.is_second ? pair.y : pair.x);
  }
};

/// For what depends on the score, which the rounding of Q and K has made inexact already. Everything else is
/// exact, since it may be rounded to an index.
struct FastMath : ExactMath {
  static __device__ float quotient(float a, float b) { return __fdividef(a, b); }
  static __device__ float exp(float x) { return fast_exp(x); }
  static __device__ float log(float x) { return __logf(x); }
  static __device__ float tanh(float x) { return fast_tanh(x); }
};

/// A traced score function.
template <Instruction... kList>
struct ScoreMod : PairStep {
  static constexpr int kCount = sizeof...(kList);
  static constexpr Instruction kInstructions[] = {kList...};
  static constexpr ExpressionFacts kFacts{kInstructions, kCount};
  static constexpr bool kHasSlope = !kFacts.shifts_score[kCount - 1];

  /// The result of every instruction, for one pair.
  class Trace {
   public:
    __device__ Trace(float score, const PairSite& site) {
      for_each_index<0, kCount>([&]<int kAt>() { values_[kAt] = evaluate<kAt>(score, site); });
    }

    __device__ float result() const { return values_[kCount - 1].f; }

    /// Carries a gradient back from the result, and calls `use<number>(gradient, index in a table)` for each
    /// instruction that reads a float.
    template <class Use>
    __device__ void differentiate(float gradient, Use use) const {
      float gradients[kCount];
#pragma unroll
      for (float& each : gradients) each = -0.f;  // Adding to -0 costs nothing.
      gradients[kCount - 1] = gradient;
      for_each_index<0, kCount>([&]<int kFromEnd>() {
        constexpr int kAt = kCount - 1 - kFromEnd;
        constexpr Instruction kOwn = kInstructions[kAt];
        if constexpr (is_leaf(kOwn.op) && operation_of(kOwn.op).result == 'f') {
          use.template operator()<kAt>(gradients[kAt], operand<kAt, 0>().i);
        } else if constexpr (operation_of(kOwn.op).result == 'f') {
          for_each_index<0, 3>([&]<int kWhich>() {
            if constexpr (kInstructions[kAt].takes(kWhich, 'f')) {
              constexpr int kOperand = kInstructions[kAt].operands[kWhich];
              gradients[kOperand] +=
                  chain(gradients[kAt], derivative_of<kInstructions[kAt].op, kFacts.reads_score[kAt], kWhich>(
                                            operand<kAt, 0>(), operand<kAt, 1>(), values_[kAt].f));
            }
          });
        }
      });
    }

   private:
    template <int kAt, int kWhich>
    __device__ Value operand() const {
      constexpr int kOperand = kInstructions[kAt].operands[kWhich];
      if constexpr (kInstructions[kAt].takes_value(kWhich)) {
        return values_[kOperand];
      } else {
        return {};
      }
    }

    template <int kAt>
    __device__ Value evaluate(float score, const PairSite& site) const {
      constexpr Instruction kOwn = kInstructions[kAt];
      Value value;
      if constexpr (kOwn.op == Op::kKey) {
        value.i = site.unclamped_key;
      } else if constexpr (is_leaf(kOwn.op)) {
        value =
            leaf_of<kOwn.op>(kOwn.operands[0], site.inputs.score_mod, site.pair, score, operand<kAt, 0>().i);
      } else if constexpr ((kOwn.op == Op::kDiv || kOwn.op == Op::kMod) &&
                           kFacts.bits[kOwn.operands[0]] < 32) {
        value.i = divide_narrow<kOwn.op>(operand<kAt, 0>().i, operand<kAt, 1>().i);
      } else {
        value = value_of<kOwn.op, kFacts.reads_score[kAt]>(operand<kAt, 0>(), operand<kAt, 1>(),
                                                           operand<kAt, 2>());
      }
      // This lets the compiler use 32-bit arithmetic.
      if constexpr (kFacts.bits[kAt] < 32) value.i = static_cast<int>(value.i);
      return value;
    }

    /// A 64-bit division takes ten times as long. Any divisor beyond 32 bits gives the same quotient as the
    /// largest within them.
    template <Op kOp>
    static __device__ i64 divide_narrow(int a, i64 b) {
      constexpr i64 kLargest = 0x7fffffff;
      const i64 quotient = expression::floor_quotient(a, static_cast<int>(clamped(b, -kLargest, kLargest)));
      return kOp == Op::kDiv ? quotient : b == 0 ? 0 : a - b * quotient;
    }

    // The compiler resolves the `switch` once in each of these, and not at every use.
    template <Op kOp>
    static __device__ Value leaf_of(int literal, const ExpressionInputs& inputs, Pair pair, float score,
                                    i64 index) {
      return read_leaf({kOp, {literal}}, inputs, pair, score, index);
    }
    template <Op kOp, bool kIsFast>
    static __device__ Value value_of(Value a, Value b, Value c) {
      return kIsFast ? compute<FastMath>(kOp, a, b, c) : compute(kOp, a, b, c);
    }
    template <Op kOp, bool kIsFast, int kWhich>
    static __device__ float derivative_of(Value a, Value b, float y) {
      return kIsFast ? derivative<FastMath>(kOp, kWhich, a, b, y) : derivative(kOp, kWhich, a, b, y);
    }

    Value values_[kCount];
  };

  static __device__ void apply(float& x, float& slope, const PairSite& site) {
    const Trace trace(x, site);
    x = trace.result();
    if constexpr (kHasSlope) {
      float by_score = -0.f;
      trace.differentiate(1.f, [&]<int kAt>(float gradient, i64) {
        if constexpr (kInstructions[kAt].op == Op::kScore) by_score += gradient;
      });
      slope *= by_score;
    }
  }
};

/// Has the kernels drop weights after the softmax.
struct Drop : PairStep {
  static constexpr bool kDrops = true;
  static __device__ void apply(float&, float&, const PairSite&) {}
};

/// Has the forward record the largest score of each head.
struct MaxLogit : PairStep {
  static constexpr bool kRecordsMaximum = true;
  static __device__ void apply(float&, float&, const PairSite&) {}
};

/// Where a work item lies, which takes no room unless the policy needs it.
template <class Policy, bool = Policy::kReadsPair>
struct HeldPlace {
  __device__ void hold_place(const VariantInputs&, const Pair&) {}
  __device__ Pair place() const { return {}; }
};

template <class Policy>
struct HeldPlace<Policy, true> {
  __device__ void hold_place(const VariantInputs& inputs, const Pair& pair) {
    first_pair = pair;
    if constexpr (Policy::kDrops)
      stream = DropoutStream::of(*inputs.dropout.seed, pair.batch, inputs.heads, pair.head);
  }
  /// Its first pair. In a packed batch, `batch` is the number of the sequence.
  __device__ Pair place() const { return first_pair; }

  Pair first_pair;
  DropoutStream stream;
};

}  // namespace foveal
