#include "backends/hopper/operations.hpp"
#include "indexer/hopper/params.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::hopper {
namespace {

using gpu::instantiate;
using gpu::Named;
using gpu::size;

TensorMap query_map(const TensorView& q, int queries, int heads) {
  return runtime::make_tensor_map(q.unsqueeze(0), {1, queries, heads, kPanelColumns});
}

}  // namespace

gpu::HeadSumPlan plan_head_sum(const Target& /*target*/, const gpu::HeadSumVariant& variant) {
  const auto plan = SumHeadsPlan::of(size(variant.q, 2), size(variant.q, 1), variant.gathers);
  const std::string traits =
      instantiate("foveal::hopper::SumHeadsTraits", variant.q.dtype(), variant.term,
                  Named{"depth", plan.depth}, Named{"heads", plan.heads}, Named{"gathers", plan.gathers});
  const auto start = [plan](const Context& context, const runtime::Launch& launch,
                            const foveal::SumHeadsParams& params, const TensorView& q, const TensorView& k) {
    const SumHeadsParams with_maps{
        params, query_map(q, plan.queries(), plan.heads),
        runtime::make_tensor_map(k.unsqueeze(0).unsqueeze(0), {1, 1, kIndexerKeys, kPanelColumns})};
    runtime::launch(context, q.device(), launch, &with_maps);
  };
  return {
      .launch = {{"indexer/hopper/sum_heads.cuh", instantiate("foveal::hopper::indexer_sum_heads", traits)},
                 {.threads = plan.threads(), .shared_bytes = plan.shared_bytes()}},
      .heads = plan.heads,
      .block_queries = plan.block_queries(),
      .blocks_per_sm = plan.blocks_per_sm(),
      .start = start};
}

gpu::IndexerBackwardPlan plan_indexer_backward(const Target& /*target*/,
                                               const ops::IndexerLossGradProblem& problem) {
  const TensorView& index_q = problem.scores.index_q;
  const int depth = indexer_backward_depth(size(index_q, 2));
  const std::string name = instantiate("foveal::hopper::indexer_backward", index_q.dtype(),
                                       Named{"depth", depth}, Named{"deterministic", problem.deterministic});
  const auto start = [](const Context& context, const runtime::Launch& launch,
                        const foveal::IndexerBackwardParams& params, const TensorView& q) {
    const IndexerBackwardParams with_map{params, query_map(q, 1, kIndexerHeads)};
    runtime::launch(context, q.device(), launch, &with_map);
  };
  return {{{"indexer/hopper/backward.cuh", name},
           {index_q.size(0), kIndexerBackwardThreads, indexer_backward_shared_bytes(depth)}},
          start};
}

}  // namespace foveal::hopper
