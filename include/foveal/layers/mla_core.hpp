// What lies between the linears of a latent attention layer, as pairs of calls that keep no state.
//
// There are T queries, S keys and H heads. The widths are C (latent), N (not rotated), R (rotated) and V
// (value). Gradients of activations are overwritten; those of weights, of any float type, are added to.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/flash_attention.hpp"
#include "foveal/indexer.hpp"
#include "foveal/key_selection.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct MlaCoreOptions {
  double softmax_scale;
  /// How the rotated channels of `q` are paired.
  bool interleaved = true;
  /// Asks for the same bits from every run of the backward.
  bool deterministic = false;
  /// How many absorbed queries exist at once; 0 leaves the choice to the library.
  std::int64_t chunk_queries = 0;
  /// The caller has rotated `q`, which saves the expanded attention a copy of it. `dq` is still the gradient
  /// of the queries as they were projected.
  bool q_is_rotated = false;
};

/// All that the attention's scores depend on.
struct MlaScoreInputs {
  TensorView q;         ///< [T,H,N+R], as projected: not yet rotated
  TensorView kv;        ///< [S,C+R], normalised and rotated
  TensorView k_up;      ///< [H,N,C]
  TensorView rotation;  ///< [T,R], of the queries, from `rope_table`
};

struct MlaCoreInputs {
  MlaScoreInputs scores;
  TensorView v_up;  ///< [H,V,C]
};

struct MlaCoreOutputs {
  TensorView heads;  ///< [T,H,V]
  TensorView lse;    ///< [T,H], fp32
};

struct MlaCoreInputGrads {
  TensorView dq;
  TensorView dkv;
  std::optional<TensorView> dk_up;
  std::optional<TensorView> dv_up;
};

/// Absorbs `k_up` into the queries, attends to the latent rows and applies `v_up`. `latent_out` [T,H,C] is
/// what the attention gave before that, which the backward needs.
///
/// With indices, `target` (fp32 [T,K]) receives that of `mla_indexer_target`, for less work than that takes.
void absorbed_attention_forward(const Context& context, const MlaCoreInputs& inputs, const KeySelection& keys,
                                const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                                const TensorView& latent_out,
                                const std::optional<TensorView>& target = std::nullopt);

void absorbed_attention_backward(const Context& context, const MlaCoreInputs& inputs,
                                 const KeySelection& keys, const MlaCoreOptions& options,
                                 const TensorView& latent_out, const TensorView& lse,
                                 const TensorView& dheads, const MlaCoreInputGrads& input_grads);

/// The same function for dense causal attention, in under a third of the arithmetic: it expands the latent
/// rows into keys and values for each head, and runs flash attention.
void expanded_attention_forward(const Context& context, const MlaCoreInputs& inputs,
                                const PackedSequences& sequences, const MlaCoreOptions& options,
                                const MlaCoreOutputs& outputs);

void expanded_attention_backward(const Context& context, const MlaCoreInputs& inputs,
                                 const PackedSequences& sequences, const MlaCoreOptions& options,
                                 const MlaCoreOutputs& outputs, const TensorView& dheads,
                                 const MlaCoreInputGrads& input_grads);

/// The leading tokens of a packed causal batch. The first `min(count, longest)` tokens of each later sequence
/// are early too, unless the mean length of the sequences is over three times that.
struct EarlyTokens {
  PackedSequences sequences;  ///< of the whole batch
  std::int64_t count;
  std::int64_t longest;  ///< no sequence has more of them
};

/// Sparse self-attention by both routes: expanded under a mask for the early tokens, which select so large a
/// share of their keys that this is less work, and absorbed for the others. `indices` [T,K] must be causal,
/// within each sequence and without repeats, as `indexer_topk` makes them. `latent_out` is [T-count,H,C].
void mixed_attention_forward(const Context& context, const MlaCoreInputs& inputs, const TensorView& indices,
                             const EarlyTokens& early, const MlaCoreOptions& options,
                             const MlaCoreOutputs& outputs, const TensorView& latent_out,
                             const std::optional<TensorView>& target = std::nullopt);

void mixed_attention_backward(const Context& context, const MlaCoreInputs& inputs, const TensorView& indices,
                              const EarlyTokens& early, const MlaCoreOptions& options,
                              const MlaCoreOutputs& outputs, const TensorView& latent_out,
                              const TensorView& dheads, const MlaCoreInputGrads& input_grads);

/// Writes the target (see indexer.hpp) of either attention, given its `lse`.
void mla_indexer_target(const Context& context, const MlaScoreInputs& inputs, const TensorView& lse,
                        const KeySelection& keys, const MlaCoreOptions& options, const TensorView& target);

/// The indexer's loss (fp32 [T]) against a target, to which other ranks may have added their heads.
/// `dscores`, for the backward, has the shape of the target and may be the target itself. `scores`, of
/// that shape too, are the indexer's, if the caller has them.
void target_loss_forward(const Context& context, const IndexerInputs& indexer, const TensorView& target,
                         const KeySelection& keys, const IndexerOptions& options, const TensorView& loss,
                         const TensorView& dscores, const std::optional<TensorView>& scores = std::nullopt);

void target_loss_backward(const Context& context, const IndexerInputs& indexer, const TensorView& dscores,
                          const KeySelection& keys, const IndexerOptions& options, const TensorView& dloss,
                          const IndexerInputGrads& input_grads);

/// `mla_indexer_target` and `target_loss_forward` over all visible keys, in memory linear in the sequence.
void dense_loss_forward(const Context& context, const IndexerInputs& indexer, const MlaScoreInputs& inputs,
                        const TensorView& lse, const KeyRanges& ranges, const MlaCoreOptions& options,
                        bool relu, const TensorView& loss);

void dense_loss_backward(const Context& context, const IndexerInputs& indexer, const MlaScoreInputs& inputs,
                         const TensorView& lse, const KeyRanges& ranges, const MlaCoreOptions& options,
                         bool relu, const TensorView& dloss, const IndexerInputGrads& input_grads);

// Released names, which stay as aliases.

inline void attention_mass(const Context& context, const MlaScoreInputs& inputs, const TensorView& lse,
                           const KeySelection& keys, const MlaCoreOptions& options,
                           const TensorView& target) {
  mla_indexer_target(context, inputs, lse, keys, options, target);
}

inline void mass_loss_forward(const Context& context, const IndexerInputs& indexer, const TensorView& target,
                              const KeySelection& keys, const IndexerOptions& options, const TensorView& loss,
                              const TensorView& dscores) {
  target_loss_forward(context, indexer, target, keys, options, loss, dscores);
}

inline void mass_loss_backward(const Context& context, const IndexerInputs& indexer,
                               const TensorView& dscores, const KeySelection& keys,
                               const IndexerOptions& options, const TensorView& dloss,
                               const IndexerInputGrads& input_grads) {
  target_loss_backward(context, indexer, dscores, keys, options, dloss, input_grads);
}

}  // namespace foveal
