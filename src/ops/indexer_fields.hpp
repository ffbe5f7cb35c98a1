// The descriptions of the indexer's operations, each with the parameters of its function.
#pragma once

#include "ops/shared_fields.hpp"

namespace foveal::ops {

void describe_topk(Fields& fields, IndexerInputs& inputs, KeyRanges& ranges, IndexerOptions& options,
                   bool& is_fp8, TensorView& indices, std::optional<TensorView>& scores);

void describe_block_topk(Fields& fields, IndexerInputs& inputs, KeySelection& keys, IndexerOptions& options,
                         std::int64_t& block_size, TensorView& blocks);

void describe_target(Fields& fields, IndexerTarget& attention, KeySelection& keys, TensorView& target);

/// With `dscores`, the forward keeps the scores' gradients there, and the backward does not recompute them.
void describe_loss_forward(Fields& fields, IndexerInputs& inputs, IndexerTarget& attention,
                           KeySelection& keys, IndexerOptions& options, TensorView& loss,
                           std::optional<TensorView>& dscores);

void describe_loss_backward(Fields& fields, IndexerInputs& inputs, IndexerTarget& attention,
                            KeySelection& keys, IndexerOptions& options, TensorView& dloss,
                            IndexerInputGrads& grads, std::optional<TensorView>& dscores);

void describe_loss_forward_chunk(Fields& fields, IndexerInputs& inputs, TensorView& target,
                                 KeySelection& keys, TensorView& loss);

void describe_loss_backward_chunk(Fields& fields, IndexerInputs& inputs, TensorView& dscores,
                                  KeySelection& keys, TensorView& dloss, IndexerInputGrads& grads);

}  // namespace foveal::ops
