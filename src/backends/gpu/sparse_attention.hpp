// The query-major schedule of block-sparse attention, which takes any problem on any GPU.
#pragma once

#include "backends/target.hpp"
#include "foveal/context.hpp"
#include "problem/sparse_attention.hpp"
#include "sparse/params.hpp"

namespace foveal::gpu {

struct SparseBackwardPlan {
  sparse::GatherPlan gather;
  sparse::KeySumsPlan key_sums;
  bool loads_by_tma = false;
};

sparse::GatherPlan plan_sparse_forward(const Target& target, const ops::SparseAttentionProblem& problem);
void sparse_forward(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                    const sparse::GatherPlan& plan);

SparseBackwardPlan plan_sparse_backward(const Target& target, const ops::SparseAttentionGradProblem& problem);
void sparse_backward(const Context& context, const Target& target,
                     const ops::SparseAttentionGradProblem& problem, const SparseBackwardPlan& plan);

}  // namespace foveal::gpu
