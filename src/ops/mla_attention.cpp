#include "foveal/mla_attention.hpp"

#include <limits>

#include "backends/registry.hpp"
#include "foveal/error.hpp"
#include "ops/keyless_rows.hpp"
#include "ops/layout.hpp"
#include "ops/mla_attention.hpp"
#include "ops/shared_fields.hpp"
#include "ops/visible_keys.hpp"
#include "problem/mla_attention.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace ops;

// What the backward does with `dkv` and `dsink`.
enum class Sums : bool { kOverwrite, kAdd };

void check_gpu_widths(std::int64_t key_dim, std::int64_t value_dim) {
  ops::check_multiple("on a GPU, the last size of q and kv", key_dim, ops::kGpuWidthStep,
                      ops::kGpuMostKeyDim);
  ops::check_multiple("on a GPU, v_dim", value_dim, ops::kGpuWidthStep, ops::kGpuMostValueDim);
}

void describe_inputs(Fields& fields, MlaAttentionInputs& inputs, MlaAttentionOptions& options) {
  fields.read("q", inputs.q, "[T,H,D]", kCompute);
  if (fields.checking()) check_width({"q", inputs.q});
  fields.read("kv", inputs.kv, "[S,D]", like("q"));
  describe_keys(fields, inputs.keys);
  fields.read("learnable_sink", inputs.learnable_sink, "[H]", kAnyFloat);
  fields.option("softmax_scale", options.softmax_scale);
  fields.option("v_dim", options.v_dim);
  fields.option("deterministic", options.deterministic);
  if (!fields.checking()) return;

  checked_float("softmax_scale", options.softmax_scale);
  check_between("v_dim", options.v_dim, 1, inputs.q.size(2));
  if (inputs.q.device().is_cuda()) check_gpu_widths(inputs.q.size(2), options.v_dim);
  fields.define("v_dim", options.v_dim);
}

void describe_forward(Fields& fields, MlaAttentionInputs& inputs, MlaAttentionOptions& options,
                      MlaAttentionOutputs& outputs, std::optional<TensorView>& max_logits) {
  describe_inputs(fields, inputs, options);
  fields.write("out", outputs.out, "[T,H,v_dim]", like("q"));
  fields.write("lse", outputs.lse, "[T,H]", kFloat32);
  fields.write("max_logits", max_logits, "[H]", kFloat32);
}

void describe_with_target(Fields& fields, MlaAttentionInputs& inputs, MlaAttentionOptions& options,
                          MlaAttentionOutputs& outputs, std::optional<TensorView>& target) {
  std::optional<TensorView> max_logits;
  describe_forward(fields, inputs, options, outputs, max_logits);
  fields.write("target", target, "[T,K]", kFloat32);
}

template <Sums kSums>
void describe_backward(Fields& fields, MlaAttentionInputs& inputs, MlaAttentionOptions& options,
                       MlaAttentionOutputs& outputs, MlaAttentionOutputGrads& output_grads,
                       MlaAttentionInputGrads& grads) {
  describe_inputs(fields, inputs, options);
  fields.read("out", outputs.out, "[T,H,v_dim]", like("q"));
  fields.read("lse", outputs.lse, "[T,H]", kFloat32);
  fields.read("dout", output_grads.dout, "[T,H,v_dim]", like("q"));
  fields.read("dlse", output_grads.dlse, "[T,H]", kFloat32);
  fields.write("dq", grads.dq, "[T,H,D]", like("q"));
  fields.write("dkv", grads.dkv, "[S,D]", kSums == Sums::kAdd ? kTable : like("q"));
  fields.write("dsink", grads.dsink, "[H]",
               kSums == Sums::kAdd && inputs.learnable_sink ? kTable : like("learnable_sink"));
}

bool is_empty(const MlaAttentionInputs& inputs) {
  return inputs.q.numel() == 0 || ops::sees_no_keys(inputs.keys, inputs.kv.size(0));
}

// [T,H] as [1,H,T].
TensorView by_head(const TensorView& lse) { return lse.transpose(0, 1).unsqueeze(0); }

void write_empty_grads(const Context& context, const std::optional<TensorView>& dlse,
                       const MlaAttentionInputGrads& grads, Sums sums) {
  runtime::fill(context, grads.dq, 0);
  if (sums == Sums::kOverwrite) {
    runtime::fill(context, grads.dkv, 0);
    if (grads.dsink) runtime::fill(context, *grads.dsink, 0);
  }
  if (grads.dsink && dlse) ops::add_keyless_dsink(context, by_head(*dlse), std::nullopt, *grads.dsink);
}

// All of the problem but `out` and `lse`, which one direction writes and the other reads.
ops::MlaAttentionProblem stage_inputs(ops::Staging& staging, const MlaAttentionInputs& inputs,
                                      const MlaAttentionOptions& options) {
  ops::MlaAttentionProblem problem;
  problem.q = staging.rows(inputs.q);
  problem.kv = staging.rows(inputs.kv);
  problem.keys = ops::stage_keys(staging, inputs.keys, inputs.q.size(0), inputs.kv.size(0));
  problem.sink = staging.contiguous(inputs.learnable_sink, DType::kFloat32);
  problem.scale = static_cast<float>(options.softmax_scale);
  return problem;
}

