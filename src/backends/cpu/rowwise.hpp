// Norms, rotations, compressors, merges and tables on the CPU.
#pragma once

#include "foveal/context.hpp"
#include "rowwise/cache_step.hpp"
#include "rowwise/compressor.hpp"
#include "rowwise/merge_attention.hpp"
#include "rowwise/token_tables.hpp"
#include "runtime/stats.hpp"

namespace foveal::cpu {

/// These two are a backward if the norm has a `dy`.
void run_rowwise(const Context& context, const NormRopeParams& params, DType dtype);
void run_rowwise(const Context& context, const CompressorParams& params, DType dtype);

void run_rowwise(const Context& context, const MergeAttentionParams& params, DType dtype);
void run_rowwise(const Context& context, const RopeTableParams& params, DType dtype);
void run_rowwise(const Context& context, const LossWeightsParams& params, DType dtype);

inline void run_rowwise(const Context& /*context*/, const CacheCheck& params, DType /*dtype*/) {
  unsigned broken = 0;
  for (int sequence = 0; sequence < params.sequences; ++sequence) broken |= params.check(sequence, 0, 1);
  for (int rule = 0; rule <= kAllRules; ++rule) params.verdicts[rule] = static_cast<int>(~broken >> rule & 1);
  runtime::count_launch();
}

/// A table of rowwise/blocks.hpp, or a CacheAppend.
template <class Table>
void run_rowwise(const Context& /*context*/, const Table& table, DType /*dtype*/) {
  for (decltype(table.rows()) row = 0; row < table.rows(); ++row) table.write(row, 0, 1);
  runtime::count_launch();
}

}  // namespace foveal::cpu
