// The parts of flash attention that its variants share.
#pragma once

#include "foveal/flash_attention.hpp"
#include "ops/fields.hpp"
#include "ops/layout.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::ops::flash {

void describe_forward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                      FlashAttentionOutputs& outputs);
void describe_backward(Fields& fields, FlashAttentionInputs& inputs, FlashAttentionOptions& options,
                       FlashAttentionOutputs& outputs, FlashAttentionOutputGrads& output_grads,
                       FlashAttentionInputGrads& grads);

/// What a description that names the tensors otherwise must still check.
void check_heads_and_options(const FlashAttentionInputs& inputs, const FlashAttentionOptions& options);

/// Whether the shapes alone tell that no query sees any key.
bool is_empty(const FlashAttentionInputs& inputs);
/// These write the results of such a call.
void finish_empty(const Context& context, const FlashAttentionInputs& inputs,
                  const FlashAttentionOutputs& outputs);
void finish_empty(const Context& context, const FlashAttentionInputs& inputs,
                  const FlashAttentionOutputs& outputs, const FlashAttentionOutputGrads& output_grads,
                  const FlashAttentionInputGrads& grads);

FlashAttentionProblem stage_forward(Staging& staging, const FlashAttentionInputs& inputs,
                                    const FlashAttentionOptions& options,
                                    const FlashAttentionOutputs& outputs);
FlashAttentionGradProblem stage_backward(Staging& staging, const FlashAttentionInputs& inputs,
                                         const FlashAttentionOptions& options,
                                         const FlashAttentionOutputs& outputs,
                                         const FlashAttentionOutputGrads& output_grads,
                                         const FlashAttentionInputGrads& grads);

}  // namespace foveal::ops::flash
