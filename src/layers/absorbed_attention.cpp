#include <limits>

#include "foveal/error.hpp"
#include "foveal/layers/mla_core.hpp"
#include "foveal/matmul.hpp"
#include "foveal/mla_attention.hpp"
#include "layers/absorption.hpp"
#include "layers/attention_routes.hpp"
#include "layers/mla_fields.hpp"
#include "ops/layout.hpp"
#include "ops/mla_attention.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace layers;

MlaAttentionOptions attention_options(const MlaShape& shape, const MlaCoreOptions& options) {
  return {options.softmax_scale, shape.latent, options.deterministic};
}

void describe_inputs(ops::Fields& fields, MlaCoreInputs& inputs, KeySelection& keys,
                     MlaCoreOptions& options) {
  describe_core_inputs(fields, inputs, options);
  ops::describe_keys(fields, keys);
  if (!fields.checking()) return;
  check_chunkable(keys);
  check_absorbed_limits(inputs, options);
}

void describe_forward(ops::Fields& fields, MlaCoreInputs& inputs, KeySelection& keys, MlaCoreOptions& options,
                      MlaCoreOutputs& outputs, TensorView& latent_out, std::optional<TensorView>& target) {
  describe_inputs(fields, inputs, keys, options);
  describe_core_outputs(fields, true, outputs);
  fields.write("latent_out", latent_out, "[T,H,C]", ops::like("q"));
  if (fields.checking() && target && !keys.indices)
    throw ValueError("a target was asked for; expected indices with it");
  fields.write("target", target, "[T,K]", ops::kFloat32);
}

void describe_backward(ops::Fields& fields, MlaCoreInputs& inputs, KeySelection& keys,
                       MlaCoreOptions& options, TensorView& latent_out, TensorView& lse, TensorView& dheads,
                       MlaCoreInputGrads& grads) {
  describe_inputs(fields, inputs, keys, options);
  fields.read("latent_out", latent_out, "[T,H,C]", ops::like("q"));
  fields.read("lse", lse, "[T,H]", ops::kFloat32);
  describe_core_grads(fields, dheads, grads);
}

}  // namespace

void layers::check_absorbed_limits(const MlaCoreInputs& inputs, const MlaCoreOptions& options) {
  const MlaShape shape = shape_of(inputs.scores);
  mla_attention_forward(
      {.validate_only = true}, {shape.placeholder({0, shape.heads, shape.row_width()}), inputs.scores.kv},
      attention_options(shape, options),
      {shape.placeholder({0, shape.heads, shape.latent}), shape.float_placeholder({0, shape.heads})});
}

void layers::attend_absorbed(const Context& context, const MlaCoreInputs& inputs, const AbsorbedKeys& keys,
                             const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                             const TensorView& latent_out, const std::optional<TensorView>& target) {
  const auto& [heads, lse] = outputs;
  const MlaShape shape = shape_of(inputs.scores);

  if (shape.is_empty()) {
    runtime::fill(context, heads, 0);
    runtime::fill(context, latent_out, 0);
    if (target) runtime::fill(context, *target, 0);
    runtime::fill(context, lse, -std::numeric_limits<double>::infinity());
    return;
  }

  const Absorption absorption(context, inputs.scores, shape, options);
  for (const ops::Chunk chunk : absorption.chunks()) {
    RoutedTokens routed(context, shape.device, part_of(keys.tokens, chunk), chunk.of(keys.keys));
    ops::attend_chunk(context, {absorption.forward(chunk, routed.live()), inputs.scores.kv, routed.keys()},
                      attention_options(shape, options), {chunk.of(latent_out), routed.result(chunk.of(lse))},
                      target ? std::optional(routed.result(chunk.of(*target))) : std::nullopt, routed.any());
    ops::matmul_by_token(context, routed.live(), by_head(chunk.of(latent_out)), inputs.v_up.transpose(1, 2),
                         by_head(routed.result(chunk.of(heads))));
    routed.write_back();
  }
}

