#include "ops/flash_attention.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "backends/registry.hpp"
#include "foveal/error.hpp"
#include "ops/keyless_rows.hpp"
#include "ops/shared_fields.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace ops;

constexpr std::int64_t kMaxHeadSize = 512;

// The axes of the tensors that differ between a dense batch and a packed one.
struct BatchAxes {
  Axes q, k, v, out, lse;
};

const BatchAxes& axes_of(const FlashAttentionInputs& inputs) {
  static constexpr BatchAxes kDense{"[B,Sq,H,D]", "[B,Sk,Hk,D]", "[B,Sk,Hk,Dv]", "[B,Sq,H,Dv]", "[B,H,Sq]"};
  static constexpr BatchAxes kPacked{"[Tq,H,D]", "[Tk,Hk,D]", "[Tk,Hk,Dv]", "[Tq,H,Dv]", "[H,Tq]"};
  return inputs.packed ? kPacked : kDense;
}

void check_heads(const FlashAttentionInputs& inputs) {
  const std::int64_t heads = inputs.q.size(-2);
  const std::int64_t kv_heads = inputs.k.size(-2);
  check_between("the head size of v", inputs.v.size(-1), 1, kMaxHeadSize);
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    throw ValueError("k and v have " + std::to_string(kv_heads) + " heads; expected a divisor of the " +
                     std::to_string(heads) + " heads of q");
  }
}

void check_options(const FlashAttentionOptions& options) {
  if (options.softmax_scale) checked_float("softmax_scale", *options.softmax_scale);
  checked_float("softcap", options.softcap);
  if (options.softcap != 0) check_above("softcap, which is 0 for no cap,", options.softcap, 1e-30);
  check_between("num_splits", options.num_splits, 0, kMaxTokens);
  if (std::min(options.window_left, options.window_right) < -1) {
    throw ValueError("window_size is (" + std::to_string(options.window_left) + ", " +
                     std::to_string(options.window_right) +
                     "); expected each side to be -1 (unlimited) or a number of keys from 0");
  }
}

// What both directions take. A field reaches the PyTorch operators of both in this order, so add it last.
void describe_inputs(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options) {
  const BatchAxes& axes = axes_of(inputs);
  fields.read("q", inputs.q, axes.q, kCompute);
  if (fields.checking()) check_between("the head size of q", inputs.q.size(-1), 1, kMaxHeadSize);
  fields.read("k", inputs.k, axes.k, like("q"));
  fields.read("v", inputs.v, axes.v, like("q"));
  if (fields.checking()) check_heads(inputs);
  fields.read("learnable_sink", inputs.learnable_sink, "[H]", kAnyFloat);
  fields.group(inputs.packed, "a packed batch needs both cu_seqlens_q and cu_seqlens_k", describe_sequences);
  fields.option("softmax_scale", options.softmax_scale);
  fields.option("causal", options.causal);
  fields.option("window_left", options.window_left);
  fields.option("window_right", options.window_right);
  fields.option("softcap", options.softcap);
  fields.option("deterministic", options.deterministic);
  const bool by_sequence = fields.checking() && inputs.alibi_slopes && inputs.alibi_slopes->rank() > 1;
  fields.read("alibi_slopes", inputs.alibi_slopes, by_sequence ? Axes("[B,H]") : Axes("[H]"), kAnyFloat);
  if (!fields.checking()) return;

  check_options(options);
  if (!inputs.selected) return;  // which only C++ callers can give
  if (!inputs.packed || options.window_left != -1) {
    throw ValueError("selected keys were given; expected them only in a packed batch without a left window");
  }
  fields.read("indices", inputs.selected->indices, "[Tq,K]", kInt32);
  check_between("the reach of the selected keys", inputs.selected->reach, 0, kMaxTokens);
}

TensorView batched(const TensorView& tensor, const FlashAttentionInputs& inputs) {
  return inputs.packed ? tensor.unsqueeze(0) : tensor;
}

std::optional<TensorView> batched(const std::optional<TensorView>& tensor,
                                  const FlashAttentionInputs& inputs) {
  if (!tensor) return std::nullopt;
  return batched(*tensor, inputs);
}

