// The step before attention in FlashAttention's `flash_attn_with_kvcache`. Only the bindings call it.
#include "rowwise/cache_step.hpp"

#include <optional>

#include "backends/registry.hpp"
#include "ops/fields.hpp"
#include "ops/layout.hpp"
#include "problem/rowwise.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace ops;
using Optional = std::optional<TensorView>;

struct Append {
  TensorView k, v, k_cache, v_cache;
  Optional cu_seqlens_k_new;
};

struct Rotation {
  TensorView cos, sin, q, rotated_q;
  Optional cu_seqlens_q, starts;
};

struct CacheStep {
  TensorView cache_seqlens;
  Optional cache_batch_idx, block_table;
  std::int64_t page_count = 0;
  std::int64_t page_tokens = 0;
  std::optional<Append> append;
  std::optional<Rotation> rotation;
  bool interleaved = false;
  bool moves_queries = false;
  TensorView new_seqlens, verdicts;

  std::int64_t rows() const { return block_table ? block_table->size(0) : page_count; }
  std::int64_t row_pages() const { return block_table ? block_table->size(1) : 1; }
};

void describe_append(Fields& fields, Append& append) {
  fields.read("cu_seqlens_k_new", append.cu_seqlens_k_new, "[B+1]", kInt32);
  fields.read("k", append.k, append.cu_seqlens_k_new ? Axes("[1,Sk,Hk,D]") : Axes("[B,Sk,Hk,D]"), kValue);
  fields.read("v", append.v, append.cu_seqlens_k_new ? Axes("[1,Sk,Hk,Dv]") : Axes("[B,Sk,Hk,Dv]"),
              like("k"));
  fields.write("k_cache", append.k_cache, "[pages,tokens,Hk,D]", like("k"));
  fields.write("v_cache", append.v_cache, "[pages,tokens,Hk,Dv]", like("k"));
  // One thread writes a channel of both, so the values may be the leading channels of the keys.
  if (fields.checking() && append.k_cache.data() == append.v_cache.data() &&
      append.k_cache.strides() == append.v_cache.strides()) {
    fields.allow_overlap("v_cache");
  }
}

void describe_rotation(Fields& fields, Rotation& rotation) {
  fields.read("rotary_cos", rotation.cos, "[positions,R/2]", kAnyFloat);
  fields.read("rotary_sin", rotation.sin, "[positions,R/2]", kAnyFloat);
  fields.read("rotary_seqlens", rotation.starts, "[B]", kInt32);
  fields.read("cu_seqlens_q", rotation.cu_seqlens_q, "[B+1]", kInt32);
  const Axes axes = rotation.cu_seqlens_q ? Axes("[1,Sq,H,D]") : Axes("[B,Sq,H,D]");
  fields.read("q", rotation.q, axes, kValue);
  fields.write("rotated_q", rotation.rotated_q, axes, like("q"));
  if (fields.checking())
    check_between("the rotated channels", 2 * rotation.cos.size(1), 0, rotation.q.size(3));
}

void describe(Fields& fields, CacheStep& step) {
  fields.read("cache_seqlens", step.cache_seqlens, "[B]", kInt32);
  fields.read("cache_batch_idx", step.cache_batch_idx, "[B]", kInt32);
  fields.read("block_table", step.block_table, "[rows,n]", kInt32);
  fields.option("page_count", step.page_count);
  fields.option("page_tokens", step.page_tokens);
  fields.option("interleaved", step.interleaved);
  fields.option("moves_queries", step.moves_queries);
  if (fields.checking()) {
    check_between("page_count", step.page_count, 0, kMaxTokens);
    check_between("page_tokens", step.page_tokens, 0, kMaxTokens);
    check_between("the number of tokens in a row of the cache", step.row_pages() * step.page_tokens, 0,
                  kMaxTokens);
    fields.define("1", 1);
    fields.define("B+1", step.cache_seqlens.size(0) + 1);
    fields.define("pages", step.page_count);
    fields.define("tokens", step.page_tokens);
    fields.define("rules", kAllRules + 1);
  }
  fields.group(step.append, "appending needs k, v and both caches", describe_append);
  fields.group(step.rotation, "a rotation needs both tables, q and rotated_q", describe_rotation);
  fields.write("new_seqlens", step.new_seqlens, "[B]", kInt32);
  fields.write("verdicts", step.verdicts, "[rules]", kInt32);
}

AnyFloats floats_of(const TensorView& tensor) {
  AnyFloats floats = {tensor.data(), static_cast<builtin::Element>(tensor.dtype())};
  for (int axis = 0; axis < tensor.rank(); ++axis)
    floats.strides[axis] = tensor.stride(axis) * size_of(tensor.dtype());
  return floats;
}

int size(const TensorView& tensor, int axis) { return static_cast<int>(tensor.size(axis)); }

void step_cache(const Context& context, const CacheStep& step) {
  if (!check(context, describe, step)) return;
  Staging staging(context);
  const auto ints = [&](const Optional& table) { return staging.elements<int>(table, DType::kInt32); };
  const auto tokens_of = [&](const TensorView& tensor, const Optional& offsets) {
    return NewTokens{ints(offsets), size(tensor, 0), size(tensor, 1), size(tensor, 2)};
  };
  CacheAppend all = {
      .step = {.cache = {.ends = ints(step.cache_seqlens),
                         .rows = ints(step.cache_batch_idx),
                         .pages = ints(step.block_table),
                         .row_count = static_cast<int>(step.rows()),
                         .row_pages = static_cast<int>(step.row_pages()),
                         .page_count = static_cast<int>(step.page_count),
                         .page_tokens = static_cast<int>(step.page_tokens)},
               .sequences = size(step.cache_seqlens, 0),
               .moves_queries = step.moves_queries,
               .new_ends = staging.contiguous_result(step.new_seqlens, DType::kInt32).data_as<int>(),
               .verdicts = staging.contiguous_result(step.verdicts, DType::kInt32).data_as<int>()},
      .interleaved = step.interleaved};
  if (const auto& append = step.append) {
    all.step.keys = tokens_of(append->k, append->cu_seqlens_k_new);
    all.k = floats_of(append->k);
    all.v = floats_of(append->v);
    all.k_cache = floats_of(append->k_cache);
    all.v_cache = floats_of(append->v_cache);
    all.head_dim = size(append->k, 3);
    all.value_dim = size(append->v, 3);
  }
  if (const auto& rotation = step.rotation) {
    all.step.queries = tokens_of(rotation->q, rotation->cu_seqlens_q);
    all.step.positions = rotation->starts ? ints(rotation->starts) : all.step.cache.ends;
    all.step.position_count = size(rotation->cos, 0);
    all.q = floats_of(rotation->q);
    all.rotated_q = floats_of(rotation->rotated_q);
    all.cos = floats_of(rotation->cos);
    all.sin = floats_of(rotation->sin);
    all.head_dim = size(rotation->q, 3);
    all.pairs = rotation->cos.numel() > 0 ? size(rotation->cos, 1) : 0;
  }
  const Device device = step.cache_seqlens.device();
  if (all.step.sequences == 0) {
    runtime::fill(context, step.verdicts, 1);
    return;
  }
  backends::run(context, device, RowwiseProblem{all.step});
  if (all.rows() > 0) backends::run(context, device, RowwiseProblem{all});
  staging.write_back();
}

}  // namespace

FOVEAL_ENTRY(step_cache, describe, foveal::step_cache)

}  // namespace foveal
