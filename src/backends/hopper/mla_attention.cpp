#include <algorithm>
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

KernelSpec backward_kernel(const ops::MlaAttentionProblem& problem, const std::string& pass, bool paired) {
  return {"mla/hopper/backward.cuh",
          instantiate("foveal::hopper::mla_backward", mla_traits(kTraits, problem),
                      "foveal::hopper::MlaPass::" + pass, Named{"paired", paired})};
}

KernelSpec convert_kernel(bool to_fixed_point) {
  return {"mla/hopper/fixed_point.cuh",
          instantiate("foveal::hopper::mla_convert_table", Named{"to_fixed_point", to_fixed_point})};
}

/// The launch of a small kernel with a warp for each of `count` things.
runtime::LaunchShape warp_for_each(std::int64_t count) {
  return {.blocks = ceil_div<std::int64_t>(count, kMlaHelperWarps), .threads = 32 * kMlaHelperWarps};
}

TensorMap heads_map(const TensorView& heads) {
  return runtime::make_tensor_map(heads.unsqueeze(0), {1, 1, kMlaHeads, kPanelColumns});
}

MlaParams forward_params(const ops::MlaAttentionProblem& problem, const Chunk& chunk) {
  return {.q = heads_map(chunk.of(problem.q)),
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
  return problem.dq.dtype() == DType::kFloat16 ? 512 : 4096;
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
        plan_(plan),
        chunks_(context, problem, plan.most_queries),
        upstream_(context, problem, chunks_.size()),
        dsink_(context, problem.dsink, chunks_.size()) {
    if (problem.deterministic) {
      bounds_ = scratch({problem.dkv.size(0), kMlaBoundBins}, DType::kInt64);
      units_ = scratch({problem.dkv.size(0)}, DType::kFloat32);
    }
  }

  void run() const {
    chunks_.for_each([&](const Chunk& chunk) {
      MlaBackwardParams params = params_of(chunk);
      const auto convert_table = [&](bool to_fixed_point) {
        runtime::launch(context_, device_, convert_kernel(to_fixed_point), warp_for_each(params.dkv.keys),
                        &params.dkv);
      };
      if (plan_.bounding_pass) {
        runtime::fill(context_, bounds_, 0);
        run_pass(*plan_.bounding_pass, params, /*is_paired=*/false);
        convert_table(true);
      }
      if (plan_.paced_waves > 0) params.pacing = {chunk.counters, multiprocessors_, plan_.paced_waves};
      run_pass(plan_.main_pass, params, plan_.is_paired);
      if (plan_.bounding_pass) convert_table(false);
      dsink_.settle(chunk.queries());
    });
  }

 private:
  Tensor scratch(const Dims& shape, DType dtype) const {
    return runtime::allocate_scratch(context_, shape, dtype, device_);
  }

  MlaBackwardParams params_of(const Chunk& chunk) const {
    return {.forward = forward_params(problem_.forward, chunk),
            .dout = heads_map(upstream_.prepare(chunk)),
            .dq = head_rows(chunk.of(problem_.dq)),
            .dkv = {.sums = problem_.dkv.data_as<float>(),
                    .bounds = bounds_.data_as<u64>(),
                    .units = units_.data_as<float>(),
                    .keys = static_cast<int>(problem_.dkv.size(0)),
                    .channels = static_cast<int>(problem_.dkv.size(1))},
            .dlse = data_or_null<float>(chunk.of(problem_.dlse)),
            .dsink = dsink_.data(),
            .dsink_stride = dsink_.stride(),
            .scales = upstream_.scales()};
  }

  void run_pass(const KernelSpec& kernel, const MlaBackwardParams& params, bool is_paired) const {
    runtime::launch(context_, device_, kernel,
                    {.blocks = std::int64_t{params.forward.queries} * params.forward.head_groups,
                     .threads = kMlaThreads,
                     .shared_bytes = kMaxSharedBytes,
                     .cluster_blocks = is_paired ? 2 : 1},
                    &params);
  }

  const Context& context_;
  const ops::MlaAttentionGradProblem& problem_;
  Device device_;
  int multiprocessors_;
  const MlaBackwardPlan& plan_;
  Chunks chunks_;
  Upstream upstream_;
  SinkShares dsink_;
  Tensor bounds_;
  Tensor units_;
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
  MlaBackwardPlan plan = {.main_pass = backward_kernel(
                              inputs, problem.deterministic ? "kAddFixedPoint" : "kAddFloats", is_paired),
                          .is_paired = is_paired,
                          .most_queries = most_queries(problem),
                          .paced_waves = paced_waves(target, problem)};
  if (problem.deterministic) plan.bounding_pass = backward_kernel(inputs, "kBound", /*paired=*/false);
  return plan;
}

void mla_backward(const Context& context, const Target& target, const ops::MlaAttentionGradProblem& problem,
                  const MlaBackwardPlan& plan) {
  Backward(context, target, problem, plan).run();
}

}  // namespace foveal::hopper
