#include "foveal/variant_attention.hpp"

#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "backends/registry.hpp"
#include "foveal/error.hpp"
#include "ops/expression.hpp"
#include "ops/flash_attention.hpp"
#include "ops/mask.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace ops;

PairShape pairs_of(const FlashAttentionInputs& inputs) {
  return {inputs.q.size(0), inputs.q.size(2), inputs.q.size(1), inputs.k.size(1)};
}

void check_mask(const MaskPlan& mask, const PairShape& pairs) {
  const Dims planned = {mask.cells.size(0), mask.cells.size(1), mask.query_length, mask.key_length};
  if ((planned[0] != 1 && planned[0] != pairs.batch) || (planned[1] != 1 && planned[1] != pairs.heads) ||
      planned[2] != pairs.queries || planned[3] != pairs.keys) {
    throw ValueError("mask has shape " + to_string(planned) + "; expected [B or 1, H or 1, Sq, Sk] = " +
                     to_string({pairs.batch, pairs.heads, pairs.queries, pairs.keys}));
  }
  check_mask_plan(mask);
}

void check_variant(const FlashAttentionInputs& inputs, const AttentionVariant& variant) {
  if (std::isnan(variant.dropout_p) || variant.dropout_p < 0 || variant.dropout_p > 1)
    throw ValueError("dropout_p is " + std::to_string(variant.dropout_p) +
                     "; expected a probability from 0 to 1");
  if (variant.dropout_p > 0 && !variant.dropout_seed)
    throw ValueError(
        "dropout_p is not 0, but there is no dropout_seed; a backward needs that of its forward");
  check_shape({"dropout_seed", variant.dropout_seed}, {1}, "[1]");
  if (inputs.selected) throw ValueError("selected keys were given; only flash_attention_forward takes them");

  const bool has_score_mod = !variant.score_mod.text.empty();
  const auto& [text, head, query, key, table] = variant.score_mod;
  if (!has_score_mod && (head.floats || query.floats || key.floats || table.floats))
    throw ValueError("a score_mod has features, but no text");
  if (!variant.mask && !variant.bias && !has_score_mod) return;
  if (inputs.packed) {
    throw ValueError(
        "a packed batch takes no mask, bias or score_mod; pass it as one sequence, with its documents in the "
        "mask");
  }
  const PairShape pairs = pairs_of(inputs);
  if (variant.mask) check_mask(*variant.mask, pairs);
  check_broadcast({"bias", variant.bias}, {pairs.batch, pairs.heads, pairs.queries, pairs.keys},
                  "[B,H,Sq,Sk]");
  if (variant.bias && variant.bias->dtype() != inputs.q.dtype() && variant.bias->dtype() != DType::kFloat32) {
    throw TypeError("bias has dtype " + to_string(variant.bias->dtype()) + "; expected that of q, " +
                    to_string(inputs.q.dtype()) + ", or float32");
  }
  if (has_score_mod) check_expression(variant.score_mod, ExpressionKind::kScore, pairs);
}

// A field reaches the PyTorch operators of both directions in this order, so add it last.
void describe_variant(Fields& fields, const FlashAttentionInputs& inputs, AttentionVariant& variant) {
  fields.group(variant.mask, "a mask needs both of its tensors", describe_mask);
  fields.read("bias", variant.bias, "[Bb,Hb,Sqb,Skb]", kAnyFloat);
  describe_expression(fields, variant.score_mod);
  fields.option("dropout_p", variant.dropout_p);
  fields.read("dropout_seed", variant.dropout_seed, "[1]", kInt64);
  if (fields.checking()) check_variant(inputs, variant);
}

void describe_forward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                      AttentionVariant& variant, FlashAttentionOutputs& outputs, VariantOutputs& more) {
  flash::describe_forward(fields, inputs, options, outputs);
  describe_variant(fields, inputs, variant);
  fields.write("max_logits", more.max_logits, "[H]", kFloat32);
}

void describe_backward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                       AttentionVariant& variant, FlashAttentionOutputs& outputs,
                       FlashAttentionOutputGrads& output_grads, FlashAttentionInputGrads& grads,
                       VariantGrads& more) {
  flash::describe_backward(fields, inputs, options, outputs, output_grads, grads);
  describe_variant(fields, inputs, variant);
  fields.write("dbias", more.dbias, "[Bb,Hb,Sqb,Skb]", like("bias"));
  fields.write("dhead_floats", more.dhead_floats, "[B4,H4,n4]", like("head_floats"));
  fields.write("dquery_floats", more.dquery_floats, "[B5,H5,n5,Sq]", like("query_floats"));
  fields.write("dkey_floats", more.dkey_floats, "[B6,H6,n6,Sk]", like("key_floats"));
  fields.write("dtable_floats", more.dtable_floats, "[n7]", like("table_floats"));
}

TensorView stage_bias(Staging& staging, const TensorView& bias) {
  const auto fits = [&](int axis) {
    return bias.size(axis) == 1 || (bias.stride(axis) >= 0 && bias.stride(axis) <= kMaxTokens);
  };
  return fits(2) && fits(3) ? bias : staging.contiguous(bias, bias.dtype());
}

void stage_variant(Staging& staging, const AttentionVariant& variant, FlashAttentionProblem& problem) {
  if (variant.mask)
    problem.mask = PlannedMask{stage_mask_cells(staging, *variant.mask), variant.mask->seen_cells};
  if (variant.bias)
    problem.bias = stage_bias(staging, *variant.bias)
                       .expand({problem.q.size(0), problem.q.size(2), problem.q.size(1), problem.k.size(1)});
  if (!variant.score_mod.text.empty()) problem.score_mod = stage_expression(staging, variant.score_mod);
  if (const double p = variant.dropout_p; p > 0) {
    problem.dropout = {.seed = staging.elements<i64>(variant.dropout_seed, DType::kInt64),
                       .rate = DropoutRate::of(p),
                       .factor = p < 1 ? static_cast<float>(1 / (1 - p)) : 1};
  }
}

