// How two warps of a block work as a pair.
#pragma once

#include "common/block.cuh"

namespace foveal::portable {

/// Like __syncthreads(), but warps of different roles may come to it at different places in the code.
template <int kThreads>
__device__ void block_sync() {
  named_sync(15, kThreads);
}

/// Named barrier `id` orders what one warp writes before `signal` with what the other reads after `await`.
__device__ inline void await_partner(int id) { named_sync(id, 64); }
__device__ inline void signal_partner(int id) {
#ifdef FOVEAL_RACECHECK  // compute-sanitizer's racecheck misses some arrivals that do not wait.
  await_partner(id);
#else
  named_arrive(id, 64);
#endif
}

/// Carries registers from each lane of a warp to the same lane of another.
template <class Value>
struct Handover {
  static constexpr int kChunks = sizeof(Value) / sizeof(uint4);
  struct Chunks {
    uint4 at[kChunks];
  };
  uint4 chunks[kChunks][32];

  __device__ void put(const Value& value) {
    const Chunks from = __builtin_bit_cast(Chunks, value);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i][lane_index()] = from.at[i];
  }

  __device__ Value take() const {
    Chunks to;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) to.at[i] = chunks[i][lane_index()];
    return __builtin_bit_cast(Value, to);
  }
};

}  // namespace foveal::portable
