#include "backends/gpu/flash_decode.hpp"

#include <algorithm>

#include "backends/gpu/flash_variant.hpp"
#include "backends/gpu/sequence_layout.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

using ops::FlashAttentionProblem;

constexpr int kFewRows = portable::kWarpRows;
constexpr int kManyRows = decode::kWarps * portable::kWarpRows;
constexpr int kMostSplits = 512;

/// What the shapes tell of a batch. The counts of tokens are those of an average sequence.
struct Extents {
  explicit Extents(const FlashAttentionProblem& problem)
      : sequences(problem.packed ? problem.packed->cu_seqlens_q.size(0) - 1 : problem.q.size(0)),
        queries(ceil_div(problem.q.size(0) * problem.q.size(1), sequences)),
        keys(problem.cache ? problem.cache->capacity()
                           : ceil_div(problem.k.size(0) * problem.k.size(1), sequences)),
        seen_keys(std::min(keys, problem.window_left + queries)),
        group(problem.q.size(2) / problem.k.size(2)),
        are_equal(sequences == 1 || (!problem.packed && !problem.cache)) {}

  std::int64_t rows() const { return queries * group; }

  std::int64_t sequences;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t seen_keys;
  std::int64_t group;
  bool are_equal;  // the sequences
};

/// Short splits fill the `slots` of an idle GPU once. Long ones fill them several times, which evens out a
/// last wave that would be short, and sequences of different lengths.
std::int64_t best_splits(std::int64_t items, const Extents& extents, std::int64_t slots) {
  constexpr int kShortSplit = 128;
  constexpr int kLongSplit = 2048;
  constexpr int kWaves = 4;
  const std::int64_t once =
      std::max<std::int64_t>(std::min(slots / items, extents.seen_keys / kShortSplit), 1);
  if (extents.are_equal && 8 * items * once >= 7 * round_up(items * once, slots)) return once;
  return std::max(once, std::min(ceil_div(kWaves * slots, items), extents.seen_keys / kLongSplit));
}

}  // namespace

bool suits_decode(const Target& target, const FlashAttentionProblem& problem) {
  if (target.gpu == nullptr) return false;
  if (problem.cache) return true;
  if (problem.mask || problem.selected || problem.max_logits || reads_pairs(problem) ||
      std::max(problem.q.size(3), problem.v.size(3)) > decode::kWidestHead) {
    return false;
  }
  // Short sequences of training, which attend to themselves, stay with its kernels.
  const Extents extents(problem);
  if (extents.keys < std::max<std::int64_t>(128, 8 * extents.queries)) return false;
  const int multiprocessors = target.gpu->multiprocessors;
  const std::int64_t training_items =
      extents.sequences * problem.q.size(2) * ceil_div<i64>(extents.queries, 128);
  const bool may_split = problem.num_splits != 1;
  if (extents.rows() > kManyRows) return may_split && 4 * training_items <= multiprocessors;
  // One CTA of Hopper's training forward gets through its keys faster than one of these.
  return may_split || target.family != "hopper" || (extents.group > 1 && training_items > multiprocessors);
}

