#include "backends/cpu/sparse_attention.hpp"

#include <utility>

#include "backends/cpu/attention.hpp"

namespace foveal::cpu {
namespace {

Rows head_rows(const TensorView& tensor) { return Rows(tensor.unsqueeze(0)); }
Rows lse_rows(const TensorView& lse) { return Rows::of_scalars(lse.unsqueeze(0)); }

Attention attention_of(const ops::SparseAttentionProblem& problem) {
  std::vector<TokenKeys> tokens(problem.q.size(0));
  for (std::int64_t token = 0; token < problem.q.size(0); ++token) {
    const KeyRange range = range_of(problem.ranges, token, problem.k.size(0));
    tokens[token] = {.range = range, .origin = range.begin, .is_padding = false};
  }
  return {.heads = problem.q.size(1),
          .kv_heads = problem.k.size(1),
          .tokens = std::move(tokens),
          .indices = problem.indices,
          .block_size = problem.block_size,
          .q = head_rows(problem.q),
          .k = head_rows(problem.k),
          .v = head_rows(problem.v),
          .out = head_rows(problem.out),
          .lse = lse_rows(problem.lse),
          .sink = data_or_null<float>(problem.sink),
          .scores = ops::ScoreFunction(problem.scale)};
}

}  // namespace

void sparse_attention_forward(const Context& context, const ops::SparseAttentionProblem& problem) {
  attend(context, attention_of(problem));
}

void sparse_attention_backward(const Context& context, const ops::SparseAttentionGradProblem& problem) {
  attend_backward(context, attention_of(problem.forward),
                  {.dout = head_rows(problem.dout),
                   .dlse = problem.dlse ? lse_rows(*problem.dlse) : Rows(),
                   .dq = head_rows(problem.dq),
                   .dk = head_rows(problem.dk),
                   .dv = head_rows(problem.dv),
                   .dsink = data_or_null<float>(problem.dsink)});
}

}  // namespace foveal::cpu
