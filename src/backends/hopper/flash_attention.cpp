#include <algorithm>
#include <array>

#include "backends/gpu/flash_wide.hpp"
#include "backends/hopper/operations.hpp"
#include "flash/hopper/bounded_rows.hpp"
#include "flash/hopper/params.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::hopper {
namespace {

using gpu::FlashVariant;
using gpu::Named;
using gpu::operand_registers;
using gpu::sum_registers;

constexpr int kWidthStep = 16;
// Barriers, work items and statistics.
constexpr int kBookkeepingBytes = 3 * 1024;
constexpr int kTileBudget = kMaxSharedBytes - kBookkeepingBytes;

/// The map that flash/hopper/bounded_rows.hpp describes.
TensorMap bounded_map(const TensorView& tensor, bool is_packed, int box_rows) {
  constexpr std::int64_t kRows = kRowLimit;
  Dims shape = {kRows + 1, tensor.size(0), tensor.size(2), tensor.size(1), tensor.size(3)};
  Dims strides = {0, tensor.stride(0), tensor.stride(2), tensor.stride(1), 1};
  if (is_packed) {
    // kRows times this many elements is a multiple of 2^64 bytes.
    constexpr std::int64_t kWrap = std::int64_t{1} << 33;
    const std::int64_t token_stride = tensor.size(1) > 1 ? tensor.stride(1) : 0;
    shape[1] = tensor.size(1) + 1;
    shape[3] = kRows;
    strides[0] = round_up(token_stride, kWrap) - token_stride;
    strides[1] = strides[3] = token_stride;
  }
  return runtime::make_tensor_map({tensor.data(), tensor.dtype(), tensor.device(), shape, strides},
                                  {1, 1, 1, box_rows, kPanelColumns});
}

constexpr gpu::WideKernel<TensorMap> kWideKernel = {.header = "flash/hopper/wide.cuh",
                                                    .name = "foveal::hopper::flash_wide",
                                                    .threads = kWideThreads,
                                                    .shared_bytes = kMaxSharedBytes,
                                                    .is_persistent = true,
                                                    .is_bound_by_l2 = true,
                                                    .make_input = bounded_map};

constexpr gpu::ScoreSumKernel kScoreSums = {.header = "flash/hopper/score_grads.cuh",
                                            .name = "foveal::hopper::score_sums",
                                            .threads = kScoreSumThreads,
                                            .shared_bytes = kMaxSharedBytes,
                                            .is_persistent = true,
                                            .has_tma = true};

/// Wider heads leave no shared memory for the tiles of a bias.
FlashVariant variant_of(const auto& problem) {
  FlashVariant variant(problem, kWidthStep);
  variant.stages_bias =
      gpu::can_stage_bias(variant.problem) && variant.head_dim <= 128 && variant.value_dim <= 128;
  return variant;
}

/// Whether its policies take registers that plain attention leaves free.
bool needs_registers(const FlashVariant& variant) { return variant.score_registers > 0 || variant.has_bits; }

/// Whether the scores only have to be scaled.
bool has_plain_scores(const FlashVariant& variant) {
  bool has_steps = false;
  variant.scores.for_each_step([&](auto /*step*/) { has_steps = true; });
  return !has_steps && !gpu::reads_pairs(variant.problem) && !variant.problem.max_logits;
}

FlashForwardPlan forward_plan(const FlashVariant& variant) {
  FlashForwardPlan plan = {.head_dim = variant.head_dim,
                           .value_dim = variant.value_dim,
                           .warpgroups = 2,
                           .tile_keys = 128,
                           .stages = 2,
                           .query_stages = 1,
                           .rounds_early = has_plain_scores(variant)};

  // Narrow heads are bound by the softmax, which a third warpgroup hides better. That leaves no register to
  // spare, and a mask's lists are for two.
  const int width = std::max(plan.head_dim, plan.value_dim);
  if (width <= (needs_registers(variant) ? 64 : 96) && !variant.is_listed &&
      !gpu::reads_pairs(variant.problem)) {
    plan.warpgroups = 3;
    plan.skips_tiles = true;
    if (needs_registers(variant) || plan.value_dim > 64) plan.tile_keys = 96;
    plan.query_stages = 2;
    if (width <= 64) plan.stages = 4;
    return plan;
  }

  constexpr int kMatrixRegisters = 200;
  const auto registers = [&] {
    return sum_registers(plan.value_dim) + sum_registers(plan.tile_keys) + operand_registers(plan.tile_keys);
  };
  const auto bytes = [&] {
    return tile_bytes(128, plan.head_dim) + plan.stages * (tile_bytes(plan.tile_keys, plan.head_dim) +
                                                           tile_bytes(plan.tile_keys, plan.value_dim));
  };
  while (registers() > kMatrixRegisters || bytes() > kTileBudget) {
    plan.tile_keys -= variant.is_listed ? plan.tile_keys / 2 : 16;
  }
  plan.queries_in_registers =
      registers() + operand_registers(plan.head_dim) + variant.score_registers <= kMatrixRegisters;
  // Narrower heads gain too little by it.
  plan.may_pair = plan.head_dim + plan.value_dim >= 320 && has_plain_scores(variant) && !variant.has_bits;
  return plan;
}

/// Whether pairs of CTAs save more by sharing K and V than their larger items waste at the edges of the band.
bool should_pair(const Target& target, const ops::FlashAttentionProblem& problem) {
  constexpr std::int64_t kLongEnough = 6144;
  return target.persistent_blocks() % 2 == 0 &&
         std::min({gpu::mean_length(problem, problem.q), gpu::mean_length(problem, problem.k),
                   gpu::window_of(problem)}) >= kLongEnough;
}

/// The parts of an item for warpgroups that take them in rotation. If all keys of a sequence fit in the rings
/// at once, larger items load them less often, and leave no item with a mere remnant of the queries.
int rotating_parts(const Target& target, const ops::FlashAttentionProblem& problem,
                   const FlashForwardPlan& plan) {
  constexpr int kEnoughRounds = 4;
  if (problem.packed || problem.k.size(1) > std::int64_t{plan.stages} * plan.tile_keys)
    return plan.warpgroups;
  const std::int64_t parts = ceil_div<std::int64_t>(problem.q.size(1), kWarpgroupRows);
  const std::int64_t items = ceil_div<std::int64_t>(parts, kMostItemParts);
  if (items * problem.q.size(0) * problem.q.size(2) <
      std::int64_t{kEnoughRounds} * target.persistent_blocks())
    return plan.warpgroups;
  return std::max(static_cast<int>(ceil_div(parts, items)), plan.warpgroups);
}

struct BackwardBuffers {
  int step_rows;
  int stages;
  int sum_slots;
  int score_grad_stages = 2;
};

// From the best to the smallest. A slot that lets the query warpgroup run on is worth more than a third
// stage. A single stage is for the widest heads, whose steps of 32 are bound by shared memory.
constexpr std::array<BackwardBuffers, 11> kBackwardBuffers = {{{64, 4, 3},
                                                               {64, 3, 3},
                                                               {64, 2, 4},
                                                               {64, 2, 3},
                                                               {64, 2, 2},
                                                               {64, 1, 1, 1},
                                                               {32, 4, 3},
                                                               {32, 4, 2},
                                                               {32, 3, 2},
                                                               {32, 3, 0},
                                                               {32, 2, 0}}};

// What a warpgroup that owns keys has for matrices, and what it needs for the scores of one step: P, dP and
// the score policy's slopes. If it starts S and dP together, it also needs the rounded P, and more of all
// that must lie in the registers that wgmma can use.
constexpr int kKeyMatrixRegisters = 192;
int step_registers(const FlashVariant& variant, int rows, bool starts_both) {
  return (variant.has_slope ? 3 : 2) * sum_registers(rows) + (starts_both ? operand_registers(rows) + 8 : 0);
}

/// dQ is one piece if the query warpgroup has the registers. For more than a panel, it takes some of the
/// others'.
int piece_columns(const FlashVariant& variant) {
  const int widest = variant.value_dim <= 96 && !needs_registers(variant) ? 96 : kPanelColumns;
  return variant.head_dim <= widest ? variant.head_dim : kPanelColumns;
}

/// The pass that makes dK and dQ.
FlashBackwardPlan main_pass(const FlashVariant& variant, bool makes_dv) {
  const int spare =
      kKeyMatrixRegisters - sum_registers(variant.head_dim + (makes_dv ? variant.value_dim : 0));
  const auto pair_bytes = [&](int rows) {
    return tile_bytes(rows, variant.head_dim) + tile_bytes(rows, variant.value_dim);
  };
  const int columns = piece_columns(variant);
  const bool is_plain = !needs_registers(variant);
  const auto fits = [&](const BackwardBuffers& buffers) {
    constexpr int kScoreGradBytes = tile_bytes(kBackwardKeys, kQueryTileRows);
    if (buffers.stages == 1 && (makes_dv || !is_plain || variant.head_dim <= 192)) return false;
    const int bias_bytes = variant.stages_bias ? tile_bytes(buffers.step_rows, kBackwardKeys) : 0;
    const int bytes =
        pair_bytes(kBackwardKeys) + buffers.stages * (pair_bytes(buffers.step_rows) + bias_bytes) +
        buffers.score_grad_stages * kScoreGradBytes + buffers.sum_slots * kQueryTileRows * columns * 4;
    // The bookkeeping has room for the bits of 64 queries.
    const int selection_bytes = variant.has_bits && buffers.stages * buffers.step_rows > 64 ? 4096 : 0;
    const bool can_fill_slots = buffers.sum_slots <= kSumWriters * ceil_div(variant.head_dim, columns);
    return bytes + selection_bytes <= kTileBudget && can_fill_slots &&
           step_registers(variant, buffers.step_rows, false) <= spare;
  };
  const BackwardBuffers buffers = *std::find_if(kBackwardBuffers.begin(), kBackwardBuffers.end() - 1, fits);
  const int left = spare - step_registers(variant, buffers.step_rows, true);
  const bool has_early_ring = buffers.stages == 1;
  return {
      .head_dim = variant.head_dim,
      .value_dim = variant.value_dim,
      .makes_dv = makes_dv,
      .makes_dk_dq = true,
      .step_rows = buffers.step_rows,
      .stages = buffers.stages,
      .score_grad_stages = buffers.score_grad_stages,
      .piece_columns = columns,
      .sum_slots = buffers.sum_slots,
      .keys_in_registers = left >= operand_registers(variant.head_dim + (is_plain ? 0 : variant.value_dim)),
      .values_in_registers = left >= operand_registers(variant.head_dim + variant.value_dim),
      .starts_both = left >= 0 && !has_early_ring,
      .has_early_ring = has_early_ring,
      .overlaps_steps = is_plain && variant.head_dim <= 64 && variant.value_dim <= 64};
}

gpu::FlashKernel backward_kernel(const FlashVariant& variant, const FlashBackwardPlan& plan) {
  const std::string fields = gpu::initialise(
      "foveal::hopper::FlashBackwardPlan", Named{"head_dim", plan.head_dim},
      Named{"value_dim", plan.value_dim}, Named{"makes_dv", plan.makes_dv},
      Named{"makes_dk_dq", plan.makes_dk_dq}, Named{"step_rows", plan.step_rows},
      Named{"stages", plan.stages}, Named{"score_grad_stages", plan.score_grad_stages},
      Named{"piece_columns", plan.piece_columns}, Named{"sum_slots", plan.sum_slots},
      Named{"keys_in_registers", plan.keys_in_registers},
      Named{"values_in_registers", plan.values_in_registers}, Named{"starts_both", plan.starts_both},
      Named{"has_early_ring", plan.has_early_ring}, Named{"overlaps_steps", plan.overlaps_steps});
  return {.spec = {"flash/hopper/backward.cuh", variant.kernel("foveal::hopper::flash_backward", fields)},
          .threads = kBackwardThreads,
          .shared_bytes = kMaxSharedBytes,
          .query_rows = plan.step_rows,
          .stages_bias = variant.stages_bias};
}

}  // namespace

