#include "foveal/indexer.hpp"

#include <algorithm>

#include "backends/registry.hpp"
#include "ops/indexer_fields.hpp"
#include "ops/indexer_loss.hpp"
#include "ops/indexer_rounding.hpp"
#include "ops/layout.hpp"
#include "ops/visible_keys.hpp"
#include "problem/indexer.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using ops::Chunk;

ops::IndexerScores scores_of(Chunk chunk, const ops::IndexerScores& scores) {
  return {chunk.of(scores.index_q), scores.index_k, chunk.of(scores.weights),
          scores.keys.slice(chunk.begin, chunk.end), scores.relu};
}

ops::IndexerScores stage_scores(ops::Staging& staging, const IndexerInputs& inputs, const KeySelection& keys,
                                const IndexerOptions& options) {
  return {staging.rows(inputs.index_q), staging.rows(inputs.index_k),
          staging.contiguous(inputs.weights, DType::kFloat32),
          ops::stage_keys(staging, keys, inputs.index_q.size(0), inputs.index_k.size(0)), options.relu};
}

ops::TargetSource source_of(const IndexerTarget& attention) {
  return {attention.kv, attention.lse, attention.softmax_scale,
          [q = attention.q](Chunk chunk) { return chunk.of(q); }};
}

void stage_source(ops::Staging& staging, ops::TargetSource& source) {
  source.kv = staging.rows(source.kv);
  source.lse = staging.contiguous(source.lse, DType::kFloat32);
}

std::int64_t chunk_size(const ops::TargetSource* source, std::int64_t columns, std::int64_t queries) {
  return source && source->chunk_queries > 0 ? source->chunk_queries
                                             : indexer_chunk_queries(columns, queries);
}

// Each of the three steps takes staged arguments about all the queries, and the chunk's rows of the target.

void compute_target(const Context& context, Chunk chunk, const ops::TargetSource& source,
                    const ops::VisibleKeys& keys, const TensorView& target) {
  ops::Staging staging(context);
  const IndexerTarget attention{staging.rows(source.queries(chunk)), source.kv, source.lse,
                                source.softmax_scale};
  backends::run(context, target.device(),
                ops::IndexerTargetProblem{attention.q, attention.kv, chunk.of(attention.lse),
                                          keys.slice(chunk.begin, chunk.end),
                                          static_cast<float>(attention.softmax_scale), target});
}

void compare(const Context& context, Chunk chunk, const ops::IndexerScores& scores, const TensorView& target,
             const TensorView& chunk_loss, const std::optional<TensorView>& known_scores) {
  backends::run(
      context, target.device(),
      ops::IndexerLossProblem{scores_of(chunk, scores), target, chunk_loss, chunk.of(known_scores)});
}

/// A back end may take twice the bytes of `dscores` as scratch, so a large chunk is given to it in halves.
void differentiate(const Context& context, Chunk chunk, const ops::IndexerLossGradProblem& whole,
                   const TensorView& dscores) {
  const std::int64_t queries = dscores.size(0);
  const bool is_large = 2 * dscores.numel() * size_of(dscores.dtype()) > ops::kTargetBytes;
  for (const Chunk rows : ops::chunks(queries, is_large ? (queries + 1) / 2 : queries)) {
    const Chunk part{chunk.begin + rows.begin, chunk.begin + rows.end};
    backends::run(context, dscores.device(),
                  ops::IndexerLossGradProblem{scores_of(part, whole.scores), rows.of(dscores),
                                              part.of(whole.dloss), part.of(whole.dindex_q), whole.dindex_k,
                                              part.of(whole.dweights), whole.deterministic});
  }
}

// All of the problem but `dscores`.
ops::IndexerLossGradProblem stage_backward(ops::Staging& staging, const ops::IndexerScores& scores,
                                           const IndexerOptions& options, const ops::LossBackward& backward) {
  const auto& [dindex_q, dindex_k, dweights] = backward.grads;
  return {.scores = scores,
          .dloss = staging.contiguous(backward.dloss, DType::kFloat32),
          .dindex_q = staging.result_rows(dindex_q),
          .dindex_k = backward.write_dindex_k == Write::kAdd ? dindex_k : staging.zeroed_table(dindex_k),
          .dweights = staging.contiguous_result(dweights, DType::kFloat32),
          .deterministic = options.deterministic};
}

void write_zeros(const Context& context, const ops::LossTasks& tasks) {
  if (tasks.loss) runtime::fill(context, *tasks.loss, 0);
  if (!tasks.backward) return;
  const auto& [dindex_q, dindex_k, dweights] = tasks.backward->grads;
  runtime::fill(context, dindex_q, 0);
  runtime::fill(context, dweights, 0);
  if (tasks.backward->write_dindex_k == Write::kOverwrite) runtime::fill(context, dindex_k, 0);
}

