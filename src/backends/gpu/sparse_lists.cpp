#include "backends/gpu/sparse_lists.hpp"

#include "backends/gpu/key_tables.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

using namespace sparse;

/// Scratch of `shape` structs.
template <class Struct>
Tensor allocate_structs(const Context& context, Device device, std::int64_t rows, std::int64_t columns) {
  return runtime::allocate_scratch(context, {rows, columns, sizeof(Struct) / 4}, DType::kInt32, device);
}

runtime::LaunchShape warp_for_each(std::int64_t rows) {
  return {checked_items(ceil_div<std::int64_t>(rows, kRowWarps)), 32 * kRowWarps};
}

}  // namespace

int selected_slots(const ops::SparseAttentionProblem& problem) {
  return std::min(size(problem.indices, 2), ceil_div(size(problem.k, 0), problem.block_size));
}

SparseForward::SparseForward(const Context& context, const ops::SparseAttentionProblem& problem) {
  const Device device = problem.q.device();
  const int queries = size(problem.q, 0);
  const int kv_heads = size(problem.k, 1);
  const std::int64_t rows = queries * problem.indices.size(1);
  totals_ = allocate_structs<Selection>(context, device, rows, 1);
  first_keys_ = allocate_structs<int>(context, device, rows, selected_slots(problem));
  params_ = {.q = head_rows(problem.q),
             .k = head_rows(problem.k),
             .v = head_rows(problem.v),
             .out = head_rows(problem.out),
             .lse = problem.lse.data_as<float>(),
             .sink = data_or_null<float>(problem.sink),
             .selections = {.totals = totals_.data_as<Selection>(),
                            .first_keys = first_keys_.data_as<int>(),
                            .per_query = size(problem.indices, 1),
                            .slots = selected_slots(problem),
                            .block_size = problem.block_size},
             .chunk = {0, queries, 0, kv_heads},
             .scale = problem.scale,
             .kv_heads = kv_heads,
             .group = size(problem.q, 1) / kv_heads,
             .key_dim = size(problem.k, 2),
             .value_dim = size(problem.v, 2)};

  SelectParams select{visible_keys(problem.ranges, problem.k.size(0)), params_.selections, queries};
  select.visible.indices = problem.indices.data_as<int>();
  select.visible.slots = size(problem.indices, 2);
  runtime::launch(
      context, device,
      {"sparse/select.cuh", instantiate("foveal::sparse::select_blocks", Named{"warps", kRowWarps})},
      warp_for_each(rows), &select);
}

SparseBackward::SparseBackward(const Context& context, const ops::SparseAttentionGradProblem& problem)
    : forward_(context, problem.forward) {
  const ops::SparseAttentionProblem& inputs = problem.forward;
  const Device device = inputs.q.device();
  const DType dtype = inputs.q.dtype();
  const std::int64_t queries = inputs.q.size(0);
  const std::int64_t keys = inputs.k.size(0);
  const std::int64_t kv_heads = inputs.k.size(1);
  const auto floats = [&](const Dims& shape) {
    return runtime::allocate_scratch(context, shape, DType::kFloat32, device);
  };
  const bool has_scales = dtype == DType::kFloat16;
  delta_ = floats(inputs.lse.shape());
  if (has_scales) bounds_ = floats({kv_heads});
  const Tensor value_norms = has_scales ? floats({keys, kv_heads}) : Tensor();
  const Tensor shares = problem.dsink ? floats({inputs.q.size(1), queries}) : Tensor();
  params_ = {.forward = forward_.params(),
             .dout = head_rows(problem.dout),
             .dq = head_rows(problem.dq),
             .dk = problem.dk.data_as<float>(),
             .dv = problem.dv.data_as<float>(),
             .delta = delta_.data_as<float>(),
             .bounds = bounds_.data_as<int>()};

  const PrepareParams prepare{params_, data_or_null<float>(problem.dlse), shares.data_as<float>(),
                              value_norms.data_as<float>(), static_cast<int>(keys)};
  const auto launch = [&](const char* kernel, std::int64_t rows) {
    runtime::launch(context, device, {"sparse/prepare.cuh", instantiate(kernel, dtype)}, warp_for_each(rows),
                    &prepare);
  };
  if (has_scales) {
    runtime::fill(context, bounds_, 0);
    launch("foveal::sparse::value_norms", keys * kv_heads);
  }
  launch("foveal::sparse::prepare", queries * kv_heads);
  if (problem.dsink) runtime::sum_last_axis(context, shares, *problem.dsink);
}

