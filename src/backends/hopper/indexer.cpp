#include <algorithm>

#include "backends/gpu/key_tables.hpp"
#include "backends/hopper/operations.hpp"
#include "indexer/hopper/params.hpp"
#include "problem/chunk.hpp"
#include "runtime/memory.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::hopper {
namespace {

using gpu::instantiate;
using gpu::Named;
using gpu::size;

TensorMap query_map(const TensorView& q, int queries, int heads) {
  return runtime::make_tensor_map(q.unsqueeze(0), {1, queries, heads, kPanelColumns});
}

/// The shape of so many queries' records, as bytes.
Dims records_shape(const ops::MlaTargetProblem& problem, std::int64_t queries) {
  return {queries, ceil_div(size(problem.attention.q, 1), MlaRecord::kHeads),
          1 + ceil_div(size(problem.head_sum, 1), MlaRecord::kKeys), sizeof(MlaRecord)};
}

SumExpandedPlan expanded_plan(std::int64_t plain, std::int64_t rotated) {
  return {ceil_div(static_cast<int>(plain), kPanelColumns),
          ceil_div(static_cast<int>(rotated), kPanelColumns)};
}

/// In fp16 each query's G has a scale of its own, so the products of several cannot share their sums.
bool can_tile_keys(const TensorView& q) {
  return q.dtype() == DType::kBFloat16 && size(q, 2) <= KeyTilesPlan::kMaxDepth;
}

/// Writes `params.spans`, and makes all gradients of the queries that get one.
void differentiate_spans(const Context& context, IndexerBackwardParams& params, const TensorView& q,
                         bool deterministic) {
  using Plan = KeyTilesPlan;
  // It does not count the SMs, since the pieces decide how the sums are rounded.
  constexpr int kEnoughPieces = 256;
  // Few enough CTAs that those without keys cost little, as in a batch of short documents.
  constexpr int kUsualShares = 32;
  const VisibleKeys& visible = params.visible;
  const int query_blocks = ceil_div(size(q, 0), Plan::kQueries);
  params.enough_pieces = ceil_div(kEnoughPieces, query_blocks);
  params.shares = std::clamp(ceil_div(visible.keys, Plan::kKeys), params.enough_pieces,
                             std::max(kUsualShares, 2 * params.enough_pieces));
  params.columns = visible.indices != nullptr ? visible.slots : visible.keys;
  const Tensor signs = runtime::allocate_scratch(context, {q.size(0), params.columns, sizeof(KeySigns)},
                                                 DType::kUInt8, q.device());
  params.signs = signs.data_as<KeySigns>();
  params.span_tiles =
      static_cast<int>(ceil_div<i64>(i64{Plan::kPairsPerScatteredKey} * visible.slots, Plan::kKeys));
  const Tensor first_slots =
      runtime::allocate_scratch(context, {q.size(0), params.span_tiles + 1}, DType::kInt32, q.device());
  params.first_slots = first_slots.data_as<int>();

  runtime::launch(context, q.device(), {"indexer/hopper/spans.cuh", "foveal::hopper::indexer_spans"},
                  {ceil_div(size(q, 0), kSpanThreads / 32), kSpanThreads}, &params);
  const int depth = indexer_backward_depth(size(q, 2));
  runtime::launch(context, q.device(),
                  {"indexer/hopper/query_grads.cuh",
                   instantiate("foveal::hopper::indexer_query_grads", q.dtype(), Named{"depth", depth})},
                  {q.size(0), QueryGradsPlan::kThreads, QueryGradsPlan::shared_bytes(depth)}, &params);
  const std::string name = instantiate("foveal::hopper::indexer_key_tiles", q.dtype(), Named{"depth", depth},
                                       Named{"deterministic", deterministic});
  runtime::launch(context, q.device(), {"indexer/hopper/key_tiles.cuh", name},
                  {std::int64_t{query_blocks} * params.shares, Plan::kThreads, kMaxSharedBytes}, &params);
}

}  // namespace

bool has_expanded_target(std::int64_t plain, std::int64_t rotated) {
  return plain % 8 == 0 && rotated % 8 == 0 && expanded_plan(plain, rotated).fits();
}

runtime::KernelSpec plan_expanded_target(const Target& /*target*/,
                                         const ops::ExpandedTargetProblem& problem) {
  const SumExpandedPlan plan = expanded_plan(problem.plain, problem.q.size(2) - problem.plain);
  return {
      "indexer/hopper/sum_expanded.cuh",
      instantiate("foveal::hopper::indexer_sum_expanded", problem.q.dtype(),
                  gpu::initialise("foveal::hopper::SumExpandedPlan", Named{"plain_panels", plan.plain_panels},
                                  Named{"rotated_panels", plan.rotated_panels}))};
}

