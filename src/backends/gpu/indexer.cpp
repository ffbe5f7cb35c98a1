#include "backends/gpu/indexer.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "backends/gpu/key_tables.hpp"
#include "indexer/rounding.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

using runtime::KernelSpec;

static_assert(ops::kGpuMostIndexHeads == kIndexerHeads && ops::kGpuMostIndexDim == kIndexerMaxDepth &&
              ops::kGpuMostKeyDim == kTargetMaxDepth);

/// The most memory that a selection takes for the scores of a chunk of queries.
constexpr std::int64_t kSelectionBytes = std::int64_t{576} << 20;

KernelSpec select_kernel() {
  return {"indexer/select.cuh", instantiate("foveal::indexer_select", Named{"threads", kSelectThreads})};
}

KernelSpec block_maxima_kernel() {
  return {"indexer/block_maxima.cuh",
          instantiate("foveal::indexer_block_maxima", Named{"threads", kBlockMaximaThreads})};
}

KernelSpec divergence_kernel() {
  return {"indexer/divergence.cuh",
          instantiate("foveal::indexer_divergence", Named{"threads", kDivergenceThreads})};
}

KernelSpec bound_kernel(DType dtype) {
  return {"indexer/bound.cuh", instantiate("foveal::indexer_bound", dtype)};
}

float floor_of(const ops::IndexerScores& scores) {
  return scores.relu ? 0.F : -std::numeric_limits<float>::infinity();
}

ScoreMatrix matrix_of(const TensorView& tensor) { return {tensor.data_as<float>(), tensor.stride(0)}; }

/// Room for scores, in rows that begin at a sector.
Tensor allocate_scores(const Context& context, std::int64_t queries, std::int64_t columns, Device device) {
  return runtime::allocate_scratch(context, {queries, round_up<std::int64_t>(columns, 8)}, DType::kFloat32,
                                   device);
}

/// The arguments of a sum over heads, for every query and each key that it sees.
struct HeadSum {
  TensorView q;        // [T,H,D]
  TensorView k;        // [S,D]
  TensorView factors;  // [T,H]
  float operand;
  VisibleKeys visible;
  int most_unsummed = 0;
  const float* key_scales = nullptr;
};

void sum_heads(const Context& context, const Target& target, const HeadSumPlan& plan, const HeadSum& sum,
               const TensorView& result) {
  // Blocks share their queries' keys only to make up a few waves: enough that one more, as when another
  // kernel holds an SM, adds little.
  constexpr int kWaves = 6;
  constexpr int kLeastSharedKeys = 1024;
  const int query_blocks = ceil_div(size(sum.q, 0), plan.block_queries);
  const int wanted_blocks = kWaves * target.gpu->multiprocessors * plan.blocks_per_sm;
  const int columns = sum.visible.indices != nullptr ? sum.visible.slots : sum.visible.keys;
  SumHeadsParams params{
      .q = head_rows(sum.q),
      .keys = row_table(sum.k),
      .visible = sum.visible,
      .sums = matrix_of(result),
      .factors = sum.factors.data_as<float>(),
      .operand = sum.operand,
      .queries = size(sum.q, 0),
      .heads = size(sum.q, 1),
      .splits = std::clamp(columns / kLeastSharedKeys, 1, ceil_div(wanted_blocks, query_blocks)),
      .most_unsummed = sum.most_unsummed,
      .key_scales = sum.key_scales};
  runtime::Launch launch = plan.launch;
  launch.shape.blocks = std::int64_t{query_blocks} * params.splits;
  for (; params.first_head < params.heads; params.first_head += plan.heads)
    plan.start(context, launch, params, sum.q, sum.k);
}

/// The scores of the queries `begin <= t < end`.
HeadSum scores_of(const ops::IndexerScores& scores, std::int64_t begin, std::int64_t end) {
  return {.q = scores.index_q.slice(0, begin, end),
          .k = scores.index_k,
          .factors = scores.weights.slice(0, begin, end),
          .operand = floor_of(scores),
          .visible = visible_keys(scores.keys, scores.index_k.size(0), begin)};
}

