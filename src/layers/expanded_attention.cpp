#include <limits>

#include "backends/registry.hpp"
#include "foveal/norm_rope.hpp"
#include "layers/absorption.hpp"
#include "layers/attention_routes.hpp"
#include "layers/mla_fields.hpp"
#include "ops/layout.hpp"
#include "problem/indexer.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace layers;

FlashAttentionOptions flash_options(const MlaCoreOptions& options) {
  return {.softmax_scale = options.softmax_scale, .causal = true, .deterministic = options.deterministic};
}

FlashAttentionOutputs flash_outputs(const MlaCoreOutputs& outputs) {
  return {outputs.heads, outputs.lse.transpose(0, 1)};
}

void describe_inputs(ops::Fields& fields, MlaCoreInputs& inputs, PackedSequences& sequences,
                     MlaCoreOptions& options) {
  describe_core_inputs(fields, inputs, options);
  ops::describe_sequences(fields, sequences);
  if (fields.checking()) check_expanded_limits(inputs, options);
}

void describe_forward(ops::Fields& fields, MlaCoreInputs& inputs, PackedSequences& sequences,
                      MlaCoreOptions& options, MlaCoreOutputs& outputs) {
  describe_inputs(fields, inputs, sequences, options);
  describe_core_outputs(fields, true, outputs);
}

void describe_backward(ops::Fields& fields, MlaCoreInputs& inputs, PackedSequences& sequences,
                       MlaCoreOptions& options, MlaCoreOutputs& outputs, TensorView& dheads,
                       MlaCoreInputGrads& grads) {
  describe_inputs(fields, inputs, sequences, options);
  describe_core_outputs(fields, false, outputs);
  describe_core_grads(fields, dheads, grads);
}

// The rotated queries, and each head's value and key side by side, [S,H,V+N+R]. Making them again for the
// backward costs a twentieth of the attention at 8,192 tokens, and saves most of the layer's memory.
//
// Each head's weight holds `v_up`, `k_up` and then an identity for the rotated channels. With that, the one
// product of the backward also sums their gradients over the heads. The forward copies them instead.
class Expansion {
 public:
  Expansion(const Context& context, const MlaCoreInputs& inputs, const MlaShape& shape,
            const MlaCoreOptions& options, const ops::LiveFlags& live)
      : context_(context),
        live_(live),
        inputs_(inputs),
        shape_(shape),
        interleaved_(options.interleaved),
        value_width_(inputs.v_up.size(1)),
        plain_end_(value_width_ + shape.plain),
        width_(plain_end_ + shape.rotated),
        weight_(shape.scratch(context, {shape.heads, width_, shape.row_width()})),
        queries_(options.q_is_rotated ? Tensor(inputs.scores.q, nullptr)
                                      : shape.scratch(context, inputs.scores.q.shape())),
        expanded_(new_rows()) {
    expand();
    if (options.q_is_rotated) return;
    norm_rope_forward(context, {.x = inputs.scores.q, .rotation = inputs.scores.rotation},
                      {.rope_start = shape.plain, .interleaved = interleaved_}, queries_);
  }

  Tensor new_rows() const { return shape_.scratch(context_, {shape_.keys, shape_.heads, width_}); }
  TensorView keys_in(const TensorView& rows) const { return rows.slice(2, value_width_, width_); }
  TensorView values_in(const TensorView& rows) const { return rows.slice(2, 0, value_width_); }

  FlashAttentionInputs flash_inputs(const ExpandedKeys& keys) const {
    return {queries_, keys_in(expanded_), values_in(expanded_), std::nullopt, keys.sequences, keys.selected};
  }

  // `grads.dq` holds the gradient of the rotated queries.
  void backward(const TensorView& dexpanded, const MlaCoreInputGrads& grads, Write dkv_write) const {
    const TensorView drotated = grads.dq.slice(2, shape_.plain, shape_.plain + shape_.rotated);
    norm_rope_forward(context_, {.x = drotated, .rotation = inputs_.scores.rotation},
                      {.interleaved = interleaved_, .inverse = true}, drotated);
    write_identity();
    ops::matmul_by_token(context_, live_, flat(dexpanded), flat_weight(), grads.dkv, dkv_write);
    add_weight_grad(dexpanded.slice(2, value_width_, plain_end_), grads.dk_up);
    add_weight_grad(values_in(dexpanded), grads.dv_up);
  }

 private:
  TensorView flat(const TensorView& rows) const { return rows.view({shape_.keys, shape_.heads * width_}); }
  TensorView flat_weight() const { return weight_.view({shape_.heads * width_, shape_.row_width()}); }

  /// [H,S,C], the same for each head.
  TensorView latent() const {
    return inputs_.scores.kv.slice(1, 0, shape_.latent)
        .unsqueeze(0)
        .expand({shape_.heads, shape_.keys, shape_.latent});
  }

  void expand() const {
    const TensorView up = weight_.slice(1, 0, plain_end_).slice(2, 0, shape_.latent);
    runtime::copy(context_, inputs_.v_up, up.slice(1, 0, value_width_));
    runtime::copy(context_, inputs_.scores.k_up, up.slice(1, value_width_, plain_end_));
    ops::matmul_by_token(context_, live_, latent(), up.transpose(1, 2),
                         by_head(expanded_.slice(2, 0, plain_end_)));
    const TensorView rotated = inputs_.scores.kv.slice(1, shape_.latent, shape_.row_width()).unsqueeze(1);
    runtime::copy(context_, rotated.expand({shape_.keys, shape_.heads, shape_.rotated}),
                  expanded_.slice(2, plain_end_, width_));
  }

