#include "layers/indexer_queries.hpp"

#include <cmath>
#include <utility>

#include "layers/tensors.hpp"

namespace foveal::layers {

IndexerQueries::IndexerQueries(const Context& context, const Plan& plan, const Tokens& tokens, Tensor hidden,
                               Tensor query_latent)
    : plan_(plan),
      tokens_(tokens),
      hidden_(std::move(hidden)),
      query_latent_(std::move(query_latent)),
      index_q_(
          split_heads(Linear(plan.wq_b).forward(context, query_latent_), plan.weights_proj.value.size(0))),
      head_weights_(new_floats(context, hidden_.device(), {tokens.count(), index_q_.size(1)})) {
  norm_rope_forward(context, {.x = index_q_, .rotation = tokens.rotation}, plan.rope, index_q_);
  runtime::copy(context, Linear(plan.weights_proj).forward(context, hidden_), head_weights_);
  scale_head_weights(context, head_weights_);
}

Tensor IndexerQueries::new_losses(const Context& context) const {
  return new_floats(context, hidden_.device(), {tokens_.count()});
}

void IndexerQueries::reduce(const Context& context, const TensorView& losses, const TensorView& loss) const {
  matmul(context, token_weights(context, 1).unsqueeze(0), losses.unsqueeze(1), loss.unsqueeze(0));
}

IndexerQueries::Grads IndexerQueries::new_grads(const Context& context, const TensorView& index_k,
                                                double loss_scale) const {
  return {token_weights(context, loss_scale), new_like(context, index_q_), new_like(context, index_k),
          new_like(context, head_weights_)};
}

void IndexerQueries::backward(const Context& context, const Grads& grads, WeightGrads& deferred) const {
  norm_rope_backward(context, {.x = index_q_, .rotation = tokens_.rotation}, plan_.rope, grads.dindex_q,
                     {grads.dindex_q});
  Linear(plan_.wq_b).defer_weight_grad(query_latent_, join_heads(grads.dindex_q), deferred);

  const Tensor dprojected = new_like(context, hidden_, head_weights_.shape());
  scale_head_weights(context, grads.dhead_weights);
  runtime::copy(context, grads.dhead_weights, dprojected);
  Linear(plan_.weights_proj).defer_weight_grad(hidden_, dprojected, deferred);
}

void IndexerQueries::scale_head_weights(const Context& context, const TensorView& values) const {
  norm_rope_forward(context, {.x = values}, {.scale = 1 / std::sqrt(plan_.wq_b.value.size(0))}, values);
}

Tensor IndexerQueries::token_weights(const Context& context, double scale) const {
  Tensor weights = new_losses(context);
  loss_weights(context, tokens_.ends, scale * plan_.loss_coefficient, plan_.loss_reduction, weights);
  return weights;
}

}  // namespace foveal::layers