// The loss as PyTorch runs it: with `dscores`, the forward keeps the scores' gradients for the backward.

void keeping_forward(const Context& context, const IndexerInputs& inputs, const IndexerTarget& attention,
                     const KeySelection& keys, const IndexerOptions& options, const TensorView& loss,
                     const std::optional<TensorView>& dscores) {
  if (!dscores) {
    indexer_loss_forward(context, inputs, attention, keys, options, loss);
  } else if (ops::check(context, ops::describe_loss_forward, inputs, attention, keys, options, loss,
                        dscores)) {
    ops::write_target(context, source_of(attention), keys, *dscores);
    ops::run_indexer_loss(context, inputs, keys, options, {.columns = dscores, .loss = loss});
  }
}

void keeping_backward(const Context& context, const IndexerInputs& inputs, const IndexerTarget& attention,
                      const KeySelection& keys, const IndexerOptions& options, const TensorView& dloss,
                      const IndexerInputGrads& grads, const std::optional<TensorView>& dscores) {
  if (!dscores) {
    indexer_loss_backward(context, inputs, attention, keys, options, dloss, grads);
  } else if (ops::check(context, ops::describe_loss_backward, inputs, attention, keys, options, dloss, grads,
                        dscores)) {
    ops::run_indexer_loss(context, inputs, keys, options, {.columns = dscores, .backward = {{dloss, grads}}});
  }
}

}  // namespace

void ops::write_target(const Context& context, const TargetSource& source, const KeySelection& keys,
                       const TensorView& target) {
  runtime::fill(context, target, 0);
  if (source.lse.numel() == 0 || sees_no_keys(keys, source.kv.size(0))) return;

  Staging staging(context);
  TargetSource staged = source;
  stage_source(staging, staged);
  const VisibleKeys visible = stage_keys(staging, keys, target.size(0), source.kv.size(0));
  const TensorView rows = staging.contiguous_update(target, DType::kFloat32);
  for (const Chunk chunk : chunks(rows.size(0), chunk_size(&source, rows.size(1), rows.size(0))))
    compute_target(context, chunk, staged, visible, chunk.of(rows));
  staging.write_back();
}

void ops::run_indexer_loss(const Context& context, const IndexerInputs& inputs, const KeySelection& keys,
                           const IndexerOptions& options, const LossTasks& tasks) {
  const std::int64_t queries = inputs.index_q.size(0);
  std::optional<TargetSource> source = tasks.source;
  if (queries == 0 || sees_no_keys(keys, inputs.index_k.size(0)) || (source && source->lse.numel() == 0)) {
    write_zeros(context, tasks);
    return;
  }

  Staging staging(context);
  const IndexerScores scores = stage_scores(staging, inputs, keys, options);
  const std::int64_t width = key_columns(keys, inputs.index_k.size(0));
  const std::int64_t size = std::min(queries, chunk_size(source ? &*source : nullptr, width, queries));
  const auto floats = [&](const Dims& shape) {
    return runtime::allocate_scratch(context, shape, DType::kFloat32, inputs.index_q.device());
  };
  std::optional<TensorView> columns;
  const std::optional<TensorView> loss = staging.contiguous_result(tasks.loss, DType::kFloat32);
  const std::optional<TensorView> known_scores = staging.contiguous(tasks.scores, DType::kFloat32);
  Tensor chunk_columns;
  Tensor unused_loss;  // A backward that recomputes the scores' gradient gets the loss with it.
  if (source) {
    stage_source(staging, *source);
    chunk_columns = floats({size, width});
    if (!loss) unused_loss = floats({size});
  } else {
    columns = loss ? staging.contiguous_update(tasks.columns, DType::kFloat32)
                   : staging.contiguous(tasks.columns, DType::kFloat32);
  }
  std::optional<IndexerLossGradProblem> backward;
  if (tasks.backward) backward = stage_backward(staging, scores, options, *tasks.backward);

  for (const Chunk chunk : chunks(queries, size)) {
    const TensorView rows = columns ? chunk.of(*columns) : chunk.in(chunk_columns);
    if (source) compute_target(context, chunk, *source, scores.keys, rows);
    if (source || loss)
      compare(context, chunk, scores, rows, loss ? chunk.of(*loss) : chunk.in(unused_loss), known_scores);
    if (backward) differentiate(context, chunk, *backward, rows);
  }
  staging.write_back();
}

std::int64_t indexer_chunk_queries(std::int64_t target_width, std::int64_t queries) {
  // A row has room for every key, even if it sees only a short document. In a very long batch, chunks of a
  // fixed size would have too few rows to fill a GPU, so their size grows with the batch.
  constexpr std::int64_t kEnoughQueries = 512;
  const std::int64_t elements = ops::kTargetBytes / size_of(DType::kFloat32);
  const std::int64_t width = std::max<std::int64_t>(target_width, 1);
  return std::max(elements / std::min(width, elements), kEnoughQueries * std::min(queries, width) / width);
}

