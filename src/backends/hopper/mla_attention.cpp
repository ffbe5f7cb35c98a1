#include <algorithm>
#include <bit>
#include <string>

#include "backends/gpu/key_tables.hpp"
#include "backends/gpu/mla_chunks.hpp"
#include "backends/hopper/operations.hpp"
#include "mla/hopper/params.hpp"
#include "runtime/memory.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::hopper {
namespace {

using namespace gpu;
using runtime::KernelSpec;

constexpr const char* kTraits = "foveal::hopper::MlaTraits";

KernelSpec arrange_kernel(const char* name) {
  return {"mla/hopper/arrange_keys.cuh", instantiate(name, Named{"threads", kMlaArrangeThreads})};
}

KernelSpec convert_kernel(bool to_fixed_point) {
  return {"mla/hopper/fixed_point.cuh",
          instantiate("foveal::hopper::mla_convert_table", Named{"to_fixed_point", to_fixed_point})};
}

/// The launch of a small kernel with a warp for each of `count` things.
runtime::LaunchShape warp_for_each(std::int64_t count) {
  return {.blocks = ceil_div<std::int64_t>(count, kMlaHelperWarps), .threads = 32 * kMlaHelperWarps};
}

TensorMap heads_map(const TensorView& heads, int query_rows) {
  return runtime::make_tensor_map(heads.unsqueeze(0), {1, 1, query_rows, kPanelColumns});
}

MlaParams forward_params(const ops::MlaAttentionProblem& problem, const Chunk& chunk,
                         int query_rows = kMlaHeads) {
  return {.q = heads_map(chunk.of(problem.q), query_rows),
          .kv_map = runtime::make_tensor_map(problem.kv.unsqueeze(0).unsqueeze(0),
                                             {1, 1, kMlaWarpKeys, kPanelColumns}),
          .kv = row_table(problem.kv),
          .out = head_rows(chunk.of(problem.out)),
          .lse = chunk.of(problem.lse).data_as<float>(),
          .sink = data_or_null<float>(problem.sink),
          .used = chunk.used,
          .ticket = chunk.counters,
          .scale = problem.scale,
          .queries = chunk.queries(),
          .heads = size(problem.q, 1),
          .head_groups = ceil_div(size(problem.q, 1), kMlaHeads),
          .is_wanted = data_or_null<int>(problem.is_wanted)};
}

/// How many queries the backward takes at once. A fixed-point unit grows with the number of queries that add
/// to a row, and so does the relative error. With these, it stays below that of rounding dKV even if all see
/// one key.
std::int64_t most_queries(const ops::MlaAttentionGradProblem& problem) {
  if (!problem.deterministic) return problem.dq.size(0);
  return problem.dq.dtype() == DType::kFloat16 ? 256 : 4096;
}

/// In fp16 each query has scales of its own, so its dKV cannot share a GEMM with another's.
int query_rows(const ops::MlaAttentionProblem& problem) {
  if (problem.q.dtype() == DType::kFloat16) return kMlaHeads;
  const auto heads = static_cast<unsigned>(size(problem.q, 1));
  return std::clamp(static_cast<int>(std::bit_ceil(heads)), kMlaHeads / kMlaMostGroupQueries, kMlaHeads);
}

std::int64_t slots_of(const ops::MlaAttentionProblem& problem) {
  return problem.keys.indices ? problem.keys.indices->size(1) : 0;
}

/// The order of the keys matters once the table and the keys no longer fit in L2 with room to spare.
bool sorts_keys(const Target& target, const ops::MlaAttentionGradProblem& problem) {
  return slots_of(problem.forward) > kMlaKeys &&
         problem.dkv.numel() * size_of(DType::kFloat32) > target.gpu->l2_bytes / 2;
}

/// CTAs need to keep in step only if the table is too large for L2.
int paced_waves(const Target& target, const ops::MlaAttentionGradProblem& problem) {
  if (problem.dkv.numel() * size_of(DType::kFloat32) <= target.gpu->l2_bytes) return 0;
  constexpr int kKeysInStep = 2048;  // for which CTAs stay together by themselves
  constexpr int kWavesOfRanges = 8;
  const auto& indices = problem.forward.keys.indices;
  return indices ? ceil_div(kKeysInStep, size(*indices, 1)) : kWavesOfRanges;
}

/// One backward call. All scratch is taken before the first result is written.
class Backward {
 public:
  Backward(const Context& context, const Target& target, const ops::MlaAttentionGradProblem& problem,
           const MlaBackwardPlan& plan)
      : context_(context),
        problem_(problem),
        device_(problem.dq.device()),
        multiprocessors_(target.gpu->multiprocessors),
        persistent_blocks_(target.persistent_blocks()),
        plan_(plan),
        group_size_(kMlaHeads / plan.query_rows),
        chunks_(context, problem, plan.most_queries,
                group_size_ > 1 ? kUnionSlotBytes * slots_of(problem.forward) + std::int64_t{sizeof(UsedKeys)}
                                : 0),
        upstream_(context, problem, chunks_.size()),
        dsink_(context, problem.dsink, chunks_.size()) {
    if (problem.deterministic) {
      bounds_ = scratch({problem.dkv.size(0), kMlaBoundBins}, DType::kInt64);
      units_ = scratch({problem.dkv.size(0)}, DType::kFloat32);
    }
    if (group_size_ > 1) {
      const std::int64_t groups = ceil_div<std::int64_t>(chunks_.size(), group_size_);
      united_ = scratch({groups, sizeof(UsedKeys)}, DType::kUInt8);
      united_lists_ = scratch({groups, group_size_ * slots_of(problem.forward)}, DType::kInt32);
      viewers_ = scratch(united_lists_.shape(), DType::kUInt8);
    }
  }