gpu::FlashForwardLaunches<TensorMap> plan_flash_forward(const Target& target,
                                                        const ops::FlashAttentionProblem& problem) {
  if (gpu::has_wide_heads(problem)) return kWideKernel.forward(problem);
  const FlashVariant variant = variant_of(problem);
  const FlashForwardPlan plan = forward_plan(variant);
  const std::string fields = gpu::initialise(
      "foveal::hopper::FlashForwardPlan", Named{"head_dim", plan.head_dim},
      Named{"value_dim", plan.value_dim}, Named{"warpgroups", plan.warpgroups},
      Named{"tile_keys", plan.tile_keys}, Named{"stages", plan.stages},
      Named{"query_stages", plan.query_stages}, Named{"queries_in_registers", plan.queries_in_registers},
      Named{"skips_tiles", plan.skips_tiles}, Named{"rounds_early", plan.rounds_early},
      Named{"may_pair", plan.may_pair});
  const int blocks = plan.may_pair && should_pair(target, problem) ? 2 : 1;
  return {.kernel = {.spec = {"flash/hopper/forward.cuh",
                              variant.kernel("foveal::hopper::flash_forward", fields)},
                     .threads = plan.threads(),
                     .shared_bytes = kMaxSharedBytes,
                     .query_rows = kWarpgroupRows,
                     .stages_bias = variant.stages_bias},
          .tile_keys = plan.tile_keys,
          .is_persistent = true,
          .make_input = bounded_map,
          .item_parts = plan.skips_tiles ? rotating_parts(target, problem, plan) : blocks * plan.warpgroups,
          .cluster_blocks = blocks,
          // Deep rings overlap a batch's two items, which then had better share their keys.
          .batch_run = plan.stages > 2 ? 2 : 1};
}

