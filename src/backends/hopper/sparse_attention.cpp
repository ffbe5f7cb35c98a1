#include "backends/hopper/sparse_attention.hpp"

#include "backends/gpu/sparse_lists.hpp"
#include "runtime/memory.hpp"

namespace foveal::hopper {
namespace {

using namespace gpu;
using namespace sparse;

runtime::KernelSpec block_kernel(const char* header, const char* name, DType dtype, const BlockPlan& plan) {
  return {header, instantiate(name, dtype,
                              initialise("foveal::sparse::BlockPlan", Named{"key_dim", plan.key_dim},
                                         Named{"value_dim", plan.value_dim}))};
}

/// One direction: the main kernel writes a partial row for each block of each query, and another merges them.
struct Pass {
  runtime::Launch main;
  const char* merge;
  int columns;
  DType partial_dtype;
  bool has_totals = false;
  bool is_ordered = false;
};

ForwardParams& forward_of(ForwardParams& params) { return params; }
ForwardParams& forward_of(BackwardParams& params) { return params.forward; }

template <class Params>
void run_in_chunks(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                   Params call, const Pass& pass) {
  // Longer items would leave SMs idle at the end of a launch, and shorter ones load more keys.
  constexpr int kItemRows = 3072;
  const int group = forward_of(call).group;
  const InversionPlan inversion_plan{.block_is_tile = true,
                                     .item_visits = std::clamp(kItemRows / group, 1, kMostItemVisits),
                                     .is_ordered = pass.is_ordered};
  const std::int64_t rows = std::int64_t{selected_slots(problem)} * group;
  const std::int64_t row_bytes =
      pass.columns * size_of(pass.partial_dtype) + std::int64_t{sizeof(BlockTotal)};
  const SparseChunks chunks(problem, rows * row_bytes + inversion_plan.bytes(problem), kMostChunkQueries);
  const Inversion inversion(context, target, problem, chunks, inversion_plan);
  const auto scratch = [&](std::int64_t columns, DType dtype) {
    return runtime::allocate_scratch(context, {chunks.kv_heads(), chunks.queries(), rows, columns}, dtype,
                                     target.device);
  };
  checked_items(rows * chunks.queries() * chunks.kv_heads());
  const Tensor partials = scratch(pass.columns, pass.partial_dtype);
  const Tensor totals = pass.has_totals ? scratch(sizeof(BlockTotal), DType::kUInt8) : Tensor();
  const runtime::KernelSpec merge{"sparse/hopper/merge.cuh", instantiate(pass.merge, problem.q.dtype())};

  chunks.for_each([&](const sparse::Chunk& chunk) {
    forward_of(call).chunk = chunk;
    const BlockParams<Params> params{call,
                                     {partials.data(), totals.data_as<BlockTotal>(), pass.columns},
                                     inversion.invert(forward_of(call))};
    const int pieces =
        checked_items(std::int64_t{chunk.kv_heads} * chunk.queries * group * (pass.columns / 8));
    runtime::launch(context, target.device, pass.main, &params);
    runtime::launch(context, target.device, merge,
                    {ceil_div<std::int64_t>(pieces, kMergeThreads), kMergeThreads}, &params);
  });
}

}  // namespace

bool takes_sparse_forward(const Target& target, const ops::SparseAttentionProblem& problem) {
  return target.family == "hopper" && problem.block_size >= 64 && size(problem.k, 2) <= 128 &&
         size(problem.v, 2) <= 128;
}

bool takes_sparse_backward(const Target& target, const ops::SparseAttentionGradProblem& problem) {
  return takes_sparse_forward(target, problem.forward);
}

BlockPlan plan_sparse_forward(const Target& /*target*/, const ops::SparseAttentionProblem& problem) {
  return {round_up(size(problem.k, 2), 64), round_up(size(problem.v, 2), 64)};
}

void sparse_forward(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                    const BlockPlan& plan) {
  const DType dtype = problem.q.dtype();
  const SparseForward call(context, problem);
  run_in_chunks(
      context, target, problem, call.params(),
      {.main = {block_kernel("sparse/hopper/forward.cuh", "foveal::sparse::block_forward", dtype, plan),
                {std::int64_t{2} * target.persistent_blocks(), kItemThreads, plan.forward_bytes()}},
       .merge = "foveal::sparse::merge_outputs",
       .columns = plan.value_dim,
       .partial_dtype = dtype == DType::kFloat16 ? DType::kFloat32 : DType::kFloat16,
       .has_totals = true});
}

BlockPlan plan_sparse_backward(const Target& target, const ops::SparseAttentionGradProblem& problem) {
  return plan_sparse_forward(target, problem.forward);
}

void sparse_backward(const Context& context, const Target& target,
                     const ops::SparseAttentionGradProblem& problem, const BlockPlan& plan) {
  const DType dtype = problem.dq.dtype();
  const SparseBackward call(context, problem);
  run_in_chunks(
      context, target, problem.forward, call.params(),
      {.main = {block_kernel("sparse/hopper/backward.cuh", "foveal::sparse::block_backward", dtype, plan),
                {target.persistent_blocks(), kItemThreads + 32 * kLoaderWarps, plan.backward_bytes()}},
       .merge = "foveal::sparse::merge_query_grads",
       .columns = plan.key_dim,
       .partial_dtype = dtype == DType::kFloat16 ? DType::kFloat32 : dtype,
       .is_ordered = problem.deterministic});
}

}  // namespace foveal::hopper
