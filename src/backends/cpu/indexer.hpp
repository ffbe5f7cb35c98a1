// The indexer on the CPU.
#pragma once

#include "problem/indexer.hpp"

namespace foveal::cpu {

void indexer_topk(const Context& context, const ops::IndexerTopkProblem& problem);
void indexer_block_topk(const Context& context, const ops::IndexerBlockTopkProblem& problem);
void indexer_target(const Context& context, const ops::IndexerTargetProblem& problem);
void indexer_loss_forward(const Context& context, const ops::IndexerLossProblem& problem);
void indexer_loss_backward(const Context& context, const ops::IndexerLossGradProblem& problem);

}  // namespace foveal::cpu
