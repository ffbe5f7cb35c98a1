#include "ops/indexer_fields.hpp"

namespace foveal::ops {
namespace {

void describe_imitated(Fields& fields, IndexerTarget& attention) {
  fields.read("q", attention.q, "[T,H,D]", kCompute);
  if (fields.checking()) check_width({"q", attention.q});
  fields.read("kv", attention.kv, "[S,D]", like("q"));
  fields.read("lse", attention.lse, "[T,H]", kFloat32);
  fields.option("softmax_scale", attention.softmax_scale);
  if (!fields.checking()) return;

  checked_float("softmax_scale", attention.softmax_scale);
  if (attention.q.device().is_cuda())
    check_multiple("on a GPU, the last size of q and kv", attention.q.size(2), kGpuWidthStep, kGpuMostKeyDim);
}

void describe_loss(Fields& fields, IndexerInputs& inputs, IndexerTarget& attention, KeySelection& keys,
                   IndexerOptions& options) {
  describe_indexer(fields, inputs);
  describe_keys(fields, keys);
  describe_imitated(fields, attention);
  describe_indexer_options(fields, options);
}

}  // namespace

void describe_indexer(Fields& fields, IndexerInputs& inputs) {
  fields.read("index_q", inputs.index_q, "[T,J,E]", kCompute);
  if (fields.checking()) {
    const Dims& shape = inputs.index_q.shape();
    check_width({"index_q", inputs.index_q});
    check_between("the number of heads of index_q", shape[1], 1, kMaxTokens);
    if (inputs.index_q.device().is_cuda()) {
      check_between("on a GPU, the number of heads of index_q", shape[1], 1, kGpuMostIndexHeads);
      check_multiple("on a GPU, the last size of index_q and index_k", shape[2], kGpuWidthStep,
                     kGpuMostIndexDim);
    }
  }
  fields.read("index_k", inputs.index_k, "[S,E]", like("index_q"));
  fields.read("weights", inputs.weights, "[T,J]", kFloat32);
}

void describe_indexer_options(Fields& fields, IndexerOptions& options) {
  fields.option("relu", options.relu);
  fields.option("deterministic", options.deterministic);
}

void describe_indexer_grads(Fields& fields, TensorView& dloss, IndexerInputGrads& grads, DTypeRule dindex_k) {
  fields.read("dloss", dloss, "[T]", kFloat32);
  fields.write("dindex_q", grads.dindex_q, "[T,J,E]", like("index_q"));
  fields.write("dindex_k", grads.dindex_k, "[S,E]", dindex_k);
  fields.write("dweights", grads.dweights, "[T,J]", kFloat32);
}

void describe_topk(Fields& fields, IndexerInputs& inputs, KeyRanges& ranges, IndexerOptions& options,
                   bool& is_fp8, TensorView& indices, std::optional<TensorView>& scores) {
  describe_indexer(fields, inputs);
  describe_ranges(fields, ranges);
  fields.option("relu", options.relu);
  fields.option("is_fp8", is_fp8);
  fields.write("indices", indices, "[T,K]", kInt32);
  fields.write("scores", scores, "[T,K]", kFloat32);
}

void describe_block_topk(Fields& fields, IndexerInputs& inputs, KeySelection& keys, IndexerOptions& options,
                         std::int64_t& block_size, TensorView& blocks) {
  describe_indexer(fields, inputs);
  describe_keys(fields, keys);
  fields.option("relu", options.relu);
  fields.option("block_size", block_size);
  if (fields.checking()) check_between("block_size", block_size, 1, kMaxTokens);
  fields.write("blocks", blocks, "[T,topk]", kInt32);
}

void describe_target(Fields& fields, IndexerTarget& attention, KeySelection& keys, TensorView& target) {
  describe_imitated(fields, attention);
  describe_keys(fields, keys);
  fields.write("target", target, pair_axes(keys), kFloat32);
}

void describe_loss_forward(Fields& fields, IndexerInputs& inputs, IndexerTarget& attention,
                           KeySelection& keys, IndexerOptions& options, TensorView& loss,
                           std::optional<TensorView>& dscores) {
  describe_loss(fields, inputs, attention, keys, options);
  fields.write("loss", loss, "[T]", kFloat32);
  fields.write("dscores", dscores, pair_axes(keys), kFloat32);
}

void describe_loss_backward(Fields& fields, IndexerInputs& inputs, IndexerTarget& attention,
                            KeySelection& keys, IndexerOptions& options, TensorView& dloss,
                            IndexerInputGrads& grads, std::optional<TensorView>& dscores) {
  describe_loss(fields, inputs, attention, keys, options);
  fields.read("dscores", dscores, pair_axes(keys), kFloat32);
  describe_indexer_grads(fields, dloss, grads);
}

void describe_loss_forward_chunk(Fields& fields, IndexerInputs& inputs, TensorView& target,
                                 KeySelection& keys, TensorView& loss) {
  describe_indexer(fields, inputs);
  describe_keys(fields, keys);
  fields.write("target", target, pair_axes(keys), kFloat32);
  fields.write("loss", loss, "[T]", kFloat32);
}

void describe_loss_backward_chunk(Fields& fields, IndexerInputs& inputs, TensorView& dscores,
                                  KeySelection& keys, TensorView& dloss, IndexerInputGrads& grads) {
  describe_indexer(fields, inputs);
  describe_keys(fields, keys);
  fields.read("dscores", dscores, pair_axes(keys), kFloat32);
  describe_indexer_grads(fields, dloss, grads, kTable);
}

}  // namespace foveal::ops