/// Rows [T,H,D] that have been rounded to FP8, as `HeadSumPlan::takes_fp8` describes them.
struct Fp8Rows {
  Fp8Rows(const Context& context, const TensorView& rows, const float* weights)
      : values(runtime::allocate_scratch(context, {rows.size(0), rows.size(1), rows.size(2) / 2},
                                         rows.dtype(), rows.device())),
        scales(runtime::allocate_scratch(context, {rows.size(0), rows.size(1)}, DType::kFloat32,
                                         rows.device())) {
    const PackRowsParams params{head_rows(rows),
                                size(rows, 1),
                                checked_items(scales.numel()),
                                values.data_as<unsigned char>(),
                                weights,
                                scales.data_as<float>()};
    const KernelSpec kernel{"indexer/rounding.cuh",
                            instantiate("foveal::pack_rows", rows.dtype(), Named{"width", size(rows, 2)})};
    runtime::launch(context, rows.device(), kernel,
                    {ceil_div<i64>(rows.numel(), rounding_lane_channels(size(rows, 2)) * kRoundingThreads),
                     kRoundingThreads},
                    &params);
  }

  Tensor values;
  Tensor scales;  // times the weights, if there are any
};

void sum_fp8_heads(const Context& context, const Target& target, const HeadSumPlan& plan, HeadSum sum,
                   const Fp8Rows& keys, const TensorView& result) {
  const Fp8Rows queries(context, sum.q, sum.factors.data_as<float>());
  sum.q = queries.values;
  sum.factors = queries.scales;
  sum.k = keys.values.view({keys.values.size(0), keys.values.size(2)});
  sum.key_scales = keys.scales.data_as<float>();
  sum_heads(context, target, plan, sum, result);
}

/// As many queries as have room for their scores: whole waves of blocks, where there is a choice.
std::int64_t selection_chunk(const Target& target, const HeadSumPlan& plan, std::int64_t queries,
                             std::int64_t keys) {
  const std::int64_t fitting =
      std::max<std::int64_t>(kSelectionBytes / 4 / round_up<std::int64_t>(keys, 8), 1);
  if (queries <= fitting) return queries;
  const int wave = target.gpu->multiprocessors * plan.block_queries;
  return fitting < wave ? fitting : fitting / wave * wave;
}

}  // namespace

void indexer_topk(const Context& context, const Target& target, const ops::IndexerTopkProblem& problem,
                  const HeadSumPlan& plan) {
  const Device device = problem.indices.device();
  const int topk = size(problem.indices, 1);
  const std::int64_t queries = problem.indices.size(0);
  const std::int64_t keys = problem.scores.index_k.size(0);
  const bool keeps_scores = problem.chosen_scores.has_value();
  const bool needs_scores = keys > topk || keeps_scores;
  const bool packs = needs_scores && plan.takes_fp8;
  // In the room of how many scores a query's bytes and scales fit.
  const std::int64_t packed =
      packs ? problem.scores.weights.size(1) * (problem.scores.index_k.size(1) / 4 + 1) : 0;
  const std::int64_t chunk = needs_scores ? selection_chunk(target, plan, queries, keys + packed) : queries;
  std::optional<Fp8Rows> fp8_keys;
  if (packs) fp8_keys.emplace(context, problem.scores.index_k.unsqueeze(1), nullptr);
  const Tensor scores = needs_scores ? allocate_scores(context, chunk, keys, device) : Tensor();

  // The one chunk that is not full takes the first queries, which tend to have the fewest keys.
  for (std::int64_t end = queries; end > 0; end -= chunk) {
    const std::int64_t begin = std::max<std::int64_t>(end - chunk, 0);
    HeadSum sum = scores_of(problem.scores, begin, end);
    sum.most_unsummed = keeps_scores ? 0 : topk;
    if (fp8_keys) {
      sum_fp8_heads(context, target, plan, sum, *fp8_keys, scores);
    } else if (needs_scores) {
      sum_heads(context, target, plan, sum, scores);
    }
    const SelectParams params{
        needs_scores ? matrix_of(scores) : ScoreMatrix{}, sum.visible,
        problem.indices.data_as<int>() + begin * topk, topk,
        keeps_scores ? problem.chosen_scores->data_as<float>() + begin * topk : nullptr};
    runtime::launch(context, device, select_kernel(), {end - begin, kSelectThreads, kSelectSharedBytes},
                    &params);
  }
}

