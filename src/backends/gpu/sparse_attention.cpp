#include "backends/gpu/sparse_attention.hpp"

#include "backends/gpu/sparse_lists.hpp"
#include "runtime/memory.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::gpu {
namespace {

using namespace sparse;

runtime::KernelSpec gather_kernel(const char* name, DType dtype, const GatherPlan& plan) {
  const std::string fields = initialise("foveal::sparse::GatherPlan", Named{"key_dim", plan.key_dim},
                                        Named{"value_dim", plan.value_dim},
                                        Named{"step_keys", plan.step_keys}, Named{"stages", plan.stages});
  return {"sparse/gather.cuh", instantiate(name, dtype, fields)};
}

runtime::Launch key_sums_launch(const Target& target, DType dtype, const SparseBackwardPlan& plan) {
  const KeySumsPlan& sums = plan.key_sums;
  const std::string fields = initialise("foveal::sparse::KeySumsPlan", Named{"width", sums.width},
                                        Named{"step_visits", sums.step_visits}, Named{"stages", sums.stages});
  const std::int64_t sms = target.persistent_blocks();
  if (plan.loads_by_tma) {
    return {{"sparse/hopper/key_sums.cuh", instantiate("foveal::sparse::key_sums_by_tma", dtype, fields)},
            {sms, kItemThreads + 32 * kLoaderWarps, sums.shared_bytes()}};
  }
  return {{"sparse/portable/key_sums.cuh", instantiate("foveal::sparse::key_sums_in_step", dtype, fields)},
          {sms * (sums.width > 128 ? 1 : 2), kItemThreads, sums.shared_bytes()}};
}

/// Of [T,H,D], as [T,Hk,H/Hk,D], so that a box that overhangs a group of heads reads zeros.
TensorMap grouped_map(const TensorView& rows, std::int64_t group) {
  const TensorView grouped(rows.data(), rows.dtype(), rows.device(),
                           {rows.size(0), rows.size(1) / group, group, rows.size(2)},
                           {rows.stride(0), rows.stride(1) * group, rows.stride(1), 1});
  return runtime::make_tensor_map(grouped, {1, 1, kWarpHeads, 64});
}

int gather_warps(const ForwardParams& params) {
  return checked_items(std::int64_t{params.chunk.queries} * params.chunk.kv_heads *
                       ceil_div(params.group, kWarpHeads));
}

}  // namespace

GatherPlan plan_sparse_forward(const Target& /*target*/, const ops::SparseAttentionProblem& problem) {
  const int key_dim = round_up(size(problem.k, 2), 64);
  const int value_dim = round_up(size(problem.v, 2), 64);
  return {.key_dim = key_dim,
          .value_dim = value_dim,
          .step_keys = key_dim + value_dim > 256 ? 16 : 32,
          .stages = 2};
}

void sparse_forward(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                    const GatherPlan& plan) {
  const SparseForward call(context, problem);
  runtime::launch(context, target.device,
                  gather_kernel("foveal::sparse::gather_forward", problem.q.dtype(), plan),
                  {gather_warps(call.params()), 32, plan.forward_bytes()}, &call.params());
}

SparseBackwardPlan plan_sparse_backward(const Target& target,
                                        const ops::SparseAttentionGradProblem& problem) {
  const GatherPlan gather = plan_sparse_forward(target, problem.forward);
  const int width = std::max(gather.key_dim, gather.value_dim);
  if (target.family != "hopper")
    return {gather, {.width = width, .step_visits = 2, .stages = width > 128 ? 3 : 4}};
  return {gather,
          {.width = width, .step_visits = 2, .stages = width > 128 ? 8 : 12},
          /*loads_by_tma=*/true};
}

void sparse_backward(const Context& context, const Target& target,
                     const ops::SparseAttentionGradProblem& problem, const SparseBackwardPlan& plan) {
  const ops::SparseAttentionProblem& inputs = problem.forward;
  const DType dtype = inputs.q.dtype();
  const int group = size(inputs.q, 1) / size(inputs.k, 1);
  const int positions = round_up(std::min(selected_slots(inputs) * inputs.block_size, size(inputs.k, 0)),
                                 plan.gather.step_keys);
  const std::int64_t words = std::int64_t{positions} * round_up(group, kWarpHeads) / 2;
  const InversionPlan inversion_plan{.passes_per_head = kKeySumPasses, .is_ordered = problem.deterministic};
  // Every tile reads the chunk's Q, and later its dO, which should therefore fit in L2. But with too few
  // queries for the keys, a tile would not have the visits to pay for adding its sums.
  constexpr int kKeysPerQuery = 64;
  const std::int64_t cached_queries =
      target.gpu->l2_bytes / 2 / (std::int64_t{2} * group * plan.key_sums.width);
  const SparseChunks chunks(inputs, 8 * words + inversion_plan.bytes(inputs),
                            std::max<std::int64_t>({cached_queries, inputs.k.size(0) / kKeysPerQuery, 1024}));

  const SparseBackward call(context, problem);
  const Inversion inversion(context, target, inputs, chunks, inversion_plan);
  const Tensor weights = runtime::allocate_scratch(context, {2, chunks.kv_heads(), chunks.queries(), words},
                                                   DType::kInt32, target.device);
  const runtime::KernelSpec gather = gather_kernel("foveal::sparse::gather_backward", dtype, plan.gather);
  const runtime::Launch key_sums = key_sums_launch(target, dtype, plan);
  KeySumsParams params{
      {call.params(), {weights.data_as<u32>(), weights.data_as<u32>() + weights.stride(0), positions}}};
  if (plan.loads_by_tma) {
    params.sources[0] = grouped_map(inputs.q, group);
    params.sources[1] = grouped_map(problem.dout, group);
  }
  ForwardParams& forward = params.call.backward.forward;
  chunks.for_each([&](const Chunk& chunk) {
    forward.chunk = chunk;
    params.call.index = inversion.invert(forward);
    runtime::launch(context, target.device, gather, {gather_warps(forward), 32, plan.gather.backward_bytes()},
                    &params.call);
    runtime::launch(context, target.device, key_sums, &params);
  });
}

}  // namespace foveal::gpu
