// The kernels that check a cache's tables, and that rotate and append.
#pragma once

#include "rowwise/cache_step.hpp"

namespace foveal {

/// It runs as one block, in which a team of threads takes each sequence.
__global__ __launch_bounds__(kCacheCheckThreads) void check_cache(const __grid_constant__ CacheCheck params) {
  const int lanes = larger(kCacheCheckThreads / larger(params.sequences, 1), 8);
  const int teams = kCacheCheckThreads / lanes;
  const int team = threadIdx.x / lanes;
  unsigned broken = 0;
  for (int sequence = team; team < teams && sequence < params.sequences; sequence += teams)
    broken |= params.check(sequence, threadIdx.x % lanes, lanes);
  for (int rule = 0; rule <= kAllRules; ++rule) {
    const int count = __syncthreads_count(broken >> rule & 1);
    if (threadIdx.x == 0) params.verdicts[rule] = count == 0;
  }
}

__global__ __launch_bounds__(32 * kCacheAppendWarps) void append_to_cache(
    const __grid_constant__ CacheAppend params) {
  const i64 row = i64{blockIdx.x} * kCacheAppendWarps + threadIdx.x / 32;
  if (row < params.rows()) params.write(row, threadIdx.x % 32, 32);
}

}  // namespace foveal
