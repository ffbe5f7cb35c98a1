#include "backends/cpu/flash_attention.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "backends/cpu/attention.hpp"
#include "problem/offsets.hpp"
#include "runtime/memory.hpp"
#include "runtime/thread_pool.hpp"

namespace foveal::cpu {
namespace {

std::vector<TokenKeys> keys_of_tokens(const ops::FlashAttentionProblem& problem) {
  const auto& packed = problem.packed;
  builtin::SequenceWalk query_walk(ops::query_offsets(packed, problem.q.size(1)));
  builtin::SequenceWalk key_walk(ops::key_offsets(packed, problem.k.size(1)));
  std::vector<TokenKeys> tokens(problem.q.size(1));
  for (int sequence = 0; !query_walk.done(); ++sequence) {
    const builtin::TokenSpan queries = query_walk.next();
    const builtin::TokenSpan keys = key_walk.next();
    const int reached = problem.selected ? static_cast<int>(problem.selected->reach) : keys.end;
    const KeyRange bounds = {keys.begin, std::min(keys.end, keys.begin + reached)};
    for (std::int64_t token = queries.begin; token < queries.end; ++token) {
      const std::int64_t own_key = token - queries.end + keys.end;
      tokens[token] = {.range = KeyRange::clamped(own_key - problem.window_left,
                                                  own_key + problem.window_right + 1, bounds),
                       .origin = keys.begin,
                       .own_key = static_cast<int>(own_key),
                       .sequence = sequence,
                       .position = static_cast<int>(token - queries.begin),
                       .is_padding = false};
    }
  }
  return tokens;
}

Rows lse_rows(const TensorView& lse) { return Rows::of_scalars(lse.transpose(1, 2)); }

Attention attention_of(const ops::FlashAttentionProblem& problem) {
  return {.batches = problem.q.size(0),
          .heads = problem.q.size(2),
          .kv_heads = problem.k.size(2),
          .tokens = keys_of_tokens(problem),
          .indices = problem.selected ? std::optional(problem.selected->indices) : std::nullopt,
          .q = Rows(problem.q),
          .k = Rows(problem.k),
          .v = Rows(problem.v),
          .out = Rows(problem.out),
          .lse = lse_rows(problem.lse),
          .sink = data_or_null<float>(problem.sink),
          .scores = problem.scores,
          .variant = {.mask = problem.mask ? std::optional(problem.mask->cells) : std::nullopt,
                      .bias = problem.bias,
                      .score_mod = problem.score_mod,
                      .dropout = problem.dropout},
          .max_logits = data_or_null<float>(problem.max_logits)};
}

/// The keys or the values of one sequence, as a batch of one. Pages are copied together into `scratch`.
TensorView cached_rows(const Context& context, const TensorView& cache, const KeyCacheTables& tables,
                       const CachedKeys& keys, const TensorView& scratch) {
  if (tables.pages == nullptr)
    return cache.slice(0, keys.row, keys.row + 1).slice(1, keys.start, keys.start + keys.length);
  for (int done = 0; done < keys.length;) {
    const auto [index, first] = std::div(keys.start + done, tables.page_tokens);
    const int count = std::min(tables.page_tokens - first, keys.length - done);
    const TensorView page = cache.select(0, tables.page_of(tables.entry(keys.row, index)));
    runtime::copy(context, page.slice(0, first, first + count), scratch.slice(0, done, done + count));
    done += count;
  }
  return scratch.slice(0, 0, keys.length).unsqueeze(0);
}

/// Takes one sequence after another.
void attend_to_cache(const Context& context, const ops::FlashAttentionProblem& problem,
                     const KeyCacheTables& tables) {
  const auto& packed = problem.packed;
  const int sequences = static_cast<int>(packed ? packed->cu_seqlens_q.size(0) - 1 : problem.q.size(0));
  int longest = 0;
  for (int sequence = 0; tables.pages != nullptr && sequence < sequences; ++sequence)
    longest = std::max(longest, tables.keys_of(sequence).length);
  const auto scratch_for = [&](const TensorView& cache) {
    return runtime::allocate_scratch(context, {longest, cache.size(2), cache.size(3)}, cache.dtype(),
                                     cache.device());
  };
  const Tensor k = scratch_for(problem.k);
  const Tensor v = scratch_for(problem.v);
  if (packed) {  // for the tokens outside every sequence
    runtime::fill(context, problem.out, 0);
    runtime::fill(context, problem.lse, -std::numeric_limits<double>::infinity());
  }

  builtin::SequenceWalk walk(ops::query_offsets(packed, problem.q.size(1)));
  ops::FlashAttentionProblem one = problem;
  one.packed.reset();
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const builtin::TokenSpan tokens = packed ? walk.next() : builtin::SequenceWalk(walk).next();
    if (tokens.begin == tokens.end) continue;
    const auto own = [&](const TensorView& tensor, int token_axis) {
      const int batch = packed ? 0 : sequence;
      return tensor.slice(0, batch, batch + 1).slice(token_axis, tokens.begin, tokens.end);
    };
    one.q = own(problem.q, 1);
    one.out = own(problem.out, 1);
    one.lse = own(problem.lse, 2);
    one.k = cached_rows(context, problem.k, tables, tables.keys_of(sequence), k);
    one.v = cached_rows(context, problem.v, tables, tables.keys_of(sequence), v);
    Attention attention = attention_of(one);
    for (TokenKeys& token : attention.tokens) token.sequence = sequence;
    attend(context, attention);
  }
}

// The fp32 table, zero at first, in which a gradient [B,S,H,D] is summed: the gradient itself, if it is fp32.
class GradientTable {
 public:
  GradientTable(const Context& context, const TensorView& grad)
      : context_(context),
        grad_(grad),
        table_(grad.dtype() == DType::kFloat32
                   ? Tensor(grad, nullptr)
                   : runtime::allocate_scratch(context, grad.shape(), DType::kFloat32, grad.device())),
        rows_(table_) {
    for_each_row([&](RowIndex row) { rows_.clear(row); });
  }

