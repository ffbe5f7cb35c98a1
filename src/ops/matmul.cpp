#include "foveal/matmul.hpp"

#include <optional>

#include "backends/registry.hpp"
#include "ops/fields.hpp"
#include "ops/layout.hpp"
#include "ops/matmul.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

void describe(ops::Fields& fields, TensorView& a, TensorView& b, TensorView& c, Write& write) {
  using ops::Axes;
  const bool batched = a.rank() == 3;
  fields.read("a", a, batched ? Axes("[B,M,K]") : Axes("[M,K] or [B,M,K]"), ops::kValue);
  fields.read("b", b, batched ? Axes("[B,K,N]") : Axes("[K,N]"), ops::like("a"));
  fields.write("out", c, batched ? Axes("[B,M,N]") : Axes("[M,N]"),
               c.dtype() == DType::kFloat32 ? ops::kFloat32 : ops::like("a"));
  fields.option("add", write);
}

TensorView as_batch(const TensorView& matrices) {
  return matrices.rank() == 3 ? matrices : matrices.unsqueeze(0);
}

TensorView transposed(const TensorView& matrices) { return matrices.transpose(1, 2); }

// The same matrices, if they can be a Factor as they lie. The stride of an axis of size 1 can be anything.
std::optional<TensorView> row_major(const TensorView& matrices) {
  const Dims& shape = matrices.shape();
  const Dims strides{shape[0] == 1 ? 0 : matrices.stride(0), shape[1] == 1 ? shape[2] : matrices.stride(1),
                     shape[2] == 1 ? 1 : matrices.stride(2)};
  if (strides[0] < 0 || strides[1] < shape[2] || strides[2] != 1) return std::nullopt;
  return TensorView(matrices.data(), matrices.dtype(), matrices.device(), shape, strides);
}

ops::Factor stage_factor(ops::Staging& staging, const TensorView& matrices) {
  if (const auto stored = row_major(matrices)) return {*stored, false};
  if (const auto stored = row_major(transposed(matrices))) return {*stored, true};
  return {staging.contiguous(matrices, matrices.dtype()), false};
}

TensorView stage_product(ops::Staging& staging, const TensorView& c, Write write) {
  if (const auto stored = row_major(c)) return *stored;
  return write == Write::kAdd ? staging.contiguous_update(c, c.dtype())
                              : staging.contiguous_result(c, c.dtype());
}

void multiply(const Context& context, const TensorView& a, const TensorView& b, const TensorView& c,
              Write write, const std::optional<ops::LiveTiles>& live) {
  ops::Staging staging(context);
  backends::run(context, c.device(),
                ops::MatmulProblem{stage_factor(staging, a), stage_factor(staging, b),
                                   stage_product(staging, c, write), write, live});
  staging.write_back();
}

void check_and_multiply(const Context& context, const TensorView& a, const TensorView& b, const TensorView& c,
                        Write write, const ops::LiveFlags& flags, ops::TokenAxis tokens) {
  if (!ops::check(context, describe, a, b, c, write)) return;

  std::optional<ops::LiveTiles> live;
  if (flags) live = {*flags, tokens};
  if (a.numel() == 0 || b.numel() == 0) {
    if (write == Write::kOverwrite) runtime::fill(context, c, 0);
  } else if (row_major(as_batch(c))) {
    multiply(context, as_batch(a), as_batch(b), as_batch(c), write, live);
  } else {
    multiply(context, transposed(as_batch(b)), transposed(as_batch(a)), transposed(as_batch(c)), write,
             tokens == ops::TokenAxis::kDepth ? live : std::nullopt);
  }
}

}  // namespace

void matmul(const Context& context, const TensorView& a, const TensorView& b, const TensorView& c,
            Write write) {
  ops::matmul_by_token(context, std::nullopt, a, b, c, write);
}

void ops::matmul_by_token(const Context& context, const LiveFlags& live, const TensorView& a,
                          const TensorView& b, const TensorView& c, Write write) {
  check_and_multiply(context, a, b, c, write, live, TokenAxis::kRows);
}

void ops::add_over_tokens(const Context& context, const LiveFlags& live, const TensorView& a,
                          const TensorView& b, const TensorView& c) {
  check_and_multiply(context, a, b, c, Write::kAdd, live, TokenAxis::kDepth);
}

FOVEAL_ENTRY(matmul, describe, foveal::matmul)

}  // namespace foveal
