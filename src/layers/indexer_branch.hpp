// The indexer within a layer. It reads the layer's activations, and sends no gradient back to them.
#pragma once

#include <optional>

#include "foveal/layers/absorbed_mla.hpp"
#include "foveal/layers/mla_core.hpp"
#include "layers/indexer_queries.hpp"
#include "layers/steps.hpp"

namespace foveal::layers {

/// The attention that the indexer learns from.
struct Imitated {
  MlaScoreInputs scores;
  TensorView lse;
  KeySelection keys;
  MlaCoreOptions options;
};

/// The indexer's activations for one micro-batch.
class IndexerBranch {
 public:
  /// Runs the projections.
  IndexerBranch(const Context& context, const IndexerWeights& weights, const DsaOptions& options,
                const Tokens& tokens, const Tensor& hidden, const Tensor& query_latent);

  /// With `keeps_scores`, they serve the next `loss_forward`, which must be on this selection.
  Tensor select(const Context& context, bool keeps_scores);

  /// Room for the target of a sparse loss, which the attention must fill before `loss_forward`.
  TensorView new_target(const Context& context, const TensorView& indices);

  /// Writes the layer's loss, fp32 [1].
  void loss_forward(const Context& context, const Imitated& attention, const TensorView& loss);
  void loss_backward(const Context& context, const Imitated& attention, double scale,
                     WeightGrads& deferred) const;

 private:
  IndexerInputs inputs() const { return queries_.with(index_k_); }

  DsaOptions options_;
  Tokens tokens_;
  IndexerQueries queries_;
  Tensor index_k_;
  NormedProjection keys_;
  std::optional<Tensor> scores_;
  std::optional<Tensor> dscores_;  // of a sparse loss; at first its target
};

}  // namespace foveal::layers
