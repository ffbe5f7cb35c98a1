#include "backends/gpu/rowwise.hpp"

#include <algorithm>
#include <bit>

#include "backends/gpu/launch.hpp"

namespace foveal::gpu {
namespace {

runtime::LaunchShape thread_for_each(i64 count, int threads) {
  return {ceil_div<i64>(count, threads), threads};
}

/// `type` is the table's name in device code.
template <class Table>
RowwisePlan<Table> plan_table(const char* type, const Table& table) {
  return {{{"rowwise/blocks.cuh", instantiate("foveal::write_rows", type)},
           thread_for_each(i64{32} * table.rows(), 32 * kTokenTableWarps)},
          table};
}

}  // namespace

RowwisePlan<NormRopeParams> plan_rowwise(const NormRopeParams& params, DType dtype) {
  const bool fills_blocks =
      i64{params.heads} * params.width >= kRopeHeadsThreads * kRopeThreadHeads * kWidePack / 2;
  if (params.norm_width == 0 && params.has_wide_packs() && fills_blocks && dtype != DType::kFloat32) {
    return {{{"rowwise/norm_rope.cuh", instantiate("foveal::rope_heads", dtype)},
             {checked_items(params.rows / params.heads * params.token_blocks()), kRopeHeadsThreads}},
            params};
  }
  const int pack = params.has_wide_packs() ? kWidePack : 1;
  const auto name = [&](const auto& element) {
    return instantiate("foveal::norm_rope", element, Named{"pack", pack},
                       Named{"backward", params.dy.data != nullptr});
  };
  NormRopeParams planned = params;
  // Four packs for each lane repay its work on the row. Eight lanes move whole cache lines.
  planned.lanes = static_cast<int>(std::bit_floor(std::clamp(params.width / pack / 4U, 8U, 32U)));
  return {{{"rowwise/norm_rope.cuh", dtype == DType::kFloat32 ? name("float") : name(dtype)},
           thread_for_each(params.parts() * planned.lanes, kNormRopeThreads)},
          planned};
}

RowwisePlan<CompressorParams> plan_rowwise(const CompressorParams& params, DType dtype) {
  const std::string name =
      instantiate("foveal::compress", dtype, Named{"pack", params.norm.has_wide_packs() ? kWidePack : 1},
                  Named{"backward", params.norm.dy.data != nullptr});
  return {{{"rowwise/compressor.cuh", name}, {params.norm.parts(), 32}}, params};
}

RowwisePlan<MergeAttentionParams> plan_rowwise(const MergeAttentionParams& params, DType dtype) {
  const auto name = [](const auto& element) { return instantiate("foveal::merge_attention", element); };
  return {{{"rowwise/merge_attention.cuh", dtype == DType::kFloat32 ? name("float") : name(dtype)},
           thread_for_each(params.rows * kMergeLanes, kMergeThreads)},
          params};
}

RowwisePlan<RoundRowsParams> plan_rowwise(const RoundRowsParams& params, DType dtype) {
  const char* recipe = params.recipe == Recipe::kNone  ? "foveal::Recipe::kNone"
                       : params.recipe == Recipe::kFp8 ? "foveal::Recipe::kFp8"
                                                       : "foveal::Recipe::kMxfp4";
  const std::string name = instantiate("foveal::round_rows", dtype, Named{"width", params.width},
                                       Named{"rotates", params.rotates}, recipe);
  return {
      {{"indexer/rounding.cuh", name},
       thread_for_each(params.rows * params.width / rounding_lane_channels(params.width), kRoundingThreads)},
      params};
}

RowwisePlan<RopeTableParams> plan_rowwise(const RopeTableParams& params, DType /*dtype*/) {
  return {{{"rowwise/token_tables.cuh", "foveal::write_rope_table"},
           thread_for_each(params.tokens * params.pairs, kRopeTableThreads)},
          params};
}

RowwisePlan<LossWeightsParams> plan_rowwise(const LossWeightsParams& params, DType /*dtype*/) {
  return {{{"rowwise/token_tables.cuh", "foveal::write_loss_weights"}, {1, kLossWeightsThreads}}, params};
}

RowwisePlan<RouteTable> plan_rowwise(const RouteTable& params, DType /*dtype*/) {
  return plan_table("foveal::RouteTable", params);
}

RowwisePlan<RouteCopyTable> plan_rowwise(const RouteCopyTable& params, DType /*dtype*/) {
  return plan_table("foveal::RouteCopyTable", params);
}

RowwisePlan<EarlyLengthTable> plan_rowwise(const EarlyLengthTable& params, DType /*dtype*/) {
  return plan_table("foveal::EarlyLengthTable", params);
}

RowwisePlan<CacheCheck> plan_rowwise(const CacheCheck& params, DType /*dtype*/) {
  return {{{"rowwise/cache_step.cuh", "foveal::check_cache"}, {1, kCacheCheckThreads}}, params};
}

RowwisePlan<CacheAppend> plan_rowwise(const CacheAppend& params, DType /*dtype*/) {
  return {{{"rowwise/cache_step.cuh", "foveal::append_to_cache"},
           thread_for_each(32 * params.rows(), 32 * kCacheAppendWarps)},
          params};
}

RowwisePlan<RangeTable> plan_rowwise(const RangeTable& params, DType /*dtype*/) {
  return plan_table("foveal::RangeTable", params);
}

RowwisePlan<KeyListTable> plan_rowwise(const KeyListTable& params, DType /*dtype*/) {
  return plan_table("foveal::KeyListTable", params);
}

RowwisePlan<VisibleSelectionTable> plan_rowwise(const VisibleSelectionTable& params, DType /*dtype*/) {
  return plan_table("foveal::VisibleSelectionTable", params);
}

}  // namespace foveal::gpu
