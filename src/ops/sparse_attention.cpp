#include "foveal/sparse_attention.hpp"

#include <cmath>
#include <string>

#include "backends/registry.hpp"
#include "foveal/error.hpp"
#include "ops/keyless_rows.hpp"
#include "ops/layout.hpp"
#include "ops/shared_fields.hpp"
#include "ops/visible_keys.hpp"
#include "problem/sparse_attention.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace ops;

void check_heads(const SparseAttentionInputs& inputs) {
  const std::int64_t heads = inputs.q.size(1);
  const std::int64_t kv_heads = inputs.k.size(1);
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    throw ValueError("k and v have " + std::to_string(kv_heads) + " heads; expected a divisor of the " +
                     std::to_string(heads) + " heads of q");
  }
  check_width({"v", inputs.v});
  if (!inputs.q.device().is_cuda()) return;
  check_multiple("on a GPU, the head size of q and k", inputs.q.size(2), kGpuWidthStep, kGpuMostSparseDim);
  check_multiple("on a GPU, the head size of v", inputs.v.size(2), kGpuWidthStep, kGpuMostSparseDim);
}

void describe_inputs(Fields& fields, SparseAttentionInputs& inputs, SparseAttentionOptions& options) {
  fields.read("q", inputs.q, "[T,H,D]", kCompute);
  if (fields.checking()) check_width({"q", inputs.q});
  fields.read("k", inputs.k, "[S,Hk,D]", like("q"));
  fields.read("v", inputs.v, "[S,Hk,Dv]", like("q"));
  if (fields.checking()) check_heads(inputs);
  static constexpr Axes kShared = "[T,K] or [T,Hk,K]";
  static constexpr Axes kByHead = "[T,Hk,K] or [T,K]";
  const bool by_head = fields.checking() && inputs.indices.rank() > 2;
  fields.read("indices", inputs.indices, by_head ? kByHead : kShared, kInt32);
  describe_ranges(fields, inputs.ranges);
  fields.read("learnable_sink", inputs.learnable_sink, "[H]", kAnyFloat);
  fields.option("block_size", options.block_size);
  fields.option("softmax_scale", options.softmax_scale);
  fields.option("deterministic", options.deterministic);
  if (!fields.checking()) return;

  check_between("block_size", options.block_size, 1, kMostBlockSize);
  if (options.softmax_scale) checked_float("softmax_scale", *options.softmax_scale);
}

void describe_forward(Fields& fields, SparseAttentionInputs& inputs, SparseAttentionOptions& options,
                      SparseAttentionOutputs& outputs) {
  describe_inputs(fields, inputs, options);
  fields.write("out", outputs.out, "[T,H,Dv]", like("q"));
  fields.write("lse", outputs.lse, "[T,H]", kFloat32);
}

void describe_backward(Fields& fields, SparseAttentionInputs& inputs, SparseAttentionOptions& options,
                       SparseAttentionOutputs& outputs, SparseAttentionOutputGrads& output_grads,
                       SparseAttentionInputGrads& grads) {
  describe_inputs(fields, inputs, options);
  fields.read("out", outputs.out, "[T,H,Dv]", like("q"));
  fields.read("lse", outputs.lse, "[T,H]", kFloat32);
  fields.read("dout", output_grads.dout, "[T,H,Dv]", like("q"));
  fields.read("dlse", output_grads.dlse, "[T,H]", kFloat32);
  fields.write("dq", grads.dq, "[T,H,D]", like("q"));
  fields.write("dk", grads.dk, "[S,Hk,D]", like("q"));
  fields.write("dv", grads.dv, "[S,Hk,Dv]", like("q"));
  fields.write("dsink", grads.dsink, "[H]", like("learnable_sink"));
}

bool is_empty(const SparseAttentionInputs& inputs) {
  return inputs.q.numel() == 0 || inputs.k.numel() == 0 || inputs.indices.numel() == 0;
}

// [T,H] as [1,H,T].
TensorView by_head(const TensorView& lse) { return lse.transpose(0, 1).unsqueeze(0); }

// All of the problem but `out` and `lse`, which one direction writes and the other reads.
SparseAttentionProblem stage_inputs(Staging& staging, const SparseAttentionInputs& inputs,
                                    const SparseAttentionOptions& options) {
  SparseAttentionProblem problem;
  problem.q = staging.rows(inputs.q);
  problem.k = staging.rows(inputs.k);
  problem.v = staging.rows(inputs.v);
  problem.indices = staging.contiguous(
      inputs.indices.rank() == 2 ? inputs.indices.unsqueeze(1) : inputs.indices, DType::kInt32);
  problem.block_size = static_cast<int>(options.block_size);
  problem.ranges = stage_keys(staging, {.ranges = inputs.ranges}, inputs.q.size(0), inputs.k.size(0));
  problem.sink = staging.contiguous(inputs.learnable_sink, DType::kFloat32);
  problem.scale = static_cast<float>(
      options.softmax_scale.value_or(1 / std::sqrt(static_cast<double>(inputs.q.size(2)))));
  return problem;
}

}  // namespace

void sparse_attention_forward(const Context& context, const SparseAttentionInputs& inputs,
                              const SparseAttentionOptions& options, const SparseAttentionOutputs& outputs) {
  if (!check(context, describe_forward, inputs, options, outputs)) return;
  const auto& [out, lse] = outputs;

  if (is_empty(inputs)) {
    runtime::fill(context, out, 0);
    write_keyless_lse(context, inputs.learnable_sink, std::nullopt, by_head(lse));
    return;
  }

  Staging staging(context);
  SparseAttentionProblem problem = stage_inputs(staging, inputs, options);
  problem.out = staging.result_rows(out);
  problem.lse = staging.contiguous_result(lse, DType::kFloat32);
  backends::run(context, out.device(), problem);
  staging.write_back();
}

void sparse_attention_backward(const Context& context, const SparseAttentionInputs& inputs,
                               const SparseAttentionOptions& options, const SparseAttentionOutputs& outputs,
                               const SparseAttentionOutputGrads& output_grads,
                               const SparseAttentionInputGrads& input_grads) {
  if (!check(context, describe_backward, inputs, options, outputs, output_grads, input_grads)) return;
  const auto& [dout, dlse] = output_grads;
  const auto& [dq, dk, dv, dsink] = input_grads;

  if (is_empty(inputs)) {
    for (const TensorView& grad : {dq, dk, dv}) runtime::fill(context, grad, 0);
    if (dsink) runtime::fill(context, *dsink, 0);
    if (dsink && dlse) add_keyless_dsink(context, by_head(*dlse), std::nullopt, *dsink);
    return;
  }

  Staging staging(context);
  SparseAttentionGradProblem problem;
  problem.forward = stage_inputs(staging, inputs, options);
  problem.forward.out = staging.rows(outputs.out);
  problem.forward.lse = staging.contiguous(outputs.lse, DType::kFloat32);
  problem.dout = staging.rows(dout);
  problem.dlse = staging.contiguous(dlse, DType::kFloat32);
  problem.dq = staging.result_rows(dq);
  problem.dk = staging.zeroed_table(dk);
  problem.dv = staging.zeroed_table(dv);
  if (dsink) problem.dsink = staging.zeroed_table(*dsink);
  problem.deterministic = options.deterministic;
  backends::run(context, dq.device(), problem);
  staging.write_back();
}

FOVEAL_ENTRY(sparse_attention_forward, describe_forward, foveal::sparse_attention_forward)
FOVEAL_ENTRY(sparse_attention_backward, describe_backward, foveal::sparse_attention_backward)

}  // namespace foveal
