#include "backends/gpu/flash_variant.hpp"

#include <cstdint>

namespace foveal::gpu {
namespace {

using ops::FlashAttentionProblem;

// Addresses and loads in flight, or the state of the draws.
constexpr int kPairRegisters = 24;

}  // namespace

bool is_unscaled(const FlashAttentionProblem& problem) { return problem.bias || problem.score_mod; }

bool reads_pairs(const FlashAttentionProblem& problem) { return is_unscaled(problem) || problem.dropout; }

bool can_stage_bias(const FlashAttentionProblem& problem) {
  if (!problem.bias || problem.bias->dtype() == DType::kFloat32) return false;
  const TensorView& bias = *problem.bias;
  const auto is_aligned = [&](int axis) {
    return bias.size(axis) == 1 || (bias.stride(axis) >= 0 && bias.stride(axis) % 8 == 0);
  };
  return bias.stride(3) == 1 && reinterpret_cast<std::uintptr_t>(bias.data()) % 16 == 0 && is_aligned(0) &&
         is_aligned(1) && is_aligned(2);
}

bool has_traced_slope(const FlashAttentionProblem& problem) {
  if (!problem.score_mod) return false;
  const int count = static_cast<int>(problem.score_mod->instructions.size());
  return !ExpressionFacts(problem.score_mod->instructions.data(), count).shifts_score[count - 1];
}

FlashVariant::FlashVariant(const FlashAttentionProblem& problem, int multiple)
    : problem(problem),
      dtype(problem.q.dtype()),
      head_dim(round_up(size(problem.q, 3), multiple)),
      value_dim(round_up(size(problem.v, 3), multiple)),
      scores(problem.scores),
      is_listed(problem.mask.has_value()),
      has_bits(is_listed || problem.selected),
      has_slope(scores.has_slope() || has_traced_slope(problem)) {
  scores.for_each_step([&](auto step) { score_registers += step.kRegisters; });
  if (reads_pairs(problem)) score_registers += kPairRegisters;
}

FlashVariant::FlashVariant(const ops::FlashAttentionGradProblem& problem, int multiple)
    : FlashVariant(problem.forward, multiple) {
  if (!reads_pairs(problem.forward)) scores = scores.without_lone_scale();
}

std::string FlashVariant::score_policy(bool with_score_mod) const {
  std::string steps;
  const auto add = [&](const std::string& step) { steps.append(steps.empty() ? "" : ",").append(step); };
  scores.for_each_step([&](auto step) { add(std::string("foveal::") + step.kName); });
  if (is_unscaled(problem)) add("foveal::Unscale");
  if (problem.bias)
    add(instantiate(stages_bias ? "foveal::StagedBias" : "foveal::Bias", bias_type_of(problem)));
  if (problem.score_mod && with_score_mod) add(score_mod_of(problem));
  if (problem.dropout) add("foveal::Drop");
  if (problem.max_logits) add("foveal::MaxLogit");
  return instantiate("foveal::ScorePolicy", steps);
}

std::string FlashVariant::kernel(const char* name, const std::string& plan) const {
  const char* mask = is_listed  ? "foveal::ListedMask"
                     : has_bits ? "foveal::SelectedMask"
                                : "foveal::BandMask";
  return instantiate(name, dtype, score_policy(), mask, plan);
}

std::string score_mod_of(const FlashAttentionProblem& problem) {
  return instantiate("foveal::ScoreMod",
                     problem.score_mod.value_or(ops::CheckedExpression{{{Op::kScore}}}).spelled());
}

std::string bias_type_of(const FlashAttentionProblem& problem) {
  if (problem.bias->dtype() == DType::kFloat32) return "float";
  std::string text;
  spell(text, problem.bias->dtype());
  return text;
}

ScoreScales scales_of(const FlashAttentionProblem& problem) {
  const ScoreScales& scales = problem.scores.scales();
  return {scales.inner, is_unscaled(problem) ? 1 : scales.outer};
}

VariantInputs variant_inputs_of(const FlashAttentionProblem& problem) {
  VariantInputs inputs = {.unit = problem.scores.scales().outer,
                          .last_query = size(problem.q, 1) - 1,
                          .last_key = size(problem.k, 1) - 1,
                          .heads = size(problem.q, 2),
                          .dropout = problem.dropout.value_or(Dropout{.factor = 1}),
                          .max_logits = data_or_null<float>(problem.max_logits)};
  if (const auto& bias = problem.bias) {
    const auto bytes = [&](int axis) {
      return bias->size(axis) > 1 ? bias->stride(axis) * size_of(bias->dtype()) : 0;
    };
    inputs.bias = {bias->data_as<char>(), bytes(0), bytes(1), static_cast<u32>(bytes(2)),
                   static_cast<u32>(bytes(3))};
  }
  if (problem.score_mod) inputs.score_mod = problem.score_mod->inputs;
  return inputs;
}

VisibleCells visible_cells_of(const FlashAttentionProblem& problem) {
  return {.mask = problem.mask ? problem.mask->cells : MaskCells{},
          .band = {static_cast<int>(problem.window_left), static_cast<int>(problem.window_right)},
          .queries = size(problem.q, 1),
          .keys = size(problem.k, 1)};
}

HeadTensor head_tensor(const TensorView& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

}  // namespace foveal::gpu