void indexer_block_topk(const Context& context, const Target& target,
                        const ops::IndexerBlockTopkProblem& problem, const HeadSumPlan& plan) {
  const Device device = problem.blocks.device();
  const int topk = size(problem.blocks, 1);
  const std::int64_t queries = problem.blocks.size(0);
  const std::optional<TensorView>& slots = problem.scores.keys.indices;
  const int columns = slots ? size(*slots, 1) : size(problem.scores.index_k, 0);
  const int blocks = ceil_div(columns, problem.block_size);
  const std::int64_t chunk = selection_chunk(target, plan, queries, std::int64_t{columns} + blocks);
  const Tensor scores = allocate_scores(context, chunk, columns, device);
  const Tensor maxima = allocate_scores(context, chunk, blocks, device);
  const Tensor counts = runtime::allocate_scratch(context, {chunk}, DType::kInt32, device);

  for (std::int64_t end = queries; end > 0; end -= chunk) {
    const std::int64_t begin = std::max<std::int64_t>(end - chunk, 0);
    HeadSum sum = scores_of(problem.scores, begin, end);
    sum.most_unsummed = static_cast<int>(std::min(std::int64_t{topk} * problem.block_size, ops::kMaxTokens));
    if (blocks > topk) sum_heads(context, target, plan, sum, scores);
    const BlockMaximaParams pooling{matrix_of(scores),     sum.visible,        matrix_of(maxima),
                                    counts.data_as<int>(), problem.block_size, topk};
    runtime::launch(context, device, block_maxima_kernel(), {end - begin, kBlockMaximaThreads}, &pooling);
    const SelectParams params{pooling.maxima,
                              {.ends = pooling.counts, .keys = blocks},
                              problem.blocks.data_as<int>() + begin * topk,
                              topk};
    runtime::launch(context, device, select_kernel(), {end - begin, kSelectThreads, kSelectSharedBytes},
                    &params);
  }
}

void indexer_target(const Context& context, const Target& target, const ops::IndexerTargetProblem& problem,
                    const HeadSumPlan& plan) {
  const VisibleKeys visible = visible_keys(problem.keys, problem.kv.size(0));
  sum_heads(context, target, plan, {problem.q, problem.kv, problem.lse, problem.scale, visible},
            problem.head_sum);
}

void indexer_loss_forward(const Context& context, const Target& target,
                          const ops::IndexerLossProblem& problem, const HeadSumPlan& plan) {
  const Device device = problem.loss.device();
  const std::int64_t queries = problem.loss.size(0);
  const HeadSum sum = scores_of(problem.scores, 0, queries);
  const Tensor scores = problem.known_scores
                            ? Tensor(*problem.known_scores, nullptr)
                            : allocate_scores(context, queries, problem.head_sum.size(1), device);
  if (!problem.known_scores) sum_heads(context, target, plan, sum, scores);
  const DivergenceParams params{matrix_of(scores), matrix_of(problem.head_sum), sum.visible,
                                problem.loss.data_as<float>()};
  runtime::launch(context, device, divergence_kernel(), {queries, kDivergenceThreads}, &params);
}

void indexer_loss_backward(const Context& context, const Target& target,
                           const ops::IndexerLossGradProblem& problem, const IndexerBackwardPlan& plan) {
  const TensorView& q = problem.scores.index_q;
  const TensorView& k = problem.scores.index_k;
  const Device device = target.device;
  const SummedTable dk(context, problem.dindex_k, q.size(0), problem.deterministic);
  const IndexerBackwardParams params{.q = head_rows(q),
                                     .keys = row_table(k),
                                     .visible = visible_keys(problem.scores.keys, k.size(0)),
                                     .dscores = matrix_of(problem.dscores),
                                     .weights = problem.scores.weights.data_as<float>(),
                                     .dloss = problem.dloss.data_as<float>(),
                                     .floor = floor_of(problem.scores),
                                     .heads = size(q, 1),
                                     .dq = head_rows(problem.dindex_q),
                                     .dweights = problem.dweights.data_as<float>(),
                                     .dk = dk.sums()};

  dk.begin();
  if (problem.deterministic) {
    constexpr int kThreads = kIndexerBoundThreads;
    runtime::launch(context, device, bound_kernel(q.dtype()), {ceil_div(size(q, 0), kThreads / 32), kThreads},
                    &params);
  }
  plan.start(context, plan.launch, params, q);
  dk.settle();
}

}  // namespace foveal::gpu