  const Rows& rows() const { return rows_; }

  void write_back() const {
    if (grad_.dtype() == DType::kFloat32) return;
    const Rows grad_rows(grad_);
    for_each_row([&](RowIndex row) { grad_rows.store(row, rows_.floats(row)); });
  }

 private:
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    constexpr std::int64_t kTokensPerTask = 256;
    constexpr double kOperationsPerElement = 16;  // what moving it to or from memory is worth
    const std::int64_t length = grad_.size(1);
    const std::int64_t tokens = grad_.size(0) * length;
    const std::int64_t tasks = ceil_div(tokens, kTokensPerTask);
    const int workers =
        runtime::worker_count(context_, tasks, kOperationsPerElement * static_cast<double>(grad_.numel()));
    runtime::parallel_for(workers, tasks, [&](int /*worker*/, std::int64_t task) {
      for (std::int64_t i = task * kTokensPerTask; i < std::min(tokens, (task + 1) * kTokensPerTask); ++i) {
        for (RowIndex row{i / length, i % length, 0}; row.head < grad_.size(2); ++row.head) visit(row);
      }
    });
  }

  const Context& context_;
  TensorView grad_;
  Tensor table_;
  Rows rows_;
};

}  // namespace

void flash_attention_forward(const Context& context, const ops::FlashAttentionProblem& problem) {
  if (problem.cache) return attend_to_cache(context, problem, *problem.cache);
  attend(context, attention_of(problem));
}

void flash_attention_backward(const Context& context, const ops::FlashAttentionGradProblem& problem) {
  const GradientTable dk(context, problem.dk);
  const GradientTable dv(context, problem.dv);
  if (problem.dsink) runtime::fill(context, *problem.dsink, 0);
  attend_backward(context, attention_of(problem.forward),
                  {.dout = Rows(problem.dout),
                   .dlse = problem.dlse ? lse_rows(*problem.dlse) : Rows(),
                   .dq = Rows(problem.dq),
                   .dk = dk.rows(),
                   .dv = dv.rows(),
                   .dsink = data_or_null<float>(problem.dsink),
                   .score_inputs = problem.score_inputs});
  dk.write_back();
  dv.write_back();
}

}  // namespace foveal::cpu
