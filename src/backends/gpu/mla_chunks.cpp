#include "backends/gpu/mla_chunks.hpp"

#include <algorithm>
#include <string>

#include "backends/gpu/key_tables.hpp"
#include "backends/gpu/launch.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

runtime::KernelSpec list_kernel(bool has_indices) {
  return {"mla/list_keys.cuh", instantiate("foveal::list_keys", Named{"has_indices", has_indices})};
}

runtime::KernelSpec range_kernel(const char* name) {
  return {"mla/range.cuh", instantiate(name, DType::kFloat16)};
}
runtime::KernelSpec value_norms_kernel() { return range_kernel("foveal::mla_value_norms"); }
runtime::KernelSpec scale_upstream_kernel() { return range_kernel("foveal::mla_scale_upstream"); }

bool is_scaled(DType dtype) { return dtype == DType::kFloat16; }

/// What `Upstream` takes for each query.
std::int64_t upstream_bytes(const TensorView& dout) {
  if (!is_scaled(dout.dtype())) return 0;
  return dout.size(1) * dout.size(2) * size_of(dout.dtype()) + std::int64_t{sizeof(GradScales)};
}

}  // namespace

Chunks::Chunks(const Context& context, const ops::MlaAttentionGradProblem& problem, std::int64_t most_queries,
               std::int64_t own_query_bytes)
    : Chunks(context, problem.forward, upstream_bytes(problem.dout) + own_query_bytes,
             std::min(most_queries, problem.dout.size(0))) {}

Chunks::Chunks(const Context& context, const ops::MlaAttentionProblem& problem, std::int64_t more_query_bytes,
               std::int64_t most_queries)
    : context_(context), problem_(problem) {
  constexpr std::int64_t kScratchBytes = std::int64_t{256} << 20;
  const std::int64_t slots = problem.keys.indices ? problem.keys.indices->size(1) : 0;
  // The heads stand for the shares of dsink; they also keep a chunk's work items within 32 bits.
  const std::int64_t query_bytes =
      std::int64_t{sizeof(UsedKeys)} + 4 * (slots + problem.q.size(1)) + more_query_bytes;
  size_ = std::clamp<std::int64_t>(kScratchBytes / query_bytes, 1, most_queries);
  static_assert(kListCounters * sizeof(int) <= sizeof(UsedKeys));
  const Device device = problem.q.device();
  used_ = runtime::allocate_scratch(context, {size_ + 1, sizeof(UsedKeys)}, DType::kUInt8, device);
  if (slots > 0) compacted_ = runtime::allocate_scratch(context, {size_, slots}, DType::kInt32, device);
}

void Chunks::for_each(const std::function<void(const Chunk&)>& visit) const {
  for (const ops::Chunk& queries : ops::chunks(problem_.q.size(0), size_)) {
    const Chunk chunk = {queries, used_.data_as<UsedKeys>(), compacted_.data_as<int>(),
                         used_.select(0, size_).data_as<int>()};
    const ListKeysParams list = {.visible = visible_keys(problem_.keys, problem_.kv.size(0), chunk.begin),
                                 .used = chunk.used,
                                 .compacted = chunk.lists,
                                 .counters = chunk.counters,
                                 .queries = chunk.queries()};
    runtime::launch(context_, problem_.q.device(), list_kernel(problem_.keys.indices.has_value()),
                    {ceil_div(chunk.queries(), kListWarps), 32 * kListWarps}, &list);
    visit(chunk);
  }
}

Upstream::Upstream(const Context& context, const ops::MlaAttentionGradProblem& problem,
                   std::int64_t chunk_queries)
    : context_(context), problem_(problem) {
  const TensorView& dout = problem.dout;
  if (!is_scaled(dout.dtype())) return;
  value_norms_ = runtime::allocate_scratch(context, {problem.dkv.size(0)}, DType::kFloat32, dout.device());
  dout_ = runtime::allocate_scratch(context, {chunk_queries, dout.size(1), dout.size(2)}, dout.dtype(),
                                    dout.device());
  scales_ =
      runtime::allocate_scratch(context, {chunk_queries, sizeof(GradScales)}, DType::kUInt8, dout.device());
}

TensorView Upstream::prepare(const Chunk& chunk) const {
  const TensorView dout = chunk.of(problem_.dout);
  if (!is_scaled(dout.dtype())) return dout;
  const ops::MlaAttentionProblem& inputs = problem_.forward;
  if (chunk.begin == 0) {
    const ValueNormsParams norms = {row_table(inputs.kv.slice(1, 0, dout.size(2))),
                                    value_norms_.data_as<float>()};
    runtime::launch(context_, dout.device(), value_norms_kernel(),
                    {ceil_div(norms.values.rows, kRangeWarps), 32 * kRangeWarps}, &norms);
  }
  const ScaleUpstreamParams params = {.q = head_rows(chunk.of(inputs.q)),
                                      .out = head_rows(chunk.of(inputs.out)),
                                      .dout = head_rows(dout),
                                      .dlse = data_or_null<float>(chunk.of(problem_.dlse)),
                                      .used = chunk.used,
                                      .value_norms = value_norms_.data_as<float>(),
                                      .scaled_dout = head_rows(dout_),
                                      .scales = scales_.data_as<GradScales>(),
                                      .softmax_scale = inputs.scale,
                                      .heads = size(dout, 1),
                                      .key_dim = size(inputs.q, 2),
                                      .value_dim = size(dout, 2)};
  runtime::launch(context_, dout.device(), scale_upstream_kernel(), {chunk.queries(), 32 * kRangeWarps},
                  &params);
  return chunk.in(dout_);
}

SinkShares::SinkShares(const Context& context, const std::optional<TensorView>& dsink, std::int64_t queries)
    : context_(context), dsink_(dsink) {
  if (!dsink) return;
  shares_ =
      runtime::allocate_scratch(context, {dsink->size(0), 1 + queries}, DType::kFloat32, dsink->device());
}

void SinkShares::settle(std::int64_t queries) const {
  if (!dsink_) return;
  runtime::copy(context_, *dsink_, shares_.select(1, 0));
  runtime::sum_last_axis(context_, shares_.slice(1, 0, 1 + queries), *dsink_);
}

}  // namespace foveal::gpu