void expanded_target(const Context& context, const Target& target, const ops::ExpandedTargetProblem& problem,
                     const runtime::KernelSpec& kernel) {
  using Plan = SumExpandedPlan;
  const auto map_of = [](const TensorView& rows, std::int64_t begin, std::int64_t end) {
    if (begin == end) return TensorMap{};
    return runtime::make_tensor_map(rows.slice(2, begin, end).transpose(0, 1).unsqueeze(0),
                                    {1, 1, Plan::kRows, kPanelColumns});
  };
  const std::int64_t width = problem.q.size(2);
  const SumExpandedParams params{.q_plain = map_of(problem.q, 0, problem.plain),
                                 .q_rotated = map_of(problem.q, problem.plain, width),
                                 .k_plain = map_of(problem.k, 0, problem.plain),
                                 .k_rotated = map_of(problem.k, problem.plain, width),
                                 .lse = problem.lse.data_as<float>(),
                                 .lse_token_stride = problem.lse.stride(0),
                                 .lse_head_stride = problem.lse.stride(1),
                                 .early = problem.early,
                                 .indices = problem.indices.data_as<int>(),
                                 .sums = problem.head_sum.data_as<float>(),
                                 .slots = size(problem.indices, 1),
                                 .heads = size(problem.q, 1),
                                 .key_tiles = ceil_div(problem.early.limit + Plan::kRows, Plan::kKeys),
                                 .scale = problem.scale};
  const std::int64_t query_tiles = round_up(ceil_div(problem.early.tokens, Plan::kRows), Plan::kBand);
  runtime::launch(context, target.device, kernel,
                  {gpu::checked_items(query_tiles * params.key_tiles), Plan::kThreads, kMaxSharedBytes},
                  &params);
}

std::int64_t plan_mla_target(const Target& target, const ops::MlaTargetProblem& problem) {
  constexpr std::int64_t kRecordBytes = std::int64_t{576} << 20;
  const Dims shape = records_shape(problem, 1);
  const std::int64_t fitting = std::max<std::int64_t>(kRecordBytes / (shape[1] * shape[2] * shape[3]), 1);
  const std::int64_t wave = target.gpu->multiprocessors;
  return std::min(problem.head_sum.size(0), fitting < wave ? fitting : fitting / wave * wave);
}

void mla_target(const Context& context, const Target& target, const ops::MlaTargetProblem& problem,
                std::int64_t chunk_queries) {
  const ops::MlaAttentionProblem& all = problem.attention;
  const Tensor records =
      runtime::allocate_scratch(context, records_shape(problem, chunk_queries), DType::kUInt8, target.device);
  const runtime::KernelSpec kernel{"indexer/hopper/sum_records.cuh",
                                   instantiate("foveal::hopper::indexer_sum_records", all.q.dtype())};
  for (const ops::Chunk chunk : ops::chunks(all.q.size(0), chunk_queries)) {
    ops::MlaAttentionProblem part = all;
    for (TensorView* rows : {&part.q, &part.out, &part.lse}) *rows = chunk.of(*rows);
    part.keys = all.keys.slice(chunk.begin, chunk.end);
    part.records = chunk.in(records);
    mla_forward(context, target, part, plan_mla_forward(target, part));
    const SumRecordsParams params{{records.data_as<MlaRecord>(), size(records, 2)},
                                  gpu::visible_keys(part.keys, all.kv.size(0)),
                                  {chunk.of(problem.head_sum).data_as<float>(), problem.head_sum.stride(0)},
                                  size(all.q, 1)};
    runtime::launch(context, target.device, kernel, {chunk.end - chunk.begin, kSumRecordsThreads}, &params);
  }
}

gpu::HeadSumPlan plan_head_sum(const Target& /*target*/, const gpu::HeadSumVariant& variant) {
  // Wider rows have several scales, and narrower ones spend their time on the sums.
  const int width = size(variant.q, 2);
  const bool takes_fp8 = variant.is_fp8 && (width == 64 || width == 128);
  const auto plan = SumHeadsPlan::of(takes_fp8 ? width / 2 : width, size(variant.q, 1), variant.gathers);
  std::string element = takes_fp8 ? "foveal::Float8" : "";
  if (!takes_fp8) gpu::spell(element, variant.q.dtype());
  const std::string traits =
      instantiate("foveal::hopper::SumHeadsTraits", element, variant.term, Named{"depth", plan.depth},
                  Named{"heads", plan.heads}, Named{"gathers", plan.gathers});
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
      .start = start,
      .takes_fp8 = takes_fp8};
}

gpu::IndexerBackwardPlan plan_indexer_backward(const Target& /*target*/,
                                               const ops::IndexerLossGradProblem& problem) {
  const TensorView& index_q = problem.scores.index_q;
  const int depth = indexer_backward_depth(size(index_q, 2));
  const std::string name = instantiate("foveal::hopper::indexer_backward", index_q.dtype(),
                                       Named{"depth", depth}, Named{"deterministic", problem.deterministic});
  const auto start = [deterministic = problem.deterministic](
                         const Context& context, const runtime::Launch& launch,
                         const foveal::IndexerBackwardParams& shared, const TensorView& q) {
    IndexerBackwardParams params{shared, query_map(q, 1, kIndexerHeads)};
    Tensor spans;
    if (can_tile_keys(q)) {
      spans = runtime::allocate_scratch(context, {q.size(0), sizeof(KeySpan)}, DType::kUInt8, q.device());
      params.spans = spans.data_as<KeySpan>();
      differentiate_spans(context, params, q, deterministic);
    }
    runtime::launch(context, q.device(), launch, &params);
  };
  return {{{"indexer/hopper/backward.cuh", name},
           {index_q.size(0), kIndexerBackwardThreads, indexer_backward_shared_bytes(depth)}},
          start};
}

}  // namespace foveal::hopper
