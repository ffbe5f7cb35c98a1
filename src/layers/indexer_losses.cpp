#include "foveal/layers/mla_core.hpp"
#include "layers/absorption.hpp"
#include "layers/mla_fields.hpp"
#include "ops/indexer_fields.hpp"
#include "ops/indexer_loss.hpp"
#include "ops/visible_keys.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace layers;

// The attention that the indexer imitates.
void describe_imitated(ops::Fields& fields, MlaScoreInputs& inputs, TensorView& lse,
                       MlaCoreOptions& options) {
  describe_scores(fields, inputs, options);
  fields.read("lse", lse, "[T,H]", ops::kFloat32);
  if (!fields.checking()) return;
  const MlaShape shape = shape_of(inputs);
  indexer_target({.validate_only = true},
                 {shape.placeholder({0, shape.heads, shape.row_width()}), inputs.kv,
                  shape.float_placeholder({0, shape.heads}), options.softmax_scale},
                 {}, shape.float_placeholder({0, shape.keys}));
}

void describe_mla_target(ops::Fields& fields, MlaScoreInputs& inputs, TensorView& lse, KeySelection& keys,
                         MlaCoreOptions& options, TensorView& target) {
  describe_imitated(fields, inputs, lse, options);
  ops::describe_keys(fields, keys);
  if (fields.checking()) check_chunkable(keys);
  fields.write("target", target, ops::pair_axes(keys), ops::kFloat32);
}

// In the backward, `target` holds the gradient of the scores, which the forward made of it.
void describe_target_loss(ops::Fields& fields, IndexerInputs& indexer, TensorView& target, KeySelection& keys,
                          IndexerOptions& options) {
  ops::describe_indexer(fields, indexer);
  ops::describe_keys(fields, keys);
  fields.read("target", target, ops::pair_axes(keys), ops::kFloat32);
  ops::describe_indexer_options(fields, options);
}

void describe_target_forward(ops::Fields& fields, IndexerInputs& indexer, TensorView& target,
                             KeySelection& keys, IndexerOptions& options, TensorView& loss,
                             TensorView& dscores, std::optional<TensorView>& scores) {
  describe_target_loss(fields, indexer, target, keys, options);
  fields.read("scores", scores, ops::pair_axes(keys), ops::kFloat32);
  fields.write("loss", loss, "[T]", ops::kFloat32);
  fields.write("dscores", dscores, ops::pair_axes(keys), ops::kFloat32);
  if (ops::is_same_view(target, dscores)) fields.allow_overlap("target");
}

void describe_target_backward(ops::Fields& fields, IndexerInputs& indexer, TensorView& dscores,
                              KeySelection& keys, IndexerOptions& options, TensorView& dloss,
                              IndexerInputGrads& grads) {
  describe_target_loss(fields, indexer, dscores, keys, options);
  ops::describe_indexer_grads(fields, dloss, grads);
}

void describe_dense_loss(ops::Fields& fields, IndexerInputs& indexer, MlaScoreInputs& inputs, TensorView& lse,
                         KeyRanges& ranges, MlaCoreOptions& options, bool& relu) {
  ops::describe_indexer(fields, indexer);
  describe_imitated(fields, inputs, lse, options);
  ops::describe_ranges(fields, ranges);
  fields.option("relu", relu);
  if (fields.checking()) check_chunkable({std::nullopt, ranges});
}

void describe_dense_forward(ops::Fields& fields, IndexerInputs& indexer, MlaScoreInputs& inputs,
                            TensorView& lse, KeyRanges& ranges, MlaCoreOptions& options, bool& relu,
                            TensorView& loss) {
  describe_dense_loss(fields, indexer, inputs, lse, ranges, options, relu);
  fields.write("loss", loss, "[T]", ops::kFloat32);
}

void describe_dense_backward(ops::Fields& fields, IndexerInputs& indexer, MlaScoreInputs& inputs,
                             TensorView& lse, KeyRanges& ranges, MlaCoreOptions& options, bool& relu,
                             TensorView& dloss, IndexerInputGrads& grads) {
  describe_dense_loss(fields, indexer, inputs, lse, ranges, options, relu);
  ops::describe_indexer_grads(fields, dloss, grads);
}