/// Gives a back end a sum for each sequence and head, and adds up those that the gradient has only once.
class BroadcastGrads {
 public:
  explicit BroadcastGrads(const Context& context) : context_(context) {}

  TensorView sums_for(const TensorView& grad, Dims shape) {
    Tensor sums = runtime::allocate_scratch(context_, shape, DType::kFloat32, grad.device());
    runtime::fill(context_, sums, 0);
    const TensorView first = sums;
    for (int axis = grad.rank() - 1; axis >= 0; --axis) {
      if (shape[axis] == grad.size(axis)) continue;
      shape[axis] = 1;
      const Tensor total = runtime::allocate_scratch(context_, shape, DType::kFloat32, grad.device());
      steps_.push_back({std::exchange(sums, total), total, axis});
    }
    steps_.push_back({sums, grad, std::nullopt});
    return first;
  }

  void write_back() const {
    for (const auto& [from, to, axis] : steps_) {
      if (axis) {
        runtime::sum_last_axis(context_, from.transpose(*axis, -1), to.transpose(*axis, -1).select(-1, 0));
      } else {
        runtime::copy(context_, from, to);
      }
    }
  }

 private:
  struct Step {
    Tensor from;
    TensorView to;
    std::optional<int> summed_axis;
  };

  const Context& context_;
  std::vector<Step> steps_;
};

ScoreInputGrads stage_grads(Staging& staging, BroadcastGrads& broadcast, const PairShape& pairs,
                            const VariantGrads& grads) {
  ScoreInputGrads staged;
  const auto sums = [&](const TensorView& grad, std::int64_t rows, std::int64_t columns) {
    return broadcast.sums_for(grad, {pairs.batch, pairs.heads, rows, columns});
  };
  if (const auto& dbias = grads.dbias; dbias && dbias->size(3) == 1) {
    staged.bias_by_query = sums(*dbias, pairs.queries, 1);
  } else if (dbias && dbias->size(2) == 1) {
    staged.bias_by_key = sums(*dbias, 1, pairs.keys);
  } else {
    staged.bias_by_pair = staging.contiguous_result(dbias, dbias ? dbias->dtype() : DType::kFloat32);
  }
  if (const auto& grad = grads.dhead_floats)
    staged.head_floats = sums(grad->unsqueeze(3), grad->size(2), pairs.queries);
  if (const auto& grad = grads.dquery_floats) staged.query_floats = sums(*grad, grad->size(2), pairs.queries);
  if (const auto& grad = grads.dkey_floats) staged.key_floats = sums(*grad, grad->size(2), pairs.keys);
  staged.table_floats = staging.contiguous_result(grads.dtable_floats, DType::kFloat32);
  return staged;
}

}  // namespace

void variant_attention_forward(const Context& context, const FlashAttentionInputs& inputs,
                               const FlashAttentionOptions& options, const AttentionVariant& variant,
                               const FlashAttentionOutputs& outputs, const VariantOutputs& variant_outputs) {
  if (!check(context, describe_forward, inputs, options, variant, outputs, variant_outputs)) return;
  constexpr double kNoLogit = -std::numeric_limits<double>::infinity();
  if (flash::is_empty(inputs)) {
    if (variant_outputs.max_logits) runtime::fill(context, *variant_outputs.max_logits, kNoLogit);
    return flash::finish_empty(context, inputs, outputs);
  }

  Staging staging(context);
  FlashAttentionProblem problem = flash::stage_forward(staging, inputs, options, outputs);
  stage_variant(staging, variant, problem);
  problem.max_logits = staging.result_in_scratch(variant_outputs.max_logits);
  if (problem.max_logits) runtime::fill(context, *problem.max_logits, kNoLogit);
  backends::run(context, inputs.q.device(), problem);
  staging.write_back();
}

void variant_attention_backward(const Context& context, const FlashAttentionInputs& inputs,
                                const FlashAttentionOptions& options, const AttentionVariant& variant,
                                const FlashAttentionOutputs& outputs,
                                const FlashAttentionOutputGrads& output_grads,
                                const FlashAttentionInputGrads& input_grads,
                                const VariantGrads& variant_grads) {
  if (!check(context, describe_backward, inputs, options, variant, outputs, output_grads, input_grads,
             variant_grads))
    return;
  if (flash::is_empty(inputs)) {
    const auto& [dbias, dhead, dquery, dkey, dtable] = variant_grads;
    for (const std::optional<TensorView>& grad : {dbias, dhead, dquery, dkey, dtable}) {
      if (grad) runtime::fill(context, *grad, 0);
    }
    return flash::finish_empty(context, inputs, outputs, output_grads, input_grads);
  }

  Staging staging(context);
  BroadcastGrads broadcast(context);
  FlashAttentionGradProblem problem =
      flash::stage_backward(staging, inputs, options, outputs, output_grads, input_grads);
  stage_variant(staging, variant, problem.forward);
  if (!inputs.packed) problem.score_inputs = stage_grads(staging, broadcast, pairs_of(inputs), variant_grads);
  backends::run(context, inputs.q.device(), problem);
  staging.write_back();
  broadcast.write_back();
}

FOVEAL_ENTRY(variant_attention_forward, describe_forward, foveal::variant_attention_forward)
FOVEAL_ENTRY(variant_attention_backward, describe_backward, foveal::variant_attention_backward)

}  // namespace foveal