// Each chunk reads every tile of keys that it visits, and adds to its gradients. A chunk of a fixed size
// would do that for ever fewer visits as the sequence grows, so the bound grows with it.
SparseChunks::SparseChunks(const ops::SparseAttentionProblem& problem, std::int64_t bytes,
                           std::int64_t most_queries)
    : whole_{0, size(problem.q, 0), 0, size(problem.k, 1)} {
  constexpr std::int64_t kLeastBytes = std::int64_t{640} << 20;
  constexpr std::int64_t kMostBytes = std::int64_t{8} << 30;
  const std::int64_t budget = std::clamp(problem.q.numel() * 9 / 2, kLeastBytes, kMostBytes);
  const std::int64_t rows = std::max<std::int64_t>(budget / bytes, 1);
  const auto even_part = [](int whole, std::int64_t most) {
    return static_cast<int>(ceil_div<std::int64_t>(whole, ceil_div<std::int64_t>(whole, most)));
  };
  const int queries =
      even_part(whole_.queries, std::min({rows, most_queries, std::int64_t{kMostChunkQueries}}));
  largest_ = {0, queries, 0, even_part(whole_.kv_heads, rows / queries)};
}

std::int64_t InversionPlan::visits(const ops::SparseAttentionProblem& problem) const {
  const std::int64_t slots = selected_slots(problem);
  if (block_is_tile || problem.block_size == 1) return slots;
  return std::min<std::int64_t>(2 * slots, ceil_div(size(problem.k, 0), kTileKeys));
}

std::int64_t InversionPlan::bytes(const ops::SparseAttentionProblem& problem) const {
  return visits(problem) * std::int64_t{sizeof(Visit) + sizeof(KeyMask)} * (is_ordered ? 2 : 1);
}

Inversion::Inversion(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
                     const SparseChunks& chunks, const InversionPlan& plan)
    : context_(context), target_(target), plan_(plan) {
  const Device device = target.device;
  const std::int64_t selections = problem.indices.size(1) > 1 ? chunks.kv_heads() : 1;
  const std::int64_t visits = checked_items(selections * chunks.queries() * plan.visits(problem));
  const std::int64_t items = std::min(visits, selections * problem.k.size(0) + visits / plan.item_visits);
  const std::int64_t tickets = checked_items(items * chunks.kv_heads() / selections * plan.passes_per_head);
  cursors_ = runtime::allocate_scratch(context, {selections, round_up(size(problem.k, 0), 4)}, DType::kInt32,
                                       device);
  visits_ = allocate_structs<Visit>(context, device, plan.is_ordered ? 2 : 1, visits);
  masks_ = allocate_structs<KeyMask>(context, device, plan.is_ordered ? 2 : 1, visits);
  items_ = allocate_structs<Item>(context, device, 1, items);
  counters_ = allocate_structs<ItemCounters>(context, device, 1, 1);
  if (plan.is_ordered) finished_ = allocate_structs<int>(context, device, 1, tickets);
}

InvertedIndex Inversion::invert(const ForwardParams& call) const {
  const std::int64_t ordered = plan_.is_ordered ? visits_.size(1) : 0;
  const InvertParams params{.selections = call.selections,
                            .chunk = call.chunk,
                            .index = {.visits = visits_.data_as<Visit>(),
                                      .masks = masks_.data_as<KeyMask>(),
                                      .items = items_.data_as<Item>(),
                                      .counters = counters_.data_as<ItemCounters>(),
                                      .finished = finished_.data_as<int>(),
                                      .block_is_tile = plan_.block_is_tile},
                            .cursors = cursors_.data_as<int>(),
                            .ordered_visits = visits_.data_as<Visit>() + ordered,
                            .ordered_masks = masks_.data_as<KeyMask>() + ordered,
                            .cursor_stride = size(cursors_, 1),
                            .chunk_selections = call.selections.per_query > 1 ? call.chunk.kv_heads : 1,
                            .item_visits = plan_.item_visits};
  const auto launch = [&](const char* kernel, const auto& argument, const runtime::LaunchShape& shape) {
    runtime::launch(context_, target_.device, {"sparse/invert.cuh", instantiate(kernel, argument)}, shape,
                    &params);
  };
  const runtime::LaunchShape by_selection =
      warp_for_each(std::int64_t{call.chunk.queries} * params.chunk_selections);
  runtime::fill(context_, cursors_, 0);
  launch("foveal::sparse::list_visits", Named{"writes", false}, by_selection);
  launch("foveal::sparse::list_items", Named{"threads", kScanThreads}, {1, kScanThreads});
  launch("foveal::sparse::list_visits", Named{"writes", true}, by_selection);
  if (plan_.is_ordered) {
    runtime::fill(context_, finished_, 0);
    launch("foveal::sparse::order_visits", Named{"threads", kScanThreads},
           {target_.persistent_blocks(), kScanThreads});
  }
  InvertedIndex index = params.index;
  index.visits = params.ordered_visits;
  index.masks = params.ordered_masks;
  return index;
}

}  // namespace foveal::gpu
