#include "layers/indexer_branch.hpp"

#include "layers/tensors.hpp"
#include "ops/indexer_rounding.hpp"

namespace foveal::layers {

IndexerBranch::IndexerBranch(const Context& context, const IndexerWeights& weights, const DsaOptions& options,
                             const Tokens& tokens, const Tensor& hidden, const Tensor& query_latent)
    : options_(options),
      tokens_(tokens),
      queries_(context,
               {weights.wq_b,
                weights.weights_proj,
                {.interleaved = options.interleaved},
                options.loss_coefficient,
                options.loss_reduction},
               tokens, hidden, query_latent),
      index_k_(new_like(context, hidden, {tokens.count(), weights.wk.value.size(0)})),
      keys_(context,
            {.linear = weights.wk,
             .scale = weights.k_norm,
             .bias = weights.k_norm_bias,
             .options = {.norm = Norm::kLayer,
                         .epsilon = options.norm_epsilon,
                         .interleaved = options.interleaved},
             .rotates = true},
            tokens, hidden, index_k_) {}

Tensor IndexerBranch::select(const Context& context, bool keeps_scores) {
  Tensor indices = new_like(context, tokens_.ends, {tokens_.count(), options_.topk});
  if (keeps_scores) scores_ = new_floats(context, indices.device(), indices.shape());
  ops::select_keys(context, inputs(), tokens_.ranges(), {.relu = options_.relu}, false, indices, scores_);
  return indices;
}

TensorView IndexerBranch::new_target(const Context& context, const TensorView& indices) {
  return dscores_.emplace(new_floats(context, indices.device(), indices.shape()));
}

void IndexerBranch::loss_forward(const Context& context, const Imitated& attention, const TensorView& loss) {
  const auto& [scores, lse, keys, core_options] = attention;
  const Tensor losses = queries_.new_losses(context);
  if (dscores_) {
    target_loss_forward(context, inputs(), *dscores_, keys, {.relu = options_.relu}, losses, *dscores_,
                        scores_);
    scores_.reset();
  } else {
    dense_loss_forward(context, inputs(), scores, lse, keys.ranges, core_options, options_.relu, losses);
  }
  queries_.reduce(context, losses, loss);
}

void IndexerBranch::loss_backward(const Context& context, const Imitated& attention, double scale,
                                  WeightGrads& deferred) const {
  const auto& [scores, lse, keys, core_options] = attention;
  const IndexerQueries::Grads grads = queries_.new_grads(context, index_k_, scale);
  if (dscores_) {
    target_loss_backward(context, inputs(), *dscores_, keys, {options_.relu, core_options.deterministic},
                         grads.dlosses, grads.inputs());
  } else {
    dense_loss_backward(context, inputs(), scores, lse, keys.ranges, core_options, options_.relu,
                        grads.dlosses, grads.inputs());
  }
  queries_.backward(context, grads, deferred);
  keys_.backward(context, grads.dindex_k, {std::nullopt, Write::kAdd, deferred});
}

}  // namespace foveal::layers
