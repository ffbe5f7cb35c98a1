#include "indexer.hpp"

#include "key_selection.hpp"

namespace foveal::bindings {
namespace {

// What both directions of the loss begin with.
struct LossArguments {
  explicit LossArguments(Call& call)
      : inputs(read_indexer_inputs(call)),
        target{.q = call.tensor("q"), .kv = call.tensor("kv"), .lse = call.tensor("lse"), .softmax_scale = 0},
        keys(read_selection(call)) {
    target.softmax_scale = call.value<double>();
    options = {.relu = call.value<bool>(), .deterministic = call.value<bool>()};
    dscores = call.optional_tensor("dscores");
  }

  IndexerInputs inputs;
  IndexerTarget target;
  KeySelection keys;
  IndexerOptions options;
  std::optional<TensorView> dscores;  // present if the forward keeps them for the backward
};

ffi::Any topk(Call& call) {
  const IndexerInputs inputs = read_indexer_inputs(call);
  const KeyRanges ranges = read_ranges(call);
  const IndexerOptions options{.relu = call.value<bool>()};
  const TensorView indices = call.tensor("indices");
  indexer_topk(call.context(), inputs, ranges, options, indices);
  return {};
}

ffi::Any loss_forward(Call& call) {
  const auto [inputs, target, keys, options, dscores] = LossArguments(call);
  const TensorView loss = call.tensor("loss");
  const Context context = call.context();
  // Neither step sees all the arguments, so the whole call checks them even if it does not run.
  Context whole = context;
  whole.validate_only = context.validate_only || dscores.has_value();
  indexer_loss_forward(whole, inputs, target, keys, options, loss);
  if (dscores) {
    indexer_head_sum(context, target, keys, *dscores);
    indexer_loss_forward_chunk(context, inputs, *dscores, keys, options, loss);
  }
  return {};
}

ffi::Any loss_backward(Call& call) {
  const auto [inputs, target, keys, options, dscores] = LossArguments(call);
  const TensorView dloss = call.tensor("dloss");
  const IndexerInputGrads grads = read_indexer_grads(call);
  if (dscores) {
    indexer_loss_backward_chunk(call.context(), inputs, *dscores, keys, options, dloss, grads);
  } else {
    indexer_loss_backward(call.context(), inputs, target, keys, options, dloss, grads);
  }
  return {};
}

ffi::Any head_sum(Call& call) {
  IndexerTarget target{
      .q = call.tensor("q"), .kv = call.tensor("kv"), .lse = call.tensor("lse"), .softmax_scale = 0};
  const KeySelection keys = read_selection(call);
  target.softmax_scale = call.value<double>();
  const TensorView sum = call.tensor("head_sum");
  indexer_head_sum(call.context(), target, keys, sum);
  return {};
}

}  // namespace

IndexerInputs read_indexer_inputs(Call& call) {
  return {.index_q = call.tensor("index_q"),
          .index_k = call.tensor("index_k"),
          .weights = call.tensor("weights")};
}

IndexerInputGrads read_indexer_grads(Call& call) {
  return {.dindex_q = call.tensor("dindex_q"),
          .dindex_k = call.tensor("dindex_k"),
          .dweights = call.tensor("dweights")};
}

FOVEAL_EXPORT(indexer_topk, topk)
FOVEAL_EXPORT(indexer_loss_forward, loss_forward)
FOVEAL_EXPORT(indexer_loss_backward, loss_backward)
FOVEAL_EXPORT(indexer_head_sum, head_sum)

}  // namespace foveal::bindings
