// The part of an indexer that does not depend on what its keys are: its queries, the weights of its heads,
// and the share of each token in its loss. It reads a layer's activations, and sends no gradient back to
// them.
#pragma once

#include "foveal/indexer.hpp"
#include "foveal/loss_weights.hpp"
#include "layers/tokens.hpp"

namespace foveal::layers {

class IndexerQueries {
 public:
  struct Plan {
    Parameter wq_b;
    Parameter weights_proj;
    NormRopeOptions rope;
    double loss_coefficient;
    Reduction loss_reduction;
  };

  /// Buffers for the backward of the loss.
  struct Grads {
    Tensor dlosses;  ///< filled
    Tensor dindex_q;
    Tensor dindex_k;
    Tensor dhead_weights;

    IndexerInputGrads inputs() const { return {dindex_q, dindex_k, dhead_weights}; }
  };

  /// Runs the projections.
  IndexerQueries(const Context& context, const Plan& plan, const Tokens& tokens, Tensor hidden,
                 Tensor query_latent);

  IndexerInputs with(const TensorView& index_k) const { return {index_q_, index_k, head_weights_}; }
  Tensor new_losses(const Context& context) const;
  /// Writes the layer's loss, fp32 [1], from that of each token.
  void reduce(const Context& context, const TensorView& losses, const TensorView& loss) const;

  Grads new_grads(const Context& context, const TensorView& index_k, double loss_scale) const;
  /// It overwrites the gradients of the queries and of the heads' weights.
  void backward(const Context& context, const Grads& grads, WeightGrads& deferred) const;

 private:
  /// Multiplies by 1/√(J·E), in place.
  void scale_head_weights(const Context& context, const TensorView& values) const;
  Tensor token_weights(const Context& context, double scale) const;

  Plan plan_;
  Tokens tokens_;
  Tensor hidden_;
  Tensor query_latent_;
  Tensor index_q_;
  Tensor head_weights_;
};

}  // namespace foveal::layers