// The same attention, whose queries are absorbed as the loss asks for them.
ops::TargetSource absorbed_source(const Context& context, const MlaScoreInputs& inputs, const TensorView& lse,
                                  const KeySelection& keys, const MlaCoreOptions& options) {
  const MlaShape shape = shape_of(inputs);
  if (shape.is_empty()) return {inputs.kv, lse, options.softmax_scale};
  const Absorption absorption(context, inputs, shape, options,
                              indexer_chunk_queries(ops::key_columns(keys, shape.keys), shape.queries));
  return {inputs.kv, lse, options.softmax_scale,
          [absorption](ops::Chunk chunk) { return absorption.forward(chunk); }, absorption.size()};
}

}  // namespace

void mla_indexer_target(const Context& context, const MlaScoreInputs& inputs, const TensorView& lse,
                        const KeySelection& keys, const MlaCoreOptions& options, const TensorView& target) {
  if (!ops::check(context, describe_mla_target, inputs, lse, keys, options, target)) return;
  ops::write_target(context, absorbed_source(context, inputs, lse, keys, options), keys, target);
}

void target_loss_forward(const Context& context, const IndexerInputs& indexer, const TensorView& target,
                         const KeySelection& keys, const IndexerOptions& options, const TensorView& loss,
                         const TensorView& dscores, const std::optional<TensorView>& scores) {
  if (!ops::check(context, describe_target_forward, indexer, target, keys, options, loss, dscores, scores))
    return;
  if (!ops::is_same_view(target, dscores)) runtime::copy(context, target, dscores);
  ops::run_indexer_loss(context, indexer, keys, options,
                        {.columns = dscores, .loss = loss, .scores = scores});
}

void target_loss_backward(const Context& context, const IndexerInputs& indexer, const TensorView& dscores,
                          const KeySelection& keys, const IndexerOptions& options, const TensorView& dloss,
                          const IndexerInputGrads& input_grads) {
  if (!ops::check(context, describe_target_backward, indexer, dscores, keys, options, dloss, input_grads))
    return;
  ops::run_indexer_loss(context, indexer, keys, options,
                        {.columns = dscores, .backward = {{dloss, input_grads}}});
}

void dense_loss_forward(const Context& context, const IndexerInputs& indexer, const MlaScoreInputs& inputs,
                        const TensorView& lse, const KeyRanges& ranges, const MlaCoreOptions& options,
                        bool relu, const TensorView& loss) {
  if (!ops::check(context, describe_dense_forward, indexer, inputs, lse, ranges, options, relu, loss)) return;
  const KeySelection keys{std::nullopt, ranges};
  ops::run_indexer_loss(context, indexer, keys, {.relu = relu},
                        {.source = absorbed_source(context, inputs, lse, keys, options), .loss = loss});
}

void dense_loss_backward(const Context& context, const IndexerInputs& indexer, const MlaScoreInputs& inputs,
                         const TensorView& lse, const KeyRanges& ranges, const MlaCoreOptions& options,
                         bool relu, const TensorView& dloss, const IndexerInputGrads& input_grads) {
  if (!ops::check(context, describe_dense_backward, indexer, inputs, lse, ranges, options, relu, dloss,
                  input_grads))
    return;
  const KeySelection keys{std::nullopt, ranges};
  ops::run_indexer_loss(
      context, indexer, keys, {relu, options.deterministic},
      {.source = absorbed_source(context, inputs, lse, keys, options), .backward = {{dloss, input_grads}}});
}

FOVEAL_ENTRY(mla_indexer_target, describe_mla_target, foveal::mla_indexer_target)
FOVEAL_ENTRY(target_loss_forward, describe_target_forward, foveal::target_loss_forward)
FOVEAL_ENTRY(target_loss_backward, describe_target_backward, foveal::target_loss_backward)
FOVEAL_ENTRY(dense_loss_forward, describe_dense_forward, foveal::dense_loss_forward)
FOVEAL_ENTRY(dense_loss_backward, describe_dense_backward, foveal::dense_loss_backward)

}  // namespace foveal
