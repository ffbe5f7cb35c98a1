// What the Hopper back end brings to the registry: its plans, and the launches that are its own.
#pragma once

#include "backends/gpu/flash_attention.hpp"
#include "backends/gpu/indexer.hpp"
#include "base/tensor_map.hpp"
#include "matmul/hopper/params.hpp"
#include "problem/matmul.hpp"
#include "problem/mla_attention.hpp"

namespace foveal::hopper {

gpu::FlashForwardLaunches<TensorMap> plan_flash_forward(const Target& target,
                                                        const ops::FlashAttentionProblem& problem);
gpu::FlashBackwardLaunches<TensorMap> plan_flash_backward(const Target& target,
                                                          const ops::FlashAttentionGradProblem& problem);

runtime::KernelSpec plan_mla_forward(const Target& target, const ops::MlaAttentionProblem& problem);
void mla_forward(const Context& context, const Target& target, const ops::MlaAttentionProblem& problem,
                 const runtime::KernelSpec& kernel);

/// The kernels of latent attention's backward. A deterministic one bounds dKV in a first pass.
struct MlaBackwardPlan {
  runtime::KernelSpec main_pass;
  std::optional<runtime::KernelSpec> bounding_pass;
  bool is_paired;  // the CTAs of a query form clusters of two
  int query_rows;  // of a work item's 64 that one query takes; if fewer, queries form groups
  bool sorts_keys;
  std::int64_t most_queries;  // of one launch
  int paced_waves;            // after so many, the CTAs are lined up again; 0 if they run free
};

MlaBackwardPlan plan_mla_backward(const Target& target, const ops::MlaAttentionGradProblem& problem);
void mla_backward(const Context& context, const Target& target, const ops::MlaAttentionGradProblem& problem,
                  const MlaBackwardPlan& plan);

bool skips_tiles(const Target& target, const ops::MatmulProblem& problem);
LiveMatmulPlan plan_live_matmul(const Target& target, const ops::MatmulProblem& problem);
void live_matmul(const Context& context, const Target& target, const ops::MatmulProblem& problem,
                 const LiveMatmulPlan& plan);

/// How many queries' probabilities are recorded at once.
std::int64_t plan_mla_target(const Target& target, const ops::MlaTargetProblem& problem);
void mla_target(const Context& context, const Target& target, const ops::MlaTargetProblem& problem,
                std::int64_t chunk_queries);

bool has_expanded_target(std::int64_t plain, std::int64_t rotated);
runtime::KernelSpec plan_expanded_target(const Target& target, const ops::ExpandedTargetProblem& problem);
void expanded_target(const Context& context, const Target& target, const ops::ExpandedTargetProblem& problem,
                     const runtime::KernelSpec& kernel);

gpu::HeadSumPlan plan_head_sum(const Target& target, const gpu::HeadSumVariant& variant);
gpu::IndexerBackwardPlan plan_indexer_backward(const Target& target,
                                               const ops::IndexerLossGradProblem& problem);

}  // namespace foveal::hopper
