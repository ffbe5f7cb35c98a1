#include "ops/keyless_rows.hpp"

#include <array>
#include <limits>

#include "builtin/keyless_params.hpp"
#include "problem/offsets.hpp"
#include "runtime/memory.hpp"
#include "runtime/memory_back_ends.hpp"

namespace foveal::ops {
namespace {

builtin::KeylessParams params_of(const TensorView& lse, const std::optional<PackedSequences>& packed,
                                 const TensorView& sink) {
  return {.lse = lse.data_as<float>(),
          .batches = lse.size(0),
          .heads = lse.size(1),
          .batch_stride = lse.stride(0),
          .head_stride = lse.stride(1),
          .token_stride = lse.stride(2),
          .offsets = query_offsets(packed, lse.size(2)),
          .sink = sink.data_as<char>(),
          .sink_stride_bytes = sink.stride(0) * size_of(sink.dtype()),
          .sink_type = static_cast<builtin::Element>(sink.dtype())};
}

// `axes` are those of the batch, the head, the token and the channel, or -1 where it has none.
builtin::HeadRows rows_of(const TensorView& tensor, const std::array<int, 4>& axes) {
  builtin::HeadRows rows{.data = tensor.data_as<char>(),
                         .stride_bytes = {},
                         .type = static_cast<builtin::Element>(tensor.dtype())};
  for (int i = 0; i < 4; ++i) {
    if (axes[i] >= 0) rows.stride_bytes[i] = tensor.stride(axes[i]) * size_of(tensor.dtype());
  }
  return rows;
}

void add_to_dsink(const Context& context, Device device, const builtin::KeylessParams& params) {
  if (device.is_cuda()) {
    runtime::launch_builtin(context, device, "foveal_keyless_dsink", params.heads, &params);
  } else {
    for (i64 head = 0; head < params.heads; ++head) params.add_to_sink(head, params.sum_rows(head, 0, 1));
  }
}

}  // namespace

void write_keyless_lse(const Context& context, const std::optional<TensorView>& sink,
                       const std::optional<PackedSequences>& packed, const TensorView& lse) {
  if (!sink || packed) runtime::fill(context, lse, -std::numeric_limits<double>::infinity());
  if (!sink || lse.numel() == 0) return;
  const builtin::KeylessParams params = params_of(lse, packed, *sink);
  if (lse.device().is_cuda()) {
    runtime::launch_builtin(context, lse.device(), "foveal_keyless_lse", params.heads, &params);
  } else {
    for (i64 head = 0; head < params.heads; ++head) params.spread_sink(head, 0, 1);
  }
}

void add_keyless_dsink(const Context& context, const TensorView& dlse,
                       const std::optional<PackedSequences>& packed, const TensorView& dsink) {
  if (dlse.numel() != 0) add_to_dsink(context, dlse.device(), params_of(dlse, packed, dsink));
}

void add_merged_dsink(const Context& context, const TensorView& sink, const FlashAttentionOutputs& results,
                      const FlashAttentionOutputGrads& grads, const std::optional<PackedSequences>& packed,
                      const TensorView& dsink) {
  if (results.lse.numel() == 0) return;
  builtin::KeylessParams params = params_of(grads.dlse.value_or(results.lse), packed, dsink);
  if (!grads.dlse) params.lse = nullptr;
  params.merged = {.sink = rows_of(sink, {-1, 0, -1, -1}),
                   .lse = rows_of(results.lse, {0, 1, 2, -1}),
                   .out = rows_of(results.out, {0, 2, 1, 3}),
                   .dout = rows_of(grads.dout, {0, 2, 1, 3}),
                   .width = results.out.size(3)};
  add_to_dsink(context, dsink.device(), params);
}

}  // namespace foveal::ops