  /// Completes the weight that `expand` has begun.
  void write_identity() const {
    const TensorView last_rows = weight_.slice(1, plain_end_, width_);
    const TensorView block = last_rows.slice(2, shape_.latent, shape_.row_width());
    const TensorView diagonal(block.data(), shape_.dtype, shape_.device, {shape_.heads, shape_.rotated},
                              {block.stride(0), block.stride(1) + 1});
    runtime::fill(context_, weight_.slice(1, 0, plain_end_).slice(2, shape_.latent, shape_.row_width()), 0);
    runtime::fill(context_, last_rows, 0);
    runtime::fill(context_, diagonal, 1);
  }

  void add_weight_grad(const TensorView& drows, const std::optional<TensorView>& grad) const {
    if (!grad) return;
    ops::Staging staging(context_);
    const bool can_add = grad->dtype() == shape_.dtype || grad->dtype() == DType::kFloat32;
    ops::add_over_tokens(context_, live_, by_head_transposed(drows), latent(),
                         can_add ? *grad : staging.contiguous_update(*grad, DType::kFloat32));
    staging.write_back();
  }

  const Context& context_;
  ops::LiveFlags live_;
  const MlaCoreInputs& inputs_;
  MlaShape shape_;
  bool interleaved_;
  std::int64_t value_width_;
  std::int64_t plain_end_;
  std::int64_t width_;
  Tensor weight_;
  Tensor queries_;
  Tensor expanded_;
};

}  // namespace

void layers::check_expanded_limits(const MlaCoreInputs& inputs, const MlaCoreOptions& options) {
  const MlaShape shape = shape_of(inputs.scores);
  const TensorView keys = shape.placeholder({0, 0, shape.heads, shape.plain + shape.rotated});
  const TensorView values = shape.placeholder({0, 0, shape.heads, inputs.v_up.size(1)});
  flash_attention_forward({.validate_only = true}, {keys, keys, values}, flash_options(options),
                          {values, shape.float_placeholder({0, shape.heads, 0})});
}

void layers::attend_expanded(const Context& context, const MlaCoreInputs& inputs, const ExpandedKeys& keys,
                             const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                             const std::optional<ExpandedTarget>& target) {
  const MlaShape shape = shape_of(inputs.scores);

  if (shape.is_empty()) {
    runtime::fill(context, outputs.heads, 0);
    runtime::fill(context, outputs.lse, -std::numeric_limits<double>::infinity());
    return;
  }

  const Expansion expansion(context, inputs, shape, options, keys.live);
  const FlashAttentionInputs expanded = expansion.flash_inputs(keys);
  flash_attention_forward(context, expanded, flash_options(options), flash_outputs(outputs));
  if (!target || !keys.selected || target->head_sum.numel() == 0) return;
  ops::Staging staging(context);
  backends::run(
      context, shape.device,
      ops::ExpandedTargetProblem{staging.rows(expanded.q), staging.rows(expanded.k), shape.plain, outputs.lse,
                                 target->early, staging.contiguous(keys.selected->indices, DType::kInt32),
                                 static_cast<float>(options.softmax_scale), target->head_sum});
}

void layers::attend_expanded_backward(const Context& context, const MlaCoreInputs& inputs,
                                      const ExpandedKeys& keys, const MlaCoreOptions& options,
                                      const MlaCoreOutputs& outputs, const TensorView& dheads,
                                      const MlaCoreInputGrads& input_grads, Write dkv_write) {
  const auto& [dq, dkv, dk_up, dv_up] = input_grads;
  const MlaShape shape = shape_of(inputs.scores);

  if (shape.is_empty()) {
    runtime::fill(context, dq, 0);
    if (dkv_write != Write::kAdd) runtime::fill(context, dkv, 0);
    return;
  }

  const Expansion expansion(context, inputs, shape, options, keys.live);
  const Tensor dexpanded = expansion.new_rows();
  flash_attention_backward(context, expansion.flash_inputs(keys), flash_options(options),
                           flash_outputs(outputs), {dheads},
                           {dq, expansion.keys_in(dexpanded), expansion.values_in(dexpanded)});
  expansion.backward(dexpanded, input_grads, dkv_write);
}

void expanded_attention_forward(const Context& context, const MlaCoreInputs& inputs,
                                const PackedSequences& sequences, const MlaCoreOptions& options,
                                const MlaCoreOutputs& outputs) {
  if (!ops::check(context, describe_forward, inputs, sequences, options, outputs)) return;
  attend_expanded(context, inputs, {sequences}, options, outputs);
}

void expanded_attention_backward(const Context& context, const MlaCoreInputs& inputs,
                                 const PackedSequences& sequences, const MlaCoreOptions& options,
                                 const MlaCoreOutputs& outputs, const TensorView& dheads,
                                 const MlaCoreInputGrads& input_grads) {
  if (!ops::check(context, describe_backward, inputs, sequences, options, outputs, dheads, input_grads))
    return;
  attend_expanded_backward(context, inputs, {sequences}, options, outputs, dheads, input_grads,
                           Write::kOverwrite);
}

FOVEAL_ENTRY(expanded_attention_forward, describe_forward, foveal::expanded_attention_forward)
FOVEAL_ENTRY(expanded_attention_backward, describe_backward, foveal::expanded_attention_backward)

}  // namespace foveal
