#include "backends/registry.hpp"

#include <functional>
#include <string>
#include <vector>

#include "backends/cpu/flash_attention.hpp"
#include "backends/cpu/indexer.hpp"
#include "backends/cpu/mask.hpp"
#include "backends/cpu/matmul.hpp"
#include "backends/cpu/mla_attention.hpp"
#include "backends/cpu/rowwise.hpp"
#include "backends/cpu/sparse_attention.hpp"
#include "backends/cudnn/flash_attention.hpp"
#include "backends/gpu/flash_decode.hpp"
#include "backends/gpu/mask.hpp"
#include "backends/gpu/matmul.hpp"
#include "backends/gpu/rowwise.hpp"
#include "backends/gpu/sparse_attention.hpp"
#include "backends/hopper/operations.hpp"
#include "backends/hopper/sparse_attention.hpp"
#include "backends/portable/operations.hpp"
#include "problem/rowwise.hpp"
#include "runtime/log.hpp"

namespace foveal::backends {
namespace {

template <class Problem>
struct Implementation {
  /// `run` takes the context, the target, the problem and what `plan` made of the last two.
  template <class Supports, class Plan, class Run>
  Implementation(const char* backend, Supports supports, Plan plan, Run run)
      : backend(backend),
        supports(supports),
        run([=](const Context& context, const Target& target, const Problem& problem) {
          run(context, target, problem, plan(target, problem));
        }) {}

  /// One that has no choices to make.
  template <class Supports>
  Implementation(const char* backend, Supports supports, void (*run)(const Context&, const Problem&))
      : backend(backend),
        supports(supports),
        run([=](const Context& context, const Target&, const Problem& problem) { run(context, problem); }) {}

