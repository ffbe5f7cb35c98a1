#include "cuda/mla_attention.hpp"

#include <algorithm>
#include <string>

#include "cuda/kernel_names.hpp"
#include "cuda/key_tables.hpp"
#include "cuda/mla_backends.hpp"
#include "runtime/memory.hpp"

namespace foveal::cuda {
namespace {

const MlaBackend& mla_of(Backend backend) { return backend == Backend::kHopper ? kHopperMla : kPortableMla; }

runtime::KernelSpec list_kernel(bool has_indices) {
  return {"common/list_keys.cuh", instantiate("foveal::list_keys", has_indices)};
}

}  // namespace

Chunks::Chunks(const Context& context, const ops::MlaAttentionProblem& problem)
    : context_(context), problem_(problem) {
  constexpr std::int64_t kScratchBytes = std::int64_t{256} << 20;
  const std::int64_t slots = problem.keys.indices ? problem.keys.indices->size(1) : 0;
  // The heads stand for the shares of dsink; they also keep a chunk's work items within 32 bits.
  const std::int64_t query_bytes = std::int64_t{sizeof(UsedKeys)} + 4 * (slots + problem.q.size(1));
  size_ = std::clamp<std::int64_t>(kScratchBytes / query_bytes, 1, problem.q.size(0));
  const Device device = problem.q.device();
  used_ = runtime::allocate_scratch(context, {size_, sizeof(UsedKeys)}, DType::kUInt8, device);
  if (slots > 0) compacted_ = runtime::allocate_scratch(context, {size_, slots}, DType::kInt32, device);
}

void Chunks::for_each(const std::function<void(const Chunk&)>& visit) const {
  for (const ops::Chunk& queries : ops::chunks(problem_.q.size(0), size_)) {
    const Chunk chunk = {queries, used_.data_as<UsedKeys>()};
    const ListKeysParams list = {.visible = visible_keys(problem_.keys, problem_.kv.size(0), chunk.begin),
                                 .used = used_.data_as<UsedKeys>(),
                                 .compacted = compacted_.data_as<int>(),
                                 .queries = chunk.queries()};
    runtime::launch(context_, problem_.q.device(), list_kernel(problem_.keys.indices.has_value()),
                    {ceil_div(chunk.queries(), kListWarps), 32 * kListWarps}, &list);
    visit(chunk);
  }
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

void check_mla_attention_widths(std::int64_t key_dim, std::int64_t value_dim) {
  if (key_dim < 8 || key_dim > 576 || key_dim % 8 != 0) {
    throw ValueError("on a GPU, the last size of q and kv must be a multiple of 8 from 8 to 576, not " +
                     std::to_string(key_dim));
  }
  if (value_dim < 8 || value_dim > 512 || value_dim > key_dim || value_dim % 8 != 0) {
    throw ValueError("on a GPU, v_dim must be a multiple of 8 from 8 to 512 and at most kv's width, not " +
                     std::to_string(value_dim));
  }
}

void mla_attention_forward(const Context& context, const ops::MlaAttentionProblem& problem) {
  const Gpu gpu(problem.q.device());
  mla_of(gpu.backend).forward(context, gpu, problem);
}

void mla_attention_backward(const Context& context, const ops::MlaAttentionGradProblem& problem) {
  const Gpu gpu(problem.dq.device());
  mla_of(gpu.backend).backward(context, gpu, problem);
}

std::vector<runtime::KernelSpec> mla_attention_kernels(Backend backend, DType dtype, int key_dim,
                                                       int value_dim) {
  std::vector<runtime::KernelSpec> kernels = mla_of(backend).kernels({dtype, key_dim, value_dim});
  kernels.insert(kernels.end(), {list_kernel(false), list_kernel(true)});
  return kernels;
}

}  // namespace foveal::cuda