gpu::FlashBackwardLaunches<TensorMap> plan_flash_backward(const Target& /*target*/,
                                                          const ops::FlashAttentionGradProblem& problem) {
  if (gpu::has_wide_heads(problem.forward)) {
    auto launches = kWideKernel.backward(problem);
    launches.score_sums = kScoreSums;
    return launches;
  }
  const FlashVariant variant = variant_of(problem);
  gpu::FlashBackwardLaunches<TensorMap> launches = {
      .tile_keys = kBackwardKeys,
      .sum_columns = round_up(variant.head_dim, piece_columns(variant)),
      .is_persistent = true,
      .make_input = bounded_map,
      .is_bound_by_l2 = true,
      .can_align = true,
      .can_join = true,
      .score_sums = kScoreSums};
  if (variant.is_listed && !problem.deterministic) {
    launches.finish = {
        .spec = {"flash/hopper/finish.cuh", gpu::instantiate("foveal::hopper::flash_finish", variant.dtype,
                                                             Named{"head_dim", launches.sum_columns},
                                                             Named{"piece_columns", piece_columns(variant)})},
        .threads = kWarpgroupThreads};
  }
  const bool takes_one_pass =
      sum_registers(variant.head_dim + variant.value_dim) + step_registers(variant, 32, false) <=
      kKeyMatrixRegisters;
  if (!takes_one_pass) {
    launches.passes.push_back(backward_kernel(variant, {.head_dim = variant.head_dim,
                                                        .value_dim = variant.value_dim,
                                                        .makes_dv = true,
                                                        .step_rows = 64,
                                                        .stages = 2,
                                                        .score_grad_stages = 1,
                                                        .piece_columns = kPanelColumns}));
  }
  launches.passes.push_back(backward_kernel(variant, main_pass(variant, takes_one_pass)));
  return launches;
}

}  // namespace foveal::hopper
