#include <algorithm>

#include "backends/gpu/key_tables.hpp"
#include "backends/gpu/mla_chunks.hpp"
#include "backends/portable/operations.hpp"
#include "mla/portable/params.hpp"
#include "runtime/memory.hpp"

namespace foveal::portable {
namespace {

using namespace gpu;
using runtime::KernelSpec;

MlaParams forward_params(const ops::MlaAttentionProblem& problem, const Chunk& chunk, int group_heads) {
  return {.q = head_rows(chunk.of(problem.q)),
          .kv = row_table(problem.kv),
          .used = chunk.used,
          .out = head_rows(chunk.of(problem.out)),
          .lse = chunk.of(problem.lse).data_as<float>(),
          .sink = data_or_null<float>(problem.sink),
          .scale = problem.scale,
          .queries = chunk.queries(),
          .heads = size(problem.q, 1),
          .head_groups = ceil_div(size(problem.q, 1), group_heads),
          .value_dim = size(problem.out, 2)};
}

}  // namespace

KernelSpec plan_mla_forward(const Target& /*target*/, const ops::MlaAttentionProblem& problem) {
  return {"mla/portable/forward.cuh", instantiate("foveal::portable::mla_forward",
                                                  mla_traits("foveal::portable::MlaForwardTraits", problem),
                                                  Named{"max_logits", problem.max_logits.has_value()})};
}

void mla_forward(const Context& context, const Target& target, const ops::MlaAttentionProblem& problem,
                 const KernelSpec& kernel) {
  Chunks(context, problem).for_each([&](const Chunk& chunk) {
    const MlaForwardParams params{forward_params(problem, chunk, kMlaForwardHeads),
                                  data_or_null<float>(problem.max_logits)};
    runtime::launch(context, target.device, kernel,
                    {std::int64_t{chunk.queries()} * params.common.head_groups, kMlaThreads,
                     mla_forward_shared_bytes(size(problem.q, 2))},
                    &params);
  });
}

MlaBackwardPlan plan_mla_backward(const Target& /*target*/, const ops::MlaAttentionGradProblem& problem) {
  const ops::MlaAttentionProblem& inputs = problem.forward;
  const int group_heads = size(inputs.q, 1) > 64 ? kStreamedHeads : 64;
  const int most_keys = inputs.keys.indices ? size(*inputs.keys.indices, 1) : size(inputs.kv, 0);
  const std::string traits =
      mla_traits("foveal::portable::MlaBackwardTraits", inputs, Named{"heads", group_heads},
                 Named{"deterministic", problem.deterministic});
  return {.kernel = {"mla/portable/backward.cuh", instantiate("foveal::portable::mla_backward", traits)},
          .group_heads = group_heads,
          .segment_keys = std::min(round_up(most_keys, kStreamedKeys), kMlaSegmentKeys),
          .has_segments = most_keys > kMlaSegmentKeys};
}

void mla_backward(const Context& context, const Target& target, const ops::MlaAttentionGradProblem& problem,
                  const MlaBackwardPlan& plan) {
  const ops::MlaAttentionProblem& inputs = problem.forward;
  const Device device = target.device;
  const DType dtype = inputs.q.dtype();
  const int heads = size(inputs.q, 1);
  const Chunks chunks(context, problem, inputs.q.size(0));
  const std::int64_t blocks =
      std::min<std::int64_t>(chunks.size() * ceil_div(heads, plan.group_heads), target.persistent_blocks());

  const auto scratch = [&](const Dims& shape, DType type) {
    return runtime::allocate_scratch(context, shape, type, device);
  };
  const Tensor delta = scratch({chunks.size(), heads}, DType::kFloat32);
  const Tensor score_grads = scratch({blocks, plan.segment_keys, plan.group_heads}, dtype);
  const Tensor unfinished_dq =
      plan.has_segments
          ? scratch({blocks, plan.group_heads, 4, mla_warp_columns(size(inputs.q, 2))}, DType::kFloat32)
          : Tensor();
  const Upstream upstream(context, problem, chunks.size());
  const SinkShares dsink(context, problem.dsink, chunks.size());
  const SummedTable dkv(context, problem.dkv, chunks.size(), problem.deterministic);

  chunks.for_each([&](const Chunk& chunk) {
    const MlaBackwardParams params = {.forward = forward_params(inputs, chunk, plan.group_heads),
                                      .dout = head_rows(upstream.prepare(chunk)),
                                      .dq = head_rows(chunk.of(problem.dq)),
                                      .dkv = dkv.sums(),
                                      .dlse = data_or_null<float>(chunk.of(problem.dlse)),
                                      .scales = upstream.scales(),
                                      .ticket = chunk.counters,
                                      .delta = delta.data_as<float>(),
                                      .dsink = dsink.data(),
                                      .dsink_stride = dsink.stride(),
                                      .score_grads = score_grads.data_as<u16>(),
                                      .unfinished_dq = unfinished_dq.data_as<float>(),
                                      .segment_keys = plan.segment_keys};
    dkv.begin();
    runtime::launch(context, device,
                    {"mla/portable/prepare.cuh", instantiate("foveal::portable::mla_prepare", dtype)},
                    {chunk.queries(), kMlaThreads}, &params);
    runtime::launch(context, device, plan.kernel, {blocks, kMlaThreads, kMlaBackwardSharedBytes}, &params);
    dkv.settle();
    dsink.settle(chunk.queries());
  });
}

}  // namespace foveal::portable
