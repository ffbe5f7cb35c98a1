// Sums dK and dV over the work items that share a tile of keys.
//
// Each item leaves its part in global memory and counts itself in. The last to arrive adds up all parts, in a
// fixed order. No item waits for another, and each warp does this for its own 16 keys.
#pragma once

#include "base/fragment.cuh"
#include "flash/hopper/params.hpp"

namespace foveal::hopper::backward {

struct KeyGradPart {
  int tile;  // among those that are shared
  int index;
  int count;  // 1 if the item has its keys to itself

  /// Returns whether this warp is the last. Its `sums` are then the totals.
  template <int... kColumns>
  __device__ bool join(const KeyGradParts& all, Accumulator<kColumns>&... sums) const {
    constexpr int kQuads = (kColumns + ...) / 8 * 32;  // of a warp's part
    const int parts = uniform(count);
    if (parts == 1) return true;
    const u32 thread = thread_index_anew();
    const u32 lane = thread % 32;
    // `uniform` keeps ptxas from holding the warp's number in a register during the visits.
    const i64 place = i64{tile} * kKeyWarps + uniform(thread) / 32 % kKeyWarps;
    float4* first = reinterpret_cast<float4*>(all.sums) + place * parts * kQuads + lane;

    float4* to = first + index * kQuads;
    (store(sums, to), ...);
    if (!arrives_last(all.arrivals + place, parts, lane)) return false;

    (sums.clear(), ...);
    float4* from = first;
#pragma unroll 1
    for (int part = 0; part < parts; ++part) (add(sums, from), ...);
    discard(first - lane, parts * kQuads, lane);
    return true;
  }

 private:
  // These two advance the pointer.
  template <int kColumns>
  static __device__ void store(const Accumulator<kColumns>& sums, float4*& to) {
#pragma unroll
    for (int i = 0; i < sums.kSize; i += 4, to += 32)
      __stcg(to, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  template <int kColumns>
  static __device__ void add(Accumulator<kColumns>& sums, float4*& from) {
#pragma unroll
    for (int i = 0; i < sums.kSize; i += 4, from += 32) {
      const float4 quad = __ldcg(from);
      sums[i] += quad.x, sums[i + 1] += quad.y, sums[i + 2] += quad.z, sums[i + 3] += quad.w;
    }
  }

  /// The last also zeroes the counter, for the next pass.
  static __device__ bool arrives_last(int* arrivals, int parts, u32 lane) {
    int earlier = 0;
    __syncwarp();
    if (lane == 0) {
      asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(earlier) : "l"(arrivals) : "memory");
      if (earlier == parts - 1) *arrivals = 0;
    }
    __syncwarp();
    return uniform(earlier) == parts - 1;
  }

  /// Spares L2 the writing of dead parts to device memory.
  static __device__ void discard(float4* first, int quads, u32 lane) {
    __syncwarp();
#pragma unroll 1
    for (int quad = 8 * lane; quad < quads; quad += 8 * 32)
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + quad) : "memory");
    __syncwarp();
  }
};

}  // namespace foveal::hopper::backward