std::int64_t window_side(std::int64_t keys) {
  return keys < 0 ? ops::kMaxTokens : std::min(keys, ops::kMaxTokens);
}

// All of the problem but `out` and `lse`, which one direction writes and the other reads.
ops::FlashAttentionProblem stage_inputs(ops::Staging& staging, const FlashAttentionInputs& inputs,
                                        const FlashAttentionOptions& options) {
  ops::FlashAttentionProblem problem;
  problem.q = staging.padded_rows(batched(inputs.q, inputs));
  problem.k = staging.padded_rows(batched(inputs.k, inputs));
  problem.v = staging.padded_rows(batched(inputs.v, inputs));
  problem.sink = staging.contiguous(inputs.learnable_sink, DType::kFloat32);
  if (inputs.packed) {
    problem.packed = {staging.contiguous(inputs.packed->cu_seqlens_q, DType::kInt32),
                      staging.contiguous(inputs.packed->cu_seqlens_k, DType::kInt32),
                      staging.contiguous(inputs.packed->seqused_q, DType::kInt32),
                      staging.contiguous(inputs.packed->seqused_k, DType::kInt32)};
  }
  if (inputs.selected) {
    problem.selected = {staging.contiguous(inputs.selected->indices, DType::kInt32),
                        std::min(inputs.selected->reach, inputs.k.size(0))};
  }
  problem.scores =
      ops::ScoreFunction(static_cast<float>(options.softmax_scale.value_or(1 / std::sqrt(inputs.q.size(-1)))),
                         static_cast<float>(options.softcap));
  if (inputs.alibi_slopes)
    problem.scores.add<Alibi>(staging.contiguous(*inputs.alibi_slopes, DType::kFloat32));
  problem.window_left = window_side(options.window_left);
  problem.window_right = options.causal ? 0 : window_side(options.window_right);
  return problem;
}

}  // namespace

void ops::describe_sequences(Fields& fields, PackedSequences& sequences) {
  fields.read("cu_seqlens_q", sequences.cu_seqlens_q, "[B+1]", kInt32);
  if (fields.checking()) {
    check_between("the length of cu_seqlens_q", sequences.cu_seqlens_q.size(0), 1, kMaxTokens);
    fields.define("B", sequences.cu_seqlens_q.size(0) - 1);
  }
  fields.read("cu_seqlens_k", sequences.cu_seqlens_k, "[B+1]", kInt32);
  fields.read("seqused_q", sequences.seqused_q, "[B]", kInt32);
  fields.read("seqused_k", sequences.seqused_k, "[B]", kInt32);
}

void flash::describe_forward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                             FlashAttentionOutputs& outputs) {
  describe_inputs(fields, inputs, options);
  fields.option("num_splits", options.num_splits);
  fields.write("out", outputs.out, axes_of(inputs).out, like("q"));
  fields.write("lse", outputs.lse, axes_of(inputs).lse, kFloat32);
}

void flash::describe_backward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                              FlashAttentionOutputs& outputs, FlashAttentionOutputGrads& output_grads,
                              FlashAttentionInputGrads& grads) {
  describe_inputs(fields, inputs, options);
  const BatchAxes& axes = axes_of(inputs);
  fields.read("out", outputs.out, axes.out, like("q"));
  fields.read("lse", outputs.lse, axes.lse, kFloat32);
  fields.read("dout", output_grads.dout, axes.out, like("q"));
  fields.read("dlse", output_grads.dlse, axes.lse, kFloat32);
  fields.write("dq", grads.dq, axes.q, like("q"));
  fields.write("dk", grads.dk, axes.k, like("q"));
  fields.write("dv", grads.dv, axes.v, like("q"));
  fields.write("dsink", grads.dsink, "[H]", like("learnable_sink"));
}

void flash::check_heads_and_options(const FlashAttentionInputs& inputs,
                                    const FlashAttentionOptions& options) {
  check_heads(inputs);
  check_options(options);
}

bool flash::is_empty(const FlashAttentionInputs& inputs) {
  return inputs.q.numel() == 0 || inputs.k.numel() == 0 ||
         (inputs.packed && inputs.packed->cu_seqlens_q.size(0) == 1);
}