void layers::write_absorbed_target(const Context& context, const MlaScoreInputs& inputs,
                                   const TensorView& lse, const AbsorbedKeys& keys,
                                   const MlaCoreOptions& options, const TensorView& target) {
  const MlaShape shape = shape_of(inputs);
  if (target.numel() == 0) return;
  const Absorption absorption(context, inputs, shape, options);
  for (const ops::Chunk chunk : absorption.chunks()) {
    const RoutedTokens routed(context, shape.device, part_of(keys.tokens, chunk), chunk.of(keys.keys));
    indexer_target(
        context, {absorption.forward(chunk, routed.live()), inputs.kv, chunk.of(lse), options.softmax_scale},
        routed.keys(), chunk.of(target));
  }
}

void layers::attend_absorbed_backward(const Context& context, const MlaCoreInputs& inputs,
                                      const AbsorbedKeys& keys, const MlaCoreOptions& options,
                                      const TensorView& latent_out, const TensorView& lse,
                                      const TensorView& dheads, const MlaCoreInputGrads& input_grads,
                                      Write dkv_write) {
  const auto& [dq, dkv, dk_up, dv_up] = input_grads;
  const MlaShape shape = shape_of(inputs.scores);

  if (shape.is_empty()) {
    runtime::fill(context, dq, 0);
    if (dkv_write != Write::kAdd) runtime::fill(context, dkv, 0);
    return;
  }

  // What the chunks add to stays in fp32 until the last.
  ops::Staging staging(context);
  const TensorView dkv_sum = dkv_write == Write::kAdd ? dkv : staging.zeroed_table(dkv);
  const auto dk_up_sum = staging.contiguous_update(dk_up, DType::kFloat32);
  const auto dv_up_sum = staging.contiguous_update(dv_up, DType::kFloat32);

  const Absorption absorption(context, inputs.scores, shape, options);
  const Tensor dlatent_out = shape.scratch(context, {absorption.size(), shape.heads, shape.latent});
  const Tensor dabsorbed = shape.scratch(context, {absorption.size(), shape.heads, shape.row_width()});
  for (const ops::Chunk chunk : absorption.chunks()) {
    RoutedTokens routed(context, shape.device, part_of(keys.tokens, chunk), chunk.of(keys.keys));
    const ops::LiveFlags& live = routed.live();
    ops::matmul_by_token(context, live, by_head(chunk.of(dheads)), inputs.v_up,
                         by_head(chunk.in(dlatent_out)));
    if (dv_up_sum) {
      ops::add_over_tokens(context, live, by_head_transposed(chunk.of(dheads)), by_head(chunk.of(latent_out)),
                           *dv_up_sum);
    }
    ops::attend_chunk_backward(context, {absorption.forward(chunk, live), inputs.scores.kv, routed.keys()},
                               attention_options(shape, options), {chunk.of(latent_out), chunk.of(lse)},
                               {chunk.in(dlatent_out)}, {chunk.in(dabsorbed), dkv_sum}, routed.any());
    absorption.backward(chunk, chunk.in(dabsorbed), routed.result(chunk.of(dq)), dk_up_sum, live);
    routed.write_back();
  }
  staging.write_back();
}

void absorbed_attention_forward(const Context& context, const MlaCoreInputs& inputs, const KeySelection& keys,
                                const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                                const TensorView& latent_out, const std::optional<TensorView>& target) {
  if (!ops::check(context, describe_forward, inputs, keys, options, outputs, latent_out, target)) return;
  attend_absorbed(context, inputs, {keys}, options, outputs, latent_out, target);
}

void absorbed_attention_backward(const Context& context, const MlaCoreInputs& inputs,
                                 const KeySelection& keys, const MlaCoreOptions& options,
                                 const TensorView& latent_out, const TensorView& lse,
                                 const TensorView& dheads, const MlaCoreInputGrads& input_grads) {
  if (!ops::check(context, describe_backward, inputs, keys, options, latent_out, lse, dheads, input_grads))
    return;
  attend_absorbed_backward(context, inputs, {keys}, options, latent_out, lse, dheads, input_grads,
                           Write::kOverwrite);
}

FOVEAL_ENTRY(absorbed_attention_forward, describe_forward, foveal::absorbed_attention_forward)
FOVEAL_ENTRY(absorbed_attention_backward, describe_backward, foveal::absorbed_attention_backward)

}  // namespace foveal
