#include "layers/absorption.hpp"

#include <algorithm>

#include "base/integer.hpp"
#include "foveal/norm_rope.hpp"
#include "runtime/memory.hpp"

namespace foveal::layers {
namespace {

// On a GPU, 4,096 of DeepSeek-V3's queries: enough that the last wave of each kernel costs little.
constexpr std::int64_t kGpuChunkBytes = std::int64_t{576} << 20;
constexpr std::int64_t kCpuChunkBytes = std::int64_t{64} << 20;

TensorView leading(const TensorView& rows, std::int64_t width) { return rows.slice(2, 0, width); }
TensorView trailing(const TensorView& rows, std::int64_t width) {
  return rows.slice(2, rows.size(2) - width, rows.size(2));
}

}  // namespace

std::int64_t chunk_size(std::int64_t queries, std::int64_t query_bytes, Device device, std::int64_t wanted,
                        std::int64_t most_queries) {
  const std::int64_t fit = (device.is_cuda() ? kGpuChunkBytes : kCpuChunkBytes) / query_bytes;
  const std::int64_t most = std::clamp<std::int64_t>(wanted > 0 ? wanted : fit, 1, most_queries);
  return ceil_div(queries, ceil_div(queries, most));
}

Absorption::Absorption(const Context& context, const MlaScoreInputs& inputs, const MlaShape& shape,
                       const MlaCoreOptions& options, std::int64_t most_queries)
    : context_(context),
      inputs_(inputs),
      shape_(shape),
      interleaved_(options.interleaved),
      q_is_rotated_(options.q_is_rotated) {
  const std::int64_t query_bytes = shape.heads * shape.row_width() * size_of(shape.dtype);
  const std::int64_t size =
      chunk_size(shape.queries, query_bytes, shape.device, options.chunk_queries, most_queries);
  queries_ = shape.scratch(context, {size, shape.heads, shape.row_width()});
}

TensorView Absorption::forward(ops::Chunk chunk, const ops::LiveFlags& live) const {
  const TensorView q = chunk.of(inputs_.q);
  const TensorView absorbed = chunk.in(queries_);
  ops::matmul_by_token(context_, live, by_head(leading(q, shape_.plain)), inputs_.k_up,
                       by_head(leading(absorbed, shape_.latent)));
  if (q_is_rotated_) {
    runtime::copy(context_, trailing(q, shape_.rotated), trailing(absorbed, shape_.rotated));
  } else {
    rotate(chunk, q, absorbed, false);
  }
  return absorbed;
}

void Absorption::backward(ops::Chunk chunk, const TensorView& dabsorbed, const TensorView& dq,
                          const std::optional<TensorView>& dk_up, const ops::LiveFlags& live) const {
  const TensorView dlatent = by_head(leading(dabsorbed, shape_.latent));
  ops::matmul_by_token(context_, live, dlatent, inputs_.k_up.transpose(1, 2),
                       by_head(leading(dq, shape_.plain)));
  rotate(chunk, dabsorbed, dq, true);
  if (dk_up) {
    ops::add_over_tokens(context_, live, by_head_transposed(leading(chunk.of(inputs_.q), shape_.plain)),
                         dlatent, *dk_up);
  }
}

void Absorption::rotate(ops::Chunk chunk, const TensorView& from, const TensorView& to, bool inverse) const {
  norm_rope_forward(context_, {.x = trailing(from, shape_.rotated), .rotation = chunk.of(inputs_.rotation)},
                    {.interleaved = interleaved_, .inverse = inverse}, trailing(to, shape_.rotated));
}

}  // namespace foveal::layers