void indexer_topk(const Context& context, const IndexerInputs& inputs, const KeyRanges& ranges,
                  const IndexerOptions& options, const TensorView& indices) {
  ops::select_keys(context, inputs, ranges, options, false, indices);
}

void ops::select_keys(const Context& context, const IndexerInputs& inputs, const KeyRanges& ranges,
                      const IndexerOptions& options, bool is_fp8, const TensorView& indices,
                      const std::optional<TensorView>& scores) {
  if (!ops::check(context, ops::describe_topk, inputs, ranges, options, is_fp8, indices, scores)) return;
  const KeySelection keys{std::nullopt, ranges};

  if (indices.numel() == 0 || inputs.index_k.size(0) == 0) {
    runtime::fill(context, indices, -1);
    if (scores) runtime::fill(context, *scores, 0);
    return;
  }

  ops::Staging staging(context);
  backends::run(context, indices.device(),
                ops::IndexerTopkProblem{stage_scores(staging, inputs, keys, options),
                                        staging.contiguous_result(indices, DType::kInt32), is_fp8,
                                        staging.contiguous_result(scores, DType::kFloat32)});
  staging.write_back();
}

void indexer_block_topk(const Context& context, const IndexerInputs& inputs, const KeySelection& keys,
                        const IndexerOptions& options, std::int64_t block_size, const TensorView& blocks) {
  if (!ops::check(context, ops::describe_block_topk, inputs, keys, options, block_size, blocks)) return;
  if (blocks.numel() == 0 || ops::sees_no_keys(keys, inputs.index_k.size(0))) {
    runtime::fill(context, blocks, -1);
    return;
  }

  ops::Staging staging(context);
  backends::run(
      context, blocks.device(),
      ops::IndexerBlockTopkProblem{stage_scores(staging, inputs, keys, options), static_cast<int>(block_size),
                                   staging.contiguous_result(blocks, DType::kInt32)});
  staging.write_back();
}

void indexer_loss_forward(const Context& context, const IndexerInputs& inputs, const IndexerTarget& attention,
                          const KeySelection& keys, const IndexerOptions& options, const TensorView& loss) {
  if (!ops::check(context, ops::describe_loss_forward, inputs, attention, keys, options, loss, {})) return;
  ops::run_indexer_loss(context, inputs, keys, options, {.source = source_of(attention), .loss = loss});
}

void indexer_loss_backward(const Context& context, const IndexerInputs& inputs,
                           const IndexerTarget& attention, const KeySelection& keys,
                           const IndexerOptions& options, const TensorView& dloss,
                           const IndexerInputGrads& input_grads) {
  if (!ops::check(context, ops::describe_loss_backward, inputs, attention, keys, options, dloss, input_grads,
                  {}))
    return;
  ops::run_indexer_loss(context, inputs, keys, options,
                        {.source = source_of(attention), .backward = {{dloss, input_grads}}});
}

void indexer_target(const Context& context, const IndexerTarget& attention, const KeySelection& keys,
                    const TensorView& target) {
  if (!ops::check(context, ops::describe_target, attention, keys, target)) return;
  ops::write_target(context, source_of(attention), keys, target);
}

void indexer_loss_forward_chunk(const Context& context, const IndexerInputs& inputs, const TensorView& target,
                                const KeySelection& keys, const IndexerOptions& options,
                                const TensorView& loss) {
  if (!ops::check(context, ops::describe_loss_forward_chunk, inputs, target, keys, loss)) return;
  ops::run_indexer_loss(context, inputs, keys, options, {.columns = target, .loss = loss});
}

void indexer_loss_backward_chunk(const Context& context, const IndexerInputs& inputs,
                                 const TensorView& dscores, const KeySelection& keys,
                                 const IndexerOptions& options, const TensorView& dloss,
                                 const IndexerInputGrads& input_grads) {
  if (!ops::check(context, ops::describe_loss_backward_chunk, inputs, dscores, keys, dloss, input_grads))
    return;
  ops::run_indexer_loss(context, inputs, keys, options,
                        {.columns = dscores, .backward = {{dloss, input_grads, Write::kAdd}}});
}

FOVEAL_ENTRY(indexer_topk, ops::describe_topk, ops::select_keys)
FOVEAL_ENTRY(indexer_block_topk, ops::describe_block_topk, foveal::indexer_block_topk)
FOVEAL_ENTRY(indexer_target, ops::describe_target, foveal::indexer_target)
FOVEAL_ENTRY(indexer_loss_forward, ops::describe_loss_forward, keeping_forward)
FOVEAL_ENTRY(indexer_loss_backward, ops::describe_loss_backward, keeping_backward)

}  // namespace foveal
