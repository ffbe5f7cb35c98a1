// The plans of norms, rotations, compressors, merges and tables, on any GPU.
#pragma once

#include "indexer/rounding.hpp"
#include "rowwise/cache_step.hpp"
#include "rowwise/compressor.hpp"
#include "rowwise/merge_attention.hpp"
#include "rowwise/routes.hpp"
#include "rowwise/token_tables.hpp"
#include "runtime/kernel.hpp"

namespace foveal::gpu {

template <class Params>
struct RowwisePlan {
  runtime::Launch launch;
  Params params;
};

RowwisePlan<NormRopeParams> plan_rowwise(const NormRopeParams& params, DType dtype);
RowwisePlan<CompressorParams> plan_rowwise(const CompressorParams& params, DType dtype);
RowwisePlan<MergeAttentionParams> plan_rowwise(const MergeAttentionParams& params, DType dtype);
RowwisePlan<RoundRowsParams> plan_rowwise(const RoundRowsParams& params, DType dtype);
RowwisePlan<RopeTableParams> plan_rowwise(const RopeTableParams& params, DType dtype);
RowwisePlan<LossWeightsParams> plan_rowwise(const LossWeightsParams& params, DType dtype);
RowwisePlan<RouteTable> plan_rowwise(const RouteTable& params, DType dtype);
RowwisePlan<RouteCopyTable> plan_rowwise(const RouteCopyTable& params, DType dtype);
RowwisePlan<EarlyLengthTable> plan_rowwise(const EarlyLengthTable& params, DType dtype);
RowwisePlan<CacheCheck> plan_rowwise(const CacheCheck& params, DType dtype);
RowwisePlan<CacheAppend> plan_rowwise(const CacheAppend& params, DType dtype);
RowwisePlan<RangeTable> plan_rowwise(const RangeTable& params, DType dtype);
RowwisePlan<KeyListTable> plan_rowwise(const KeyListTable& params, DType dtype);
RowwisePlan<VisibleSelectionTable> plan_rowwise(const VisibleSelectionTable& params, DType dtype);

}  // namespace foveal::gpu
