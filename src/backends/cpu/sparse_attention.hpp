// Grouped-query attention on selected blocks, on the CPU.
#pragma once

#include "foveal/context.hpp"
#include "problem/sparse_attention.hpp"

namespace foveal::cpu {

void sparse_attention_forward(const Context& context, const ops::SparseAttentionProblem& problem);
void sparse_attention_backward(const Context& context, const ops::SparseAttentionGradProblem& problem);

}  // namespace foveal::cpu