DecodeLaunches plan_decode(const Target& target, const FlashAttentionProblem& problem, int tile_keys) {
  const FlashVariant variant(problem, 32);
  const Extents extents(problem);
  const decode::Plan plan = {.head_dim = std::max(variant.head_dim, 64),
                             .value_dim = std::max(variant.value_dim, 64),
                             .tile_keys = tile_keys,
                             .rows = extents.rows() <= kFewRows ? kFewRows : kManyRows};
  const int group = static_cast<int>(extents.group);
  const int items_per_kv = ceil_div(group, plan.rows);
  const int heads_per_item = ceil_div(group, items_per_kv);
  const int item_tokens = plan.rows / heads_per_item;

  const int multiprocessors = target.gpu->multiprocessors;
  const auto stages_in = [&](int bytes) {
    int stages = decode::kMostStages;
    while (stages > 0 && plan.shared_bytes(stages) > bytes) --stages;
    return stages;
  };
  // Two CTAs on an SM cover each other's start and end. Each CTA also takes 1 KB for the system.
  const int paired_stages = stages_in((target.gpu->max_shared_bytes - 1024) / 2);
  const std::int64_t items = extents.sequences * ceil_div<std::int64_t>(extents.queries, item_tokens) *
                             problem.k.size(2) * items_per_kv;
  const std::int64_t wanted =
      problem.num_splits > 0
          ? std::min(problem.num_splits, ceil_div<std::int64_t>(extents.seen_keys, tile_keys))
          : best_splits(items, extents, (paired_stages > 0 ? 2 : 1) * multiprocessors);
  const int splits = static_cast<int>(std::clamp<std::int64_t>(wanted, 1, kMostSplits));
  const bool pairs_up = paired_stages > 0 && items * splits > multiprocessors;

  const std::string fields =
      initialise("foveal::decode::Plan", Named{"head_dim", plan.head_dim}, Named{"value_dim", plan.value_dim},
                 Named{"tile_keys", plan.tile_keys}, Named{"rows", plan.rows});
  return {.plan = plan,
          .kernel = {"flash/decode/forward.cuh", instantiate("foveal::decode::flash_decode", variant.dtype,
                                                             variant.score_policy(), fields)},
          .heads_per_item = heads_per_item,
          .items_per_kv = items_per_kv,
          .item_tokens = item_tokens,
          .splits = splits,
          .stages = pairs_up ? paired_stages : stages_in(target.gpu->max_shared_bytes)};
}

void flash_decode(const Context& context, const Target& target, const FlashAttentionProblem& problem,
                  const DecodeLaunches& launches) {
  SequenceLayout layout(problem, launches.item_tokens);
  const int blocks = checked_items(std::int64_t{layout.sequences().query_tiles} * problem.k.size(2) *
                                   launches.items_per_kv * launches.splits);
  const std::int64_t rows = problem.lse.numel();
  // The values come first, since they need the stricter alignment.
  const std::int64_t part_count =
      launches.splits > 1 ? std::int64_t{checked_items(rows)} * launches.splits : 0;
  const std::int64_t value_count = part_count * problem.v.size(3);
  Tensor scratch;
  if (part_count > 0) {
    scratch =
        runtime::allocate_scratch(context, {value_count + part_count * 2}, DType::kFloat32, target.device);
  }
  layout.plan_packed(context, nullptr);

  const decode::Params params = {
      .q = head_tensor(problem.q),
      .k = head_tensor(problem.k),
      .v = head_tensor(problem.v),
      .results = {.out = head_tensor(problem.out),
                  .lse = problem.lse.data_as<float>(),
                  .sink = data_or_null<float>(problem.sink),
                  .query_tokens = size(problem.q, 1),
                  .heads = size(problem.q, 2),
                  .value_dim = size(problem.v, 3),
                  .splits = launches.splits,
                  .parts = reinterpret_cast<decode::Part*>(scratch.data_as<float>() + value_count),
                  .part_values = scratch.data_as<float>()},
      .sequences = layout.sequences(),
      .cache = problem.cache.value_or(KeyCacheTables{.page_count = size(problem.k, 0)}),
      .is_cached = problem.cache.has_value(),
      .band = visible_cells_of(problem).band,
      .scales = scales_of(problem),
      .head_values = problem.scores.head_values(),
      .heads_per_kv = size(problem.q, 2) / size(problem.k, 2),
      .heads_per_item = launches.heads_per_item,
      .items_per_kv = launches.items_per_kv,
      .head_dim = size(problem.q, 3),
      .stages = launches.stages,
  };
  runtime::launch(context, target.device, launches.kernel,
                  {blocks, decode::kThreads, launches.plan.shared_bytes(launches.stages)}, &params);
  if (launches.splits == 1) return;
  // A thread takes four channels of about four splits.
  const int threads = std::min(round_up(params.results.value_dim / 4 * ceil_div(launches.splits, 4), 32),
                               decode::kMergeThreads);
  const decode::MergeParams merge = {params.results, params.scales.outer};
  runtime::launch(context, target.device,
                  {"flash/decode/merge.cuh", instantiate("foveal::decode::merge_splits", problem.q.dtype())},
                  {rows, threads}, &merge);
}

}  // namespace foveal::gpu
