// Latent attention as a layer runs it, on one chunk of queries.
//
// `is_wanted` is int32 [1], and may be 0 only if no query has a key. A back end may then write nothing.
#pragma once

#include <optional>

#include "foveal/mla_attention.hpp"

namespace foveal::ops {

/// `mla_attention_forward`, and with a `target`, which needs indices, `indexer_target` of its result. A back
/// end may take the target from the attention's own probabilities, which saves computing the scores again.
void attend_chunk(const Context& context, const MlaAttentionInputs& inputs,
                  const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                  const std::optional<TensorView>& target, const std::optional<TensorView>& is_wanted);

/// `mla_attention_backward_chunk`.
void attend_chunk_backward(const Context& context, const MlaAttentionInputs& inputs,
                           const MlaAttentionOptions& options, const MlaAttentionOutputs& outputs,
                           const MlaAttentionOutputGrads& output_grads,
                           const MlaAttentionInputGrads& input_grads,
                           const std::optional<TensorView>& is_wanted);

}  // namespace foveal::ops
