// The key-major schedule of block-sparse attention, for large blocks.
#pragma once

#include "backends/target.hpp"
#include "foveal/context.hpp"
#include "problem/sparse_attention.hpp"
#include "sparse/params.hpp"

namespace foveal::hopper {

/// For row invariance, these look at nothing but the sizes of a block and of a head.
bool takes_sparse_forward(const Target& target, const ops::SparseAttentionProblem& problem);
bool takes_sparse_backward(const Target& target, const ops::SparseAttentionGradProblem& problem);

sparse::BlockPlan plan_sparse_forward(const Target& target, const ops::SparseAttentionProblem& problem);
void sparse_forward(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                    const sparse::BlockPlan& plan);

sparse::BlockPlan plan_sparse_backward(const Target& target, const ops::SparseAttentionGradProblem& problem);
void sparse_backward(const Context& context, const Target& target,
                     const ops::SparseAttentionGradProblem& problem, const sparse::BlockPlan& plan);

}  // namespace foveal::hopper
