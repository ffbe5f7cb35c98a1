#include "foveal/cached_attention.hpp"

#include <string>

#include "backends/registry.hpp"
#include "flash/decode/params.hpp"
#include "foveal/error.hpp"
#include "ops/flash_attention.hpp"

namespace foveal {
namespace {

using namespace ops;

std::int64_t sequences_of(const CachedAttentionInputs& inputs) {
  return inputs.cu_seqlens_q ? inputs.cu_seqlens_q->size(0) - 1 : inputs.q.size(0);
}

std::int64_t rows_of(const KeyValueCache& cache) { return cache.block_table.value_or(cache.k).size(0); }
std::int64_t row_pages_of(const KeyValueCache& cache) {
  return cache.block_table ? cache.block_table->size(1) : 1;
}

void check_cache(const CachedAttentionInputs& inputs) {
  const KeyValueCache& cache = inputs.cache;
  check_between("the head size of q", inputs.q.size(-1), 1, decode::kWidestHead);
  check_between("the head size of v_cache", cache.v.size(-1), 1, decode::kWidestHead);
  check_between("the number of tokens in a row of the cache", row_pages_of(cache) * cache.k.size(1), 0,
                kMaxTokens);
  if (!cache.cache_batch_idx && rows_of(cache) < sequences_of(inputs)) {
    throw ValueError("q has " + std::to_string(sequences_of(inputs)) + " sequences; expected at most the " +
                     std::to_string(rows_of(cache)) + " rows of the cache, or cache_batch_idx");
  }
}

void describe(Fields& fields, CachedAttentionInputs& inputs, FlashAttentionOptions& options,
              FlashAttentionOutputs& outputs) {
  KeyValueCache& cache = inputs.cache;
  const bool is_packed = inputs.cu_seqlens_q.has_value();
  fields.read("q", inputs.q, is_packed ? Axes("[Tq,H,D]") : Axes("[B,Sq,H,D]"), kCompute);
  fields.read("k_cache", cache.k, "[pages,tokens,Hk,D]", like("q"));
  fields.read("v_cache", cache.v, "[pages,tokens,Hk,Dv]", like("q"));
  fields.read("cu_seqlens_q", inputs.cu_seqlens_q, "[B+1]", kInt32);
  if (fields.checking() && is_packed) {
    check_between("the length of cu_seqlens_q", sequences_of(inputs) + 1, 1, kMaxTokens);
    fields.define("B", sequences_of(inputs));
  }
  fields.read("cache_seqlens", cache.cache_seqlens, "[B]", kInt32);
  fields.read("cache_leftpad", cache.cache_leftpad, "[B]", kInt32);
  fields.read("cache_batch_idx", cache.cache_batch_idx, "[B]", kInt32);
  fields.read("block_table", cache.block_table, "[rows,n]", kInt32);
  fields.read("learnable_sink", inputs.learnable_sink, "[H]", kAnyFloat);
  const bool by_sequence = fields.checking() && inputs.alibi_slopes && inputs.alibi_slopes->rank() > 1;
  fields.read("alibi_slopes", inputs.alibi_slopes, by_sequence ? Axes("[B,H]") : Axes("[H]"), kAnyFloat);
  fields.option("softmax_scale", options.softmax_scale);
  fields.option("causal", options.causal);
  fields.option("window_left", options.window_left);
  fields.option("window_right", options.window_right);
  fields.option("softcap", options.softcap);
  fields.option("num_splits", options.num_splits);
  if (fields.checking()) {
    check_cache(inputs);
    flash::check_heads_and_options({inputs.q, cache.k, cache.v}, options);
  }
  fields.write("out", outputs.out, is_packed ? Axes("[Tq,H,Dv]") : Axes("[B,Sq,H,Dv]"), like("q"));
  fields.write("lse", outputs.lse, is_packed ? Axes("[H,Tq]") : Axes("[B,H,Sq]"), kFloat32);
}

KeyCacheTables stage_tables(Staging& staging, const KeyValueCache& cache) {
  return {.ends = staging.elements<int>(cache.cache_seqlens, DType::kInt32),
          .starts = staging.elements<int>(cache.cache_leftpad, DType::kInt32),
          .rows = staging.elements<int>(cache.cache_batch_idx, DType::kInt32),
          .pages = staging.elements<int>(cache.block_table, DType::kInt32),
          .row_count = static_cast<int>(rows_of(cache)),
          .row_pages = static_cast<int>(row_pages_of(cache)),
          .page_count = static_cast<int>(cache.k.size(0)),
          .page_tokens = static_cast<int>(cache.k.size(1))};
}

}  // namespace

void cached_attention(const Context& context, const CachedAttentionInputs& inputs,
                      const FlashAttentionOptions& options, const FlashAttentionOutputs& outputs) {
  if (!check(context, describe, inputs, options, outputs)) return;
  const KeyValueCache& cache = inputs.cache;
  const auto& offsets = inputs.cu_seqlens_q;
  FlashAttentionInputs plain = {inputs.q, cache.k, cache.v, inputs.learnable_sink};
  plain.alibi_slopes = inputs.alibi_slopes;
  if (offsets) plain.packed = {*offsets, *offsets};
  if (flash::is_empty(plain) || (cache.block_table && cache.block_table->numel() == 0))
    return flash::finish_empty(context, plain, outputs);

  // The cache has four axes even if the queries are packed, so all is staged as a dense batch.
  const auto batched = [&](const TensorView& tensor) { return offsets ? tensor.unsqueeze(0) : tensor; };
  plain.packed.reset();
  plain.q = batched(inputs.q);
  Staging staging(context);
  FlashAttentionProblem problem =
      flash::stage_forward(staging, plain, options, {batched(outputs.out), batched(outputs.lse)});
  if (offsets) {
    const TensorView staged = staging.contiguous(*offsets, DType::kInt32);
    problem.packed = {staged, staged};
  }
  problem.cache = stage_tables(staging, cache);
  backends::run(context, inputs.q.device(), problem);
  staging.write_back();
}

FOVEAL_ENTRY(cached_attention, describe, foveal::cached_attention)

}  // namespace foveal