  const char* backend;
  std::function<bool(const Target&, const Problem&)> supports;
  std::function<void(const Context&, const Target&, const Problem&)> run;
};

template <class Problem>
struct Operation {
  const char* name;
  std::vector<Implementation<Problem>> implementations;
};

constexpr auto kOnHopper = [](const Target& target, const auto&) { return target.family == "hopper"; };
constexpr auto kOnGpu = [](const Target& target, const auto&) { return target.gpu != nullptr; };
constexpr auto kOnCpu = [](const Target& target, const auto&) { return target.gpu == nullptr; };

/// For the portable kernels of an operation that cuDNN does not have.
auto on_gpu_with_notice(const char* what) {
  return [what](const Target& target, const auto&) {
    cudnn::give_notice(target, what);
    return target.gpu != nullptr;
  };
}

template <class Problem>
Operation<Problem> operation();

template <>
Operation<ops::FlashAttentionProblem> operation() {
  // The same tiles of keys give the same bits.
  const auto plan_decode = [](const Target& target, const ops::FlashAttentionProblem& problem) {
    cudnn::give_notice_of_decoding(target, problem);
    return gpu::plan_decode(target, problem,
                            kOnHopper(target, problem)
                                ? hopper::plan_flash_forward(target, problem).tile_keys
                                : portable::plan_flash_forward(target, problem).tile_keys);
  };
  return {"flash_attention_forward",
          {{"decode", gpu::suits_decode, plan_decode, gpu::flash_decode},
           {"cudnn", cudnn::takes_forward, cudnn::flash_forward},
           {"hopper", kOnHopper, hopper::plan_flash_forward, gpu::flash_forward<TensorMap>},
           {"portable", kOnGpu, portable::plan_flash_forward, gpu::flash_forward<HeadTensor>},
           {"cpu", kOnCpu, cpu::flash_attention_forward}}};
}

template <>
Operation<ops::FlashAttentionGradProblem> operation() {
  return {"flash_attention_backward",
          {{"cudnn", cudnn::takes_backward, cudnn::flash_backward},
           {"hopper", kOnHopper, hopper::plan_flash_backward, gpu::flash_backward<TensorMap>},
           {"portable", kOnGpu, portable::plan_flash_backward, gpu::flash_backward<HeadTensor>},
           {"cpu", kOnCpu, cpu::flash_attention_backward}}};
}

template <>
Operation<ops::MlaAttentionProblem> operation() {
  return {"mla_attention_forward",
          {{"hopper", kOnHopper, hopper::plan_mla_forward, hopper::mla_forward},
           {"portable", on_gpu_with_notice("latent attention"), portable::plan_mla_forward,
            portable::mla_forward},
           {"cpu", kOnCpu, cpu::mla_attention_forward}}};
}

template <>
Operation<ops::MlaAttentionGradProblem> operation() {
  return {"mla_attention_backward",
          {{"hopper", kOnHopper, hopper::plan_mla_backward, hopper::mla_backward},
           {"portable", kOnGpu, portable::plan_mla_backward, portable::mla_backward},
           {"cpu", kOnCpu, cpu::mla_attention_backward}}};
}

void attend_and_score_again(const Context& context, const ops::MlaTargetProblem& problem) {
  const ops::MlaAttentionProblem& attention = problem.attention;
  const Device device = attention.q.device();
  run(context, device, attention);
  run(context, device,
      ops::IndexerTargetProblem{attention.q, attention.kv, attention.lse, attention.keys, attention.scale,
                                problem.head_sum});
}

template <>
Operation<ops::MlaTargetProblem> operation() {
  return {"mla_attention_with_target",
          {{"hopper", kOnHopper, hopper::plan_mla_target, hopper::mla_target},
           {"portable", kOnGpu, attend_and_score_again},
           {"cpu", kOnCpu, attend_and_score_again}}};
}

template <>
Operation<ops::SparseAttentionProblem> operation() {
  return {"sparse_attention_forward",
          {{"hopper", hopper::takes_sparse_forward, hopper::plan_sparse_forward, hopper::sparse_forward},
           {"portable", kOnGpu, gpu::plan_sparse_forward, gpu::sparse_forward},
           {"cpu", kOnCpu, cpu::sparse_attention_forward}}};
}

template <>
Operation<ops::SparseAttentionGradProblem> operation() {
  return {"sparse_attention_backward",
          {{"hopper", hopper::takes_sparse_backward, hopper::plan_sparse_backward, hopper::sparse_backward},
           {"portable", kOnGpu, gpu::plan_sparse_backward, gpu::sparse_backward},
           {"cpu", kOnCpu, cpu::sparse_attention_backward}}};
}

template <>
Operation<ops::IndexerTopkProblem> operation() {
  return {"indexer_topk",
          {{"hopper", kOnHopper, hopper::plan_head_sum, gpu::indexer_topk},
           {"portable", on_gpu_with_notice("the indexer"), portable::plan_head_sum, gpu::indexer_topk},
           {"cpu", kOnCpu, cpu::indexer_topk}}};
}

template <>
Operation<ops::IndexerBlockTopkProblem> operation() {
  return {"indexer_block_topk",
          {{"hopper", kOnHopper, hopper::plan_head_sum, gpu::indexer_block_topk},
           {"portable", kOnGpu, portable::plan_head_sum, gpu::indexer_block_topk},
           {"cpu", kOnCpu, cpu::indexer_block_topk}}};
}

template <>
Operation<ops::IndexerTargetProblem> operation() {
  return {"indexer_target",
          {{"hopper", kOnHopper, hopper::plan_head_sum, gpu::indexer_target},
           {"portable", kOnGpu, portable::plan_head_sum, gpu::indexer_target},
           {"cpu", kOnCpu, cpu::indexer_target}}};
}

template <>
Operation<ops::ExpandedTargetProblem> operation() {
  return {"expanded_target", {{"hopper", kOnHopper, hopper::plan_expanded_target, hopper::expanded_target}}};
}

template <>
Operation<ops::IndexerLossProblem> operation() {
  return {"indexer_loss_forward",
          {{"hopper", kOnHopper, hopper::plan_head_sum, gpu::indexer_loss_forward},
           {"portable", kOnGpu, portable::plan_head_sum, gpu::indexer_loss_forward},
           {"cpu", kOnCpu, cpu::indexer_loss_forward}}};
}

template <>
Operation<ops::IndexerLossGradProblem> operation() {
  return {"indexer_loss_backward",
          {{"hopper", kOnHopper, hopper::plan_indexer_backward, gpu::indexer_loss_backward},
           {"portable", kOnGpu, portable::plan_indexer_backward, gpu::indexer_loss_backward},
           {"cpu", kOnCpu, cpu::indexer_loss_backward}}};
}

template <>
Operation<ops::MatmulProblem> operation() {
  return {"matmul",
          {{"hopper", hopper::skips_tiles, hopper::plan_live_matmul, hopper::live_matmul},
           {"cublas", kOnGpu, gpu::matmul},
           {"cpu", kOnCpu, cpu::matmul}}};
}

/// The kernels of `kernels/mask` serve every GPU.
template <class Problem>
Operation<Problem> mask_step(const char* name, void (*on_cpu)(const Context&, const Problem&)) {
  const auto plan = [](const Target&, const Problem& problem) { return gpu::mask_launches(problem); };
  const auto launch = [](const Context& context, const Target& target, const Problem& problem,
                         const std::vector<runtime::Launch>& launches) {
    for (const runtime::Launch& each : launches)
      runtime::launch(context, target.device, each, &problem.params);
  };
  return {name, {{"portable", kOnGpu, plan, launch}, {"cpu", kOnCpu, on_cpu}}};
}

template <>
Operation<ops::MaskCellsProblem> operation() {
  return mask_step("plan_mask_cells", cpu::plan_mask_cells);
}
template <>
Operation<ops::MaskBitsProblem> operation() {
  return mask_step("plan_mask_bits", cpu::plan_mask_bits);
}
template <>
Operation<ops::MaskExpandProblem> operation() {
  return mask_step("expand_mask", cpu::expand_mask);
}
template <>
Operation<ops::MaskCountProblem> operation() {
  return {"count_mask_pairs", {{"cpu", kOnCpu, cpu::count_mask_pairs}}};
}

/// One kernel of `kernels/rowwise` serves every GPU.
template <class Params>
Implementation<ops::RowwiseProblem<Params>> rowwise_on_gpu() {
  using Problem = ops::RowwiseProblem<Params>;
  const auto plan = [](const Target&, const Problem& problem) {
    return gpu::plan_rowwise(problem.params, problem.dtype);
  };
  const auto launch = [](const Context& context, const Target& target, const Problem&, const auto& planned) {
    runtime::launch(context, target.device, planned.launch, &planned.params);
  };
  return {"portable", kOnGpu, plan, launch};
}

template <class Params>
Operation<ops::RowwiseProblem<Params>> rowwise(const char* name) {
  const auto compute = [](const Context& context, const ops::RowwiseProblem<Params>& problem) {
    cpu::run_rowwise(context, problem.params, problem.dtype);
  };
  return {name, {rowwise_on_gpu<Params>(), {"cpu", kOnCpu, +compute}}};
}

template <>
Operation<ops::RowwiseProblem<NormRopeParams>> operation() {
  return rowwise<NormRopeParams>("norm_rope");
}
template <>
Operation<ops::RowwiseProblem<CompressorParams>> operation() {
  return rowwise<CompressorParams>("compressor");
}
template <>
Operation<ops::RowwiseProblem<MergeAttentionParams>> operation() {
  return rowwise<MergeAttentionParams>("merge_attention");
}
template <>
Operation<ops::RowwiseProblem<RoundRowsParams>> operation() {
  return {"round_rows", {rowwise_on_gpu<RoundRowsParams>()}};
}
template <>
Operation<ops::RowwiseProblem<RopeTableParams>> operation() {
  return rowwise<RopeTableParams>("rope_table");
}
template <>
Operation<ops::RowwiseProblem<LossWeightsParams>> operation() {
  return rowwise<LossWeightsParams>("loss_weights");
}
template <>
Operation<ops::RowwiseProblem<RouteTable>> operation() {
  return rowwise<RouteTable>("route_keys");
}
template <>
Operation<ops::RowwiseProblem<RouteCopyTable>> operation() {
  return rowwise<RouteCopyTable>("route_rows");
}
template <>
Operation<ops::RowwiseProblem<EarlyLengthTable>> operation() {
  return rowwise<EarlyLengthTable>("early_lengths");
}
template <>
Operation<ops::RowwiseProblem<CacheCheck>> operation() {
  return rowwise<CacheCheck>("check_cache");
}
template <>
Operation<ops::RowwiseProblem<CacheAppend>> operation() {
  return rowwise<CacheAppend>("append_to_cache");
}
template <>
Operation<ops::RowwiseProblem<RangeTable>> operation() {
  return rowwise<RangeTable>("key_ranges");
}
template <>
Operation<ops::RowwiseProblem<KeyListTable>> operation() {
  return rowwise<KeyListTable>("key_lists");
}
template <>
Operation<ops::RowwiseProblem<VisibleSelectionTable>> operation() {
  return rowwise<VisibleSelectionTable>("visible_selection");
}

}  // namespace

bool has_expanded_target(Device device, std::int64_t plain, std::int64_t rotated) {
  return Target(device).family == "hopper" && hopper::has_expanded_target(plain, rotated);
}

template <class Problem>
void run(const Context& context, Device device, const Problem& problem) {
  static const Operation<Problem> listed = operation<Problem>();
  const Target target(device);
  for (const Implementation<Problem>& each : listed.implementations) {
    if (!each.supports(target, problem)) continue;
    if (runtime::is_logging())
      runtime::log(std::string(listed.name) + " on " + to_string(device) + ": the " + each.backend +
                   " back end");
    return each.run(context, target, problem);
  }
  throw RuntimeError("no back end supports this " + std::string(listed.name) + " on " + to_string(device));
}

template void run(const Context&, Device, const ops::FlashAttentionProblem&);
template void run(const Context&, Device, const ops::FlashAttentionGradProblem&);
template void run(const Context&, Device, const ops::MlaAttentionProblem&);
template void run(const Context&, Device, const ops::MlaAttentionGradProblem&);
template void run(const Context&, Device, const ops::SparseAttentionProblem&);
template void run(const Context&, Device, const ops::SparseAttentionGradProblem&);
template void run(const Context&, Device, const ops::MlaTargetProblem&);
template void run(const Context&, Device, const ops::IndexerTopkProblem&);
template void run(const Context&, Device, const ops::IndexerBlockTopkProblem&);
template void run(const Context&, Device, const ops::IndexerTargetProblem&);
template void run(const Context&, Device, const ops::ExpandedTargetProblem&);
template void run(const Context&, Device, const ops::IndexerLossProblem&);
template void run(const Context&, Device, const ops::IndexerLossGradProblem&);
template void run(const Context&, Device, const ops::MatmulProblem&);
template void run(const Context&, Device, const ops::MaskCellsProblem&);
template void run(const Context&, Device, const ops::MaskBitsProblem&);
template void run(const Context&, Device, const ops::MaskExpandProblem&);
template void run(const Context&, Device, const ops::MaskCountProblem&);
template void run(const Context&, Device, const ops::RowwiseProblem<NormRopeParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<CompressorParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<MergeAttentionParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<RoundRowsParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<RopeTableParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<LossWeightsParams>&);
template void run(const Context&, Device, const ops::RowwiseProblem<RouteTable>&);
template void run(const Context&, Device, const ops::RowwiseProblem<RouteCopyTable>&);
template void run(const Context&, Device, const ops::RowwiseProblem<EarlyLengthTable>&);
template void run(const Context&, Device, const ops::RowwiseProblem<CacheCheck>&);
template void run(const Context&, Device, const ops::RowwiseProblem<CacheAppend>&);
template void run(const Context&, Device, const ops::RowwiseProblem<RangeTable>&);
template void run(const Context&, Device, const ops::RowwiseProblem<KeyListTable>&);
template void run(const Context&, Device, const ops::RowwiseProblem<VisibleSelectionTable>&);

}  // namespace foveal::backends
