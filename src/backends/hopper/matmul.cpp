#include <algorithm>
#include <cstdint>

#include "backends/hopper/operations.hpp"
#include "runtime/memory.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::hopper {
namespace {

using gpu::Named;
using gpu::size;

/// Enough waves of CTAs that one more, as when another kernel holds an SM, adds little.
constexpr int kWaves = 6;

bool is_aligned(const TensorView& matrices) {
  const auto fits = [&](std::int64_t elements) { return elements * size_of(matrices.dtype()) % 16 == 0; };
  return reinterpret_cast<std::uintptr_t>(matrices.data()) % 16 == 0 && fits(matrices.stride(0)) &&
         fits(matrices.stride(1));
}

/// The matrices, or a copy if their rows are not aligned. Falling back on cuBLASLt would be wrong, since what
/// an earlier step has skipped may hold anything.
Tensor aligned(const Context& context, const TensorView& matrices, bool needs_whole_pieces) {
  const std::int64_t width = matrices.size(2);
  if (is_aligned(matrices) && (!needs_whole_pieces || width % 8 == 0)) return {matrices, nullptr};
  const Tensor padded = runtime::allocate_scratch(
      context, {matrices.size(0), matrices.size(1), round_up<std::int64_t>(width, 8)}, matrices.dtype(),
      matrices.device());
  runtime::copy(context, matrices, padded.slice(2, 0, width));
  return {padded.slice(2, 0, width), padded.owner()};
}

TensorMap map_of(const TensorView& factor, bool depth_is_contiguous, int extent) {
  return runtime::make_tensor_map(factor.unsqueeze(0),
                                  {1, 1, depth_is_contiguous ? extent : kPanelColumns, kPanelColumns});
}

}  // namespace

bool skips_tiles(const Target& target, const ops::MatmulProblem& problem) {
  return problem.live && target.family == "hopper";
}

LiveMatmulPlan plan_live_matmul(const Target& /*target*/, const ops::MatmulProblem& problem) {
  const int columns = size(problem.c, 2);
  // Each tile also loads its rows of A.
  const auto cost = [&](int width) { return ceil_div(columns, width) * (width + LiveMatmulPlan::kRows); };
  return {std::ranges::min({128, 192, 256}, {}, cost), problem.a.transposed, problem.b.transposed};
}

void live_matmul(const Context& context, const Target& target, const ops::MatmulProblem& problem,
                 const LiveMatmulPlan& plan) {
  const Tensor a = aligned(context, problem.a.stored, false);
  const Tensor b = aligned(context, problem.b.stored, false);
  const Tensor c = aligned(context, problem.c, true);
  const std::optional<ops::LiveTiles>& live = problem.live;
  const int* flags = live->flags.data_as<int>();
  const LiveMatmulParams params{.a = map_of(a, !plan.transposes_a, LiveMatmulPlan::kRows),
                                .b = map_of(b, plan.transposes_b, plan.columns),
                                .c = c.data(),
                                .batch_stride = c.stride(0),
                                .row_stride = c.stride(1),
                                .live_rows = live->tokens == ops::TokenAxis::kRows ? flags : nullptr,
                                .live_depth = live->tokens == ops::TokenAxis::kDepth ? flags : nullptr,
                                .batch = size(c, 0),
                                .rows = size(c, 1),
                                .columns = round_up(size(c, 2), 8),
                                .depth = static_cast<int>(problem.depth()),
                                .is_float = c.dtype() == DType::kFloat32,
                                .adds = problem.write == Write::kAdd};
  const int items = gpu::checked_items(c.size(0) * ceil_div(params.rows, LiveMatmulPlan::kRows) *
                                       ceil_div(params.columns, plan.columns));
  const std::string name = gpu::instantiate(
      "foveal::hopper::live_matmul", a.dtype(),
      gpu::initialise("foveal::hopper::LiveMatmulPlan", Named{"columns", plan.columns},
                      Named{"transposes_a", plan.transposes_a}, Named{"transposes_b", plan.transposes_b}));
  // A second wave would take the SMs that a margin keeps free.
  const int blocks = (sm_margin() > 0 ? 1 : kWaves) * target.persistent_blocks();
  runtime::launch(context, target.device, {"matmul/hopper/live_matmul.cuh", name},
                  {std::min(items, blocks), LiveMatmulPlan::kThreads, plan.shared_bytes()}, &params);
  if (c.data() != problem.c.data()) runtime::copy(context, c, problem.c);
}

}  // namespace foveal::hopper
