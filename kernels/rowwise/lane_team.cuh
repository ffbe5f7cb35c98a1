// How a few lanes of a warp work on one row: their reads and writes, and their sums.
#pragma once

#include "base/numeric.cuh"
#include "base/warp.cuh"
#include "rowwise/norm_rope.hpp"

namespace foveal {

/// Moves packs between memory and registers; a wide one goes in 16-byte pieces.
template <class Element, int kPack>
struct PackAccess {
  using Stored = u16;

  static Pack<kPack> unpack(uint4 words) {
    const float2 a = Element::unpack(words.x), b = Element::unpack(words.y);
    const float2 c = Element::unpack(words.z), d = Element::unpack(words.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  static uint4 pack(const Pack<kPack>& values) {
    const auto pair = [&](int i) { return Element::pack(values[i], values[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  static Pack<kPack> load(const u16* from) {
    if constexpr (kPack == 1) {
      return {Element::unpack(*from).x};
    } else {
      return unpack(*reinterpret_cast<const uint4*>(from));
    }
  }

  static void store(u16* to, const Pack<kPack>& values) {
    if constexpr (kPack == 1) {
      *to = static_cast<u16>(Element::pack(values[0], 0));
    } else {
      *reinterpret_cast<uint4*>(to) = pack(values);
    }
  }
};

template <int kPack>
struct PackAccess<float, kPack> {
  using Stored = float;
  struct alignas(kPack == 1 ? 4 : 16) Aligned {
    Pack<kPack> values;
  };

  static Pack<kPack> load(const float* from) {
    const Aligned aligned = *reinterpret_cast<const Aligned*>(from);
    return aligned.values;
  }
  static void store(float* to, const Pack<kPack>& values) {
    *reinterpret_cast<Aligned*>(to) = Aligned{values};
  }
};

/// Neighbouring lanes of a warp, a power of two of them.
struct LaneTeam {
  int lanes;
  int lane = threadIdx.x & (lanes - 1);

  u32 members() const { return kAllLanes >> (32 - lanes) << (lane_index() - lane); }
  void sync() const { __syncwarp(members()); }

  /// Asks at once for the start of a row, which is all of most. A pass over it has only one read in flight
  /// for each lane.
  template <class Stored>
  void prefetch(const Stored* row, int width) const {
    constexpr int kSector = 32 / sizeof(Stored);
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const int column = (round * lanes + lane) * kSector;
      if (column < width) asm volatile("prefetch.global.L1 [%0];" ::"l"(row + column));
    }
  }

  float sum(float value) const {
    for (int distance = 1; distance < lanes; distance *= 2)
      value += __shfl_xor_sync(members(), value, distance);
    return value;
  }

  template <int kPack>
  void add(float* to, Pack<kPack> terms) const {
    const Pack<kPack> sums = PackAccess<float, kPack>::load(to);
    for (int i = 0; i < kPack; ++i) terms[i] += sums[i];
    PackAccess<float, kPack>::store(to, terms);
  }
};

}  // namespace foveal
