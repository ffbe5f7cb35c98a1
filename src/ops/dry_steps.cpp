#include "ops/dry_steps.hpp"

#include <algorithm>
#include <bit>

#include "backends/registry.hpp"
#include "foveal/indexer.hpp"
#include "foveal/mla_attention.hpp"
#include "foveal/sparse_attention.hpp"
#include "foveal/variant_attention.hpp"
#include "ops/indexer_rounding.hpp"
#include "ops/matmul.hpp"
#include "ops/mla_attention.hpp"
#include "problem/indexer.hpp"
#include "problem/rowwise.hpp"
#include "rowwise/cache_step.hpp"
#include "rowwise/compressor.hpp"
#include "rowwise/merge_attention.hpp"
#include "rowwise/routes.hpp"
#include "rowwise/token_tables.hpp"
#include "variants/mask_cells.hpp"

namespace foveal::ops {
namespace {

using runtime::DryRun;

TensorView like(DryRun& run, const TensorView& model) { return run.tensor(model.shape(), model.dtype()); }

MlaAttentionInputs inputs_of(DryRun& run, const DryMlaAttention& call) {
  MlaAttentionInputs inputs{run.tensor({call.tokens, call.heads, call.key_dim}, call.dtype),
                            run.tensor({call.tokens, call.key_dim}, call.dtype)};
  if (call.slots > 0) inputs.keys.indices = run.tensor({call.tokens, call.slots}, DType::kInt32);
  return inputs;
}

AttentionVariant variant_of(DryRun& run, const DryFlashAttention& call) {
  AttentionVariant variant;
  if (call.variant.mask) {
    const Dims cells = {1, 1, ceil_div<i64>(call.tokens, kCellQueries),
                        ceil_div<i64>(call.tokens, kCellKeys * kWordCells), sizeof(CellWord) / 4};
    variant.mask = {run.tensor(cells, DType::kInt32), run.tensor({1, sizeof(CellBits) / 4}, DType::kInt32),
                    call.tokens, call.tokens, call.seen_cells};
  }
  if (call.variant.bias) variant.bias = run.tensor({1, call.heads, call.tokens, call.tokens}, call.dtype);
  if (call.variant.dropout) {
    variant.dropout_p = 0.5;
    variant.dropout_seed = run.tensor({1}, DType::kInt64);
  }
  return variant;
}

}  // namespace

void dry_step(DryRun& run, const DryFlashAttention& call) {
  const auto tensor = [&](const Dims& shape, DType dtype) {
    const TensorView packed = run.tensor(shape, dtype);
    return call.packed_sequences > 0 ? packed : packed.unsqueeze(0);
  };
  FlashAttentionInputs inputs{tensor({call.tokens, call.heads, call.head_dim}, call.dtype),
                              tensor({call.tokens, call.key_heads, call.head_dim}, call.dtype),
                              tensor({call.tokens, call.key_heads, call.value_dim}, call.dtype)};
  if (call.packed_sequences > 0) {
    const TensorView offsets = run.tensor({call.packed_sequences + 1}, DType::kInt32);
    inputs.packed = {offsets, offsets};
  }
  if (call.selected_keys > 0)
    inputs.selected = {run.tensor({call.tokens, call.selected_keys}, DType::kInt32), call.tokens};
  if (call.alibi) inputs.alibi_slopes = run.tensor({call.heads}, DType::kFloat32);
  const FlashAttentionOutputs outputs{tensor({call.tokens, call.heads, call.value_dim}, call.dtype),
                                      tensor({call.heads, call.tokens}, DType::kFloat32)};
  const FlashAttentionOutputGrads output_grads{like(run, outputs.out)};
  const FlashAttentionInputGrads grads{like(run, inputs.q), like(run, inputs.k), like(run, inputs.v)};
  if (const auto [mask, bias, dropout, max_logits] = call.variant;
      !mask && !bias && !dropout && !max_logits) {
    flash_attention_forward(run.context(), inputs, call.options, outputs);
    flash_attention_backward(run.context(), inputs, call.options, outputs, output_grads, grads);
    return;
  }
  const AttentionVariant variant = variant_of(run, call);
  VariantOutputs more_outputs;
  VariantGrads more_grads;
  if (call.variant.max_logits) more_outputs.max_logits = run.tensor({call.heads}, DType::kFloat32);
  if (variant.bias) more_grads.dbias = like(run, *variant.bias);
  variant_attention_forward(run.context(), inputs, call.options, variant, outputs, more_outputs);
  variant_attention_backward(run.context(), inputs, call.options, variant, outputs, output_grads, grads,
                             more_grads);
}

void dry_step(DryRun& run, const DrySparseAttention& call) {
  const SparseAttentionInputs inputs{run.tensor({call.tokens, call.heads, call.head_dim}, call.dtype),
                                     run.tensor({call.tokens, call.key_heads, call.head_dim}, call.dtype),
                                     run.tensor({call.tokens, call.key_heads, call.value_dim}, call.dtype),
                                     run.tensor({call.tokens, call.key_heads, call.slots}, DType::kInt32)};
  const SparseAttentionOptions options{.block_size = call.block_size, .deterministic = call.deterministic};
  const SparseAttentionOutputs outputs{run.tensor({call.tokens, call.heads, call.value_dim}, call.dtype),
                                       run.tensor({call.tokens, call.heads}, DType::kFloat32)};
  sparse_attention_forward(run.context(), inputs, options, outputs);
  sparse_attention_backward(run.context(), inputs, options, outputs, {like(run, outputs.out)},
                            {like(run, inputs.q), like(run, inputs.k), like(run, inputs.v)});
}

void dry_decoding_step(DryRun& run, const DryFlashAttention& call, std::int64_t queries) {
  FlashAttentionInputs inputs{run.tensor({1, queries, call.heads, call.head_dim}, call.dtype),
                              run.tensor({1, call.tokens, call.key_heads, call.head_dim}, call.dtype),
                              run.tensor({1, call.tokens, call.key_heads, call.value_dim}, call.dtype)};
  if (call.alibi) inputs.alibi_slopes = run.tensor({call.heads}, DType::kFloat32);
  flash_attention_forward(run.context(), inputs, call.options,
                          {run.tensor({1, queries, call.heads, call.value_dim}, call.dtype),
                           run.tensor({1, call.heads, queries}, DType::kFloat32)});
}

void dry_step(DryRun& run, const DryMlaAttention& call) {
  const MlaAttentionInputs inputs = inputs_of(run, call);
  const MlaAttentionOptions options{1, call.value_dim, call.deterministic};
  const MlaAttentionOutputs outputs{run.tensor({call.tokens, call.heads, call.value_dim}, call.dtype),
                                    run.tensor({call.tokens, call.heads}, DType::kFloat32)};
  mla_attention_forward(run.context(), inputs, options, outputs);
  mla_attention_backward(run.context(), inputs, options, outputs, {like(run, outputs.out)},
                         {like(run, inputs.q), like(run, inputs.kv)});
}

void dry_indexer_step(DryRun& run, const DryMlaAttention& attention, std::int64_t index_heads,
                      std::int64_t index_dim) {
  const std::int64_t tokens = attention.tokens;
  const MlaAttentionInputs imitated = inputs_of(run, attention);
  const IndexerInputs inputs{run.tensor({tokens, index_heads, index_dim}, attention.dtype),
                             run.tensor({tokens, index_dim}, attention.dtype),
                             run.tensor({tokens, index_heads}, DType::kFloat32)};
  const IndexerTarget target{imitated.q, imitated.kv, run.tensor({tokens, attention.heads}, DType::kFloat32),
                             1};
  const IndexerOptions options{.deterministic = attention.deterministic};
  const TensorView loss = run.tensor({tokens}, DType::kFloat32);
  indexer_topk(run.context(), inputs, {}, options,
               run.tensor({tokens, std::max<std::int64_t>(attention.slots, 1)}, DType::kInt32));
  indexer_block_topk(run.context(), inputs, imitated.keys, options, 1,
                     run.tensor({tokens, 1}, DType::kInt32));
  select_keys(run.context(), inputs, {}, options, false, run.tensor({tokens, 1}, DType::kInt32),
              run.tensor({tokens, 1}, DType::kFloat32));
  indexer_loss_forward(run.context(), inputs, target, imitated.keys, options, loss);
  indexer_loss_backward(run.context(), inputs, target, imitated.keys, options, loss,
                        {like(run, inputs.index_q), like(run, inputs.index_k), like(run, inputs.weights)});
}

void dry_target_step(DryRun& run, const DryMlaAttention& call) {
  attend_chunk(run.context(), inputs_of(run, call), {1, call.value_dim},
               {run.tensor({call.tokens, call.heads, call.value_dim}, call.dtype),
                run.tensor({call.tokens, call.heads}, DType::kFloat32)},
               run.tensor({call.tokens, call.slots}, DType::kFloat32), std::nullopt);
}

void dry_served_steps(DryRun& run, DType dtype, std::int64_t tokens, std::int64_t index_heads,
                      std::int64_t index_dim) {
  if (!std::has_single_bit(static_cast<std::uint64_t>(index_dim))) return;
  const IndexerInputs inputs{run.tensor({tokens, index_heads, index_dim}, dtype),
                             run.tensor({tokens, index_dim}, dtype),
                             run.tensor({tokens, index_heads}, DType::kFloat32)};
  for (const Recipe recipe : {Recipe::kNone, Recipe::kFp8, Recipe::kMxfp4})
    round_rows(run.context(), inputs.index_k, recipe, true, like(run, inputs.index_k));
  for (const Recipe recipe : {Recipe::kFp8, Recipe::kMxfp4})  // Megatron may have rotated already.
    round_rows(run.context(), inputs.index_k, recipe, false, like(run, inputs.index_k));
  select_keys(run.context(), inputs, {}, {}, true, run.tensor({tokens, 1}, DType::kInt32));
}

void dry_expanded_target(DryRun& run, DType dtype, std::int64_t tokens, std::int64_t plain,
                         std::int64_t rotated) {
  const TensorView rows = run.tensor({tokens, 2, plain + rotated}, dtype);
  if (!backends::has_expanded_target(rows.device(), plain, rotated)) return;
  const TensorView floats = run.tensor({tokens, 2}, DType::kFloat32);
  const RouteTokens early{.tokens = static_cast<int>(tokens), .limit = static_cast<int>(tokens)};
  backends::run(run.context(), rows.device(),
                ExpandedTargetProblem{rows, rows, plain, floats, early,
                                      run.tensor({tokens, 2}, DType::kInt32), 1, floats});
}

void dry_routed_products(DryRun& run, DType dtype, std::int64_t tokens) {
  constexpr std::int64_t kWidth = 64;
  const TensorView live = run.tensor({ceil_div<std::int64_t>(tokens, kLiveTileTokens)}, DType::kInt32);
  const TensorView rows = run.tensor({tokens, kWidth}, dtype);
  for (const std::int64_t columns : {128, 192, 256}) {
    const TensorView product = run.tensor({tokens, columns}, dtype);
    const TensorView weight = run.tensor({kWidth, columns}, dtype);
    matmul_by_token(run.context(), live, rows, weight, product);
    matmul_by_token(run.context(), live, rows, run.tensor({columns, kWidth}, dtype).transpose(0, 1), product);
    add_over_tokens(run.context(), live, rows.transpose(0, 1), product, weight);
  }
}

void dry_rowwise_steps(DryRun& run, DType dtype, int width) {
  const auto plan = [&](const auto& params, DType type) {
    backends::run(run.context(), Device::cuda(0), RowwiseProblem{params, type});
  };
  NormRopeParams norm{.rows = 1, .width = width, .part_rows = 1};
  plan(norm, DType::kFloat32);  // scales the indexer's weights
  plan(NormRopeParams{.rows = 512, .heads = 512, .width = width, .part_rows = 1}, dtype);
  for (void* dy : {static_cast<void*>(nullptr), run.tensor({width}, dtype).data()}) {
    norm.dy.data = dy;
    plan(norm, dtype);
    plan(CompressorParams{norm}, dtype);
  }
  const Blocks blocks{.tokens = 1};
  plan(MergeAttentionParams{.rows = 1}, dtype);
  plan(RopeTableParams{.tokens = 1, .pairs = 1}, dtype);
  plan(LossWeightsParams{}, dtype);
  plan(CacheCheck{}, dtype);
  plan(CacheAppend{.step = {.keys = {nullptr, 1, 1, 1}}}, dtype);
  plan(RangeTable{blocks}, dtype);
  plan(KeyListTable{.queries = {0, 1}}, dtype);
  plan(VisibleSelectionTable{blocks}, dtype);
  plan(RouteTable{{.tokens = 1}}, dtype);
  plan(RouteCopyTable{.route = {.tokens = 1}, .row_bytes = 1}, dtype);
  plan(EarlyLengthTable{.sequences = 1}, dtype);
}

void dry_mask_steps(DryRun& run, std::int64_t batch, std::int64_t tokens, const std::string& function) {
  const TensorView ranges = run.tensor({batch, tokens, 1}, DType::kInt32);
  const MaskRule rule{tokens, tokens, MaskRanges{ranges, ranges}, {}, {function}};
  const auto one_partial_cell = [](void* counts, const void* /*device*/, std::int64_t /*bytes*/) {
    std::fill_n(static_cast<i64*>(counts), 2, 1);
  };
  const OwnedMaskPlan plan = plan_mask(run.context(), rule, ranges.device(), one_partial_cell);
  expand_mask(run.context(), plan, run.tensor({batch, 1, tokens, tokens}, DType::kUInt8));
}

}  // namespace foveal::ops
