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