  void run() const {
    chunks_.for_each([&](const Chunk& chunk) {
      MlaBackwardParams params = params_of(chunk);
      const auto convert_table = [&](bool to_fixed_point) {
        runtime::launch(context_, device_, convert_kernel(to_fixed_point), warp_for_each(params.dkv.keys),
                        &params.dkv);
      };
      if (plan_.sorts_keys) sort_keys(chunk);
      if (group_size_ > 1) unite_keys(chunk, params.groups);
      if (plan_.bounding_pass) {
        runtime::fill(context_, bounds_, 0);
        run_pass(*plan_.bounding_pass, params, std::min(params.items, persistent_blocks_), kMlaThreads,
                 false);
        convert_table(true);
      }
      if (plan_.paced_waves > 0) params.pacing = {chunk.counters + 1, multiprocessors_, plan_.paced_waves};
      run_pass(plan_.main_pass, params, params.items, kMlaBackwardThreads, plan_.is_paired);
      if (plan_.bounding_pass) convert_table(false);
      dsink_.settle(chunk.queries());
    });
  }

 private:
  static constexpr std::int64_t kUnionSlotBytes = sizeof(int) + 1;  // a key and its viewers

  void sort_keys(const Chunk& chunk) const {
    const MlaSortParams params = {chunk.used, chunk.lists, static_cast<int>(slots_of(problem_.forward))};
    runtime::launch(context_, device_, arrange_kernel("foveal::hopper::mla_sort_keys"),
                    {chunk.queries(), kMlaArrangeThreads}, &params);
  }

  void unite_keys(const Chunk& chunk, const MlaGroups& groups) const {
    const MlaUniteParams params = {.used = chunk.used,
                                   .groups = groups,
                                   .lists = united_lists_.data_as<int>(),
                                   .queries = chunk.queries(),
                                   .united_waves = ceil_div(groups.count, multiprocessors_),
                                   .separate_waves = ceil_div(chunk.queries(), multiprocessors_)};
    runtime::launch(context_, device_, arrange_kernel("foveal::hopper::mla_unite_keys"),
                    {groups.count, kMlaArrangeThreads}, &params);
  }

  Tensor scratch(const Dims& shape, DType dtype) const {
    return runtime::allocate_scratch(context_, shape, dtype, device_);
  }