void backward(const Context& context, const MlaAttentionInputs& inputs, const MlaAttentionOptions& options,
              const MlaAttentionOutputs& outputs, const MlaAttentionOutputGrads& output_grads,
              const MlaAttentionInputGrads& input_grads, Sums sums,
              const std::optional<TensorView>& is_wanted = std::nullopt) {
  const auto describe =
      sums == Sums::kAdd ? &describe_backward<Sums::kAdd> : &describe_backward<Sums::kOverwrite>;
  if (!check(context, describe, inputs, options, outputs, output_grads, input_grads)) return;
  const auto& [dout, dlse] = output_grads;
  const auto& [dq, dkv, dsink] = input_grads;

  if (is_empty(inputs)) {
    write_empty_grads(context, dlse, input_grads, sums);
    return;
  }

  ops::Staging staging(context);
  const auto table = [&](const TensorView& sum) {
    return sums == Sums::kAdd ? staging.contiguous_result(sum, DType::kFloat32) : staging.zeroed_table(sum);
  };
  ops::MlaAttentionGradProblem problem;
  problem.forward = stage_inputs(staging, inputs, options);
  problem.forward.is_wanted = is_wanted;
  problem.forward.out = staging.rows(outputs.out);
  problem.forward.lse = staging.contiguous(outputs.lse, DType::kFloat32);
  problem.dout = staging.rows(dout);
  problem.dlse = staging.contiguous(dlse, DType::kFloat32);
  problem.dq = staging.result_rows(dq);
  problem.dkv = table(dkv);
  if (dsink) problem.dsink = table(*dsink);
  problem.deterministic = options.deterministic;
  backends::run(context, dq.device(), problem);
  staging.write_back();
}

}  // namespace

void ops::check_width(Argument queries) {
  if (queries.tensor->size(2) != 0) return;
  throw ValueError(std::string(queries.name) + " has shape " + to_string(queries.tensor->shape()) +
                   "; expected a width from 1");
}

void mla_attention_forward(const Context& context, const MlaAttentionInputs& inputs,
                           const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                           const std::optional<TensorView>& max_logits) {
  if (!check(context, describe_forward, inputs, options, outputs, max_logits)) return;
  const auto& [out, lse] = outputs;
  constexpr double kNoLogit = -std::numeric_limits<double>::infinity();

  if (is_empty(inputs)) {
    runtime::fill(context, out, 0);
    ops::write_keyless_lse(context, inputs.learnable_sink, std::nullopt, by_head(lse));
    if (max_logits) runtime::fill(context, *max_logits, kNoLogit);
    return;
  }

  ops::Staging staging(context);
  ops::MlaAttentionProblem problem = stage_inputs(staging, inputs, options);
  problem.out = staging.result_rows(out);
  problem.lse = staging.contiguous_result(lse, DType::kFloat32);
  problem.max_logits = staging.result_in_scratch(max_logits);
  if (problem.max_logits) runtime::fill(context, *problem.max_logits, kNoLogit);
  backends::run(context, out.device(), problem);
  staging.write_back();
}

void ops::attend_chunk(const Context& context, const MlaAttentionInputs& inputs,
                       const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                       const std::optional<TensorView>& target, const std::optional<TensorView>& is_wanted) {
  if (!check(context, describe_with_target, inputs, options, outputs, target)) return;
  if (target) runtime::fill(context, *target, 0);
  if (is_empty(inputs)) {
    mla_attention_forward(context, inputs, options, outputs);
    return;
  }

  Staging staging(context);
  MlaAttentionProblem problem = stage_inputs(staging, inputs, options);
  problem.out = staging.result_rows(outputs.out);
  problem.lse = staging.contiguous_result(outputs.lse, DType::kFloat32);
  problem.is_wanted = is_wanted;
  if (target) {
    backends::run(context, target->device(),
                  MlaTargetProblem{problem, staging.contiguous_update(*target, DType::kFloat32)});
  } else {
    backends::run(context, problem.out.device(), problem);
  }
  staging.write_back();
}

void ops::attend_chunk_backward(const Context& context, const MlaAttentionInputs& inputs,
                                const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                                const MlaAttentionOutputGrads& output_grads,
                                const MlaAttentionInputGrads& input_grads,
                                const std::optional<TensorView>& is_wanted) {
  backward(context, inputs, options, outputs, output_grads, input_grads, Sums::kAdd, is_wanted);
}

void mla_attention_backward(const Context& context, const MlaAttentionInputs& inputs,
                            const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                            const MlaAttentionOutputGrads& output_grads,
                            const MlaAttentionInputGrads& input_grads) {
  backward(context, inputs, options, outputs, output_grads, input_grads, Sums::kOverwrite);
}

void mla_attention_backward_chunk(const Context& context, const MlaAttentionInputs& inputs,
                                  const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                                  const MlaAttentionOutputGrads& output_grads,
                                  const MlaAttentionInputGrads& input_grads) {
  backward(context, inputs, options, outputs, output_grads, input_grads, Sums::kAdd);
}

FOVEAL_ENTRY(mla_attention_forward, describe_forward, foveal::mla_attention_forward)
FOVEAL_ENTRY(mla_attention_backward, describe_backward<Sums::kOverwrite>, foveal::mla_attention_backward)

}  // namespace foveal