void flash::finish_empty(const Context& context, const FlashAttentionInputs& inputs,
                         const FlashAttentionOutputs& outputs) {
  runtime::fill(context, outputs.out, 0);
  write_keyless_lse(context, inputs.learnable_sink, inputs.packed, batched(outputs.lse, inputs));
}

void flash::finish_empty(const Context& context, const FlashAttentionInputs& inputs,
                         const FlashAttentionOutputs& outputs, const FlashAttentionOutputGrads& output_grads,
                         const FlashAttentionInputGrads& grads) {
  for (const TensorView* grad : {&grads.dq, &grads.dk, &grads.dv}) runtime::fill(context, *grad, 0);
  if (!grads.dsink || !inputs.learnable_sink) return;
  runtime::fill(context, *grads.dsink, 0);
  FlashAttentionOutputGrads upstream{.dout = batched(output_grads.dout, inputs)};
  if (output_grads.dlse) upstream.dlse = batched(*output_grads.dlse, inputs);
  add_merged_dsink(context, *inputs.learnable_sink,
                   {.out = batched(outputs.out, inputs), .lse = batched(outputs.lse, inputs)}, upstream,
                   inputs.packed, *grads.dsink);
}

FlashAttentionProblem flash::stage_forward(Staging& staging, const FlashAttentionInputs& inputs,
                                           const FlashAttentionOptions& options,
                                           const FlashAttentionOutputs& outputs) {
  FlashAttentionProblem problem = stage_inputs(staging, inputs, options);
  problem.num_splits = options.num_splits;
  problem.out = staging.padded_result_rows(batched(outputs.out, inputs));
  problem.lse = staging.contiguous_result(batched(outputs.lse, inputs), DType::kFloat32);
  return problem;
}

FlashAttentionGradProblem flash::stage_backward(Staging& staging, const FlashAttentionInputs& inputs,
                                                const FlashAttentionOptions& options,
                                                const FlashAttentionOutputs& outputs,
                                                const FlashAttentionOutputGrads& output_grads,
                                                const FlashAttentionInputGrads& grads) {
  FlashAttentionGradProblem problem{stage_inputs(staging, inputs, options)};
  problem.forward.out = staging.padded_rows(batched(outputs.out, inputs));
  problem.forward.lse = staging.contiguous(batched(outputs.lse, inputs), DType::kFloat32);
  problem.dout = staging.padded_rows(batched(output_grads.dout, inputs));
  problem.dlse = staging.contiguous(batched(output_grads.dlse, inputs), DType::kFloat32);
  problem.dq = staging.padded_result_rows(batched(grads.dq, inputs));
  problem.dk = staging.padded_result_rows(batched(grads.dk, inputs));
  problem.dv = staging.padded_result_rows(batched(grads.dv, inputs));
  problem.dsink = staging.contiguous_result(grads.dsink, DType::kFloat32);
  problem.deterministic = options.deterministic;
  return problem;
}

void flash_attention_forward(const Context& context, const FlashAttentionInputs& inputs,
                             const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs) {
  if (!check(context, flash::describe_forward, inputs, options, outputs)) return;
  if (flash::is_empty(inputs)) return flash::finish_empty(context, inputs, outputs);
  Staging staging(context);
  backends::run(context, inputs.q.device(), flash::stage_forward(staging, inputs, options, outputs));
  staging.write_back();
}

void flash_attention_backward(const Context& context, const FlashAttentionInputs& inputs,
                              const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs,
                              const FlashAttentionOutputGrads& output_grads,
                              const FlashAttentionInputGrads& input_grads) {
  if (!check(context, flash::describe_backward, inputs, options, outputs, output_grads, input_grads)) return;
  if (flash::is_empty(inputs))
    return flash::finish_empty(context, inputs, outputs, output_grads, input_grads);
  Staging staging(context);
  backends::run(context, inputs.q.device(),
                flash::stage_backward(staging, inputs, options, outputs, output_grads, input_grads));
  staging.write_back();
}

FOVEAL_ENTRY(flash_attention_forward, flash::describe_forward, foveal::flash_attention_forward)
FOVEAL_ENTRY(flash_attention_backward, flash::describe_backward, foveal::flash_attention_backward)

}  // namespace foveal