  MlaBackwardParams params_of(const Chunk& chunk) const {
    const MlaParams forward = forward_params(problem_.forward, chunk, plan_.query_rows);
    const int groups = ceil_div(chunk.queries(), group_size_);
    return {.forward = forward,
            .dout = heads_map(upstream_.prepare(chunk), plan_.query_rows),
            .dq = head_rows(chunk.of(problem_.dq)),
            .dkv = {.sums = problem_.dkv.data_as<float>(),
                    .bounds = bounds_.data_as<u64>(),
                    .units = units_.data_as<float>(),
                    .keys = static_cast<int>(problem_.dkv.size(0)),
                    .channels = static_cast<int>(problem_.dkv.size(1))},
            .dlse = data_or_null<float>(chunk.of(problem_.dlse)),
            .dsink = dsink_.data(),
            .dsink_stride = dsink_.stride(),
            .scales = upstream_.scales(),
            .groups = {.united = united_.data_as<UsedKeys>(),
                       .viewers = viewers_.data_as<unsigned char>(),
                       .slots = group_size_ * slots_of(problem_.forward),
                       .count = groups,
                       .rows_log2 = std::countr_zero(static_cast<unsigned>(plan_.query_rows))},
            .items = groups * group_size_ * forward.head_groups};
  }

  void run_pass(const KernelSpec& kernel, const MlaBackwardParams& params, int blocks, int threads,
                bool is_paired) const {
    runtime::launch(context_, device_, kernel,
                    {.blocks = blocks,
                     .threads = threads,
                     .shared_bytes = kMaxSharedBytes,
                     .cluster_blocks = is_paired ? 2 : 1},
                    &params);
  }

  const Context& context_;
  const ops::MlaAttentionGradProblem& problem_;
  Device device_;
  int multiprocessors_;
  int persistent_blocks_;
  const MlaBackwardPlan& plan_;
  int group_size_;
  Chunks chunks_;
  Upstream upstream_;
  SinkShares dsink_;
  Tensor bounds_;
  Tensor units_;
  Tensor united_;
  Tensor united_lists_;
  Tensor viewers_;
};

}  // namespace

KernelSpec plan_mla_forward(const Target& /*target*/, const ops::MlaAttentionProblem& problem) {
  return {"mla/hopper/forward.cuh", instantiate("foveal::hopper::mla_forward", mla_traits(kTraits, problem),
                                                Named{"max_logits", problem.max_logits.has_value()},
                                                Named{"records", problem.records.has_value()})};
}

void mla_forward(const Context& context, const Target& target, const ops::MlaAttentionProblem& problem,
                 const KernelSpec& kernel) {
  Chunks(context, problem).for_each([&](const Chunk& chunk) {
    MlaForwardParams params{forward_params(problem, chunk), data_or_null<float>(problem.max_logits)};
    if (problem.records)
      params.records = {chunk.of(*problem.records).data_as<MlaRecord>(), size(*problem.records, 2)};
    runtime::launch(
        context, target.device, kernel,
        {.blocks = std::min(chunk.queries() * params.common.head_groups, target.persistent_blocks()),
         .threads = kMlaThreads,
         .shared_bytes = kMaxSharedBytes},
        &params);
  });
}

MlaBackwardPlan plan_mla_backward(const Target& target, const ops::MlaAttentionGradProblem& problem) {
  const ops::MlaAttentionProblem& inputs = problem.forward;
  const bool is_paired = ceil_div(size(inputs.q, 1), kMlaHeads) % 2 == 0;
  const int rows = query_rows(inputs);
  const bool is_grouped = rows < kMlaHeads;
  const std::string kind = is_grouped ? "kGroups" : is_paired ? "kPairedHeads" : "kHeads";
  const std::string traits = mla_traits(kTraits, inputs);
  MlaBackwardPlan plan = {
      .main_pass = {"mla/hopper/backward.cuh",
                    instantiate("foveal::hopper::mla_backward", traits, "foveal::hopper::MlaRows::" + kind,
                                Named{"fixed_point", problem.deterministic})},
      .is_paired = is_paired,
      .query_rows = rows,
      .sorts_keys = sorts_keys(target, problem),
      .most_queries = most_queries(problem),
      .paced_waves = paced_waves(target, problem)};
  if (problem.deterministic) {
    plan.bounding_pass = {"mla/hopper/bound.cuh",
                          instantiate("foveal::hopper::mla_bound", traits, Named{"grouped", is_grouped})};
  }
  return plan;
}

void mla_backward(const Context& context, const Target& target, const ops::MlaAttentionGradProblem& problem,
                  const MlaBackwardPlan& plan) {
  Backward(context, target, problem, plan).run();
}

}  // namespace foveal::hopper
