// A thread's place in its block, and exchanges within a warp.
#pragma once

#include "base/integer.hpp"

namespace foveal {

inline constexpr u32 kAllLanes = 0xffffffffu;

/// Tells the compiler that all lanes hold the same value, so that it may use a uniform register.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// What follows from the result is computed where it is used, not held in registers over a loop.
__device__ inline u32 anew(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// The same for threadIdx.x.
__device__ inline u32 thread_index_anew() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }
__device__ inline int warpgroup_index() { return uniform(threadIdx.x / 128); }

/// The sum over each aligned group of `kLanes` lanes, in all of them.
template <int kLanes>
__device__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes>
__device__ float lanes_max(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Two lanes `distance` apart have a part of two sums each. The lower gets the first sum, the other the
/// second.
__device__ inline float exchange_sums(float first, float second, int distance) {
  const bool is_upper = lane_index() & distance;
  return (is_upper ? second : first) + __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
}

/// Transposes the 4x4 words that four neighbouring lanes hold.
__device__ inline void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? received : words[low];
      words[high] = upper ? words[high] : received;
    }
  }
}

/// Transposes the 8x8 matrix of 16-bit elements of which each lane holds two, row by row.
__device__ inline u32 transpose_pairs(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace foveal
