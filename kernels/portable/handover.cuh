// How two warps of a block work as a pair.
#pragma once

#include "common/block.cuh"

namespace foveal::portable {

/// __syncthreads() for two roles, which come to it at different places in the code. Those that lead leave
/// first.
template <int kThreads, bool kLeads>
__device__ void sync_roles() {
  constexpr int kAllHere = 14;
  constexpr int kLeadersLeft = 15;
  if constexpr (kLeads) {
    named_sync(kAllHere, kThreads);
    named_arrive(kLeadersLeft, kThreads);
  } else {
    named_arrive(kAllHere, kThreads);
    named_sync(kLeadersLeft, kThreads);
  }
}

/// Named barrier `id` orders what one warp writes before it signals with what the other reads after it waits.
__device__ inline void signal_partner(int id) { named_arrive(id, 64); }
__device__ inline void await_partner(int id) { named_sync(id, 64); }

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
