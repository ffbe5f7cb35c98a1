// Rounds rows as DeepSeek's indexers are served, with the same bits as python/foveal/ops/rounding.py.
#pragma once

#include "base/numeric.cuh"
#include "base/warp.cuh"
#include "indexer/rounding.hpp"

namespace foveal {

/// A lane's channels of a row. The lanes past the last row hold zeros.
template <class Element, int kWidth>
class LaneChannels {
 public:
  static constexpr int kSize = rounding_lane_channels(kWidth);
  static constexpr int kLanes = kWidth / kSize;

  static __device__ i64 row() { return (i64{blockIdx.x} * kRoundingThreads + threadIdx.x) / kLanes; }
  static __device__ int first() { return threadIdx.x % kLanes * kSize; }

  __device__ LaneChannels(const u16* row, bool exists) {
#pragma unroll
    for (int i = 0; i < kSize; i += 8)
      set(i, exists ? __ldg(reinterpret_cast<const uint4*>(row + first() + i)) : uint4{});
  }

  __device__ float operator[](int i) const { return values_[i]; }

  __device__ uint4 elements(int from) const {
    const auto pair = [&](int i) { return Element::pack(values_[i], values_[i + 1]); };
    return {pair(from), pair(from + 2), pair(from + 4), pair(from + 6)};
  }

  /// Sylvester's Hadamard matrix. The result is rounded to `Element`.
  __device__ void rotate(float normaliser) {
#pragma unroll
    for (int level = 0; level < (kSize == 8 ? 3 : 4); ++level) {
      const int distance = 1 << level;
#pragma unroll
      for (int pair = 0; pair < kSize / 2; ++pair) {
        const int i = pair + (pair >> level << level);
        const float other = values_[i + distance];
        values_[i + distance] = values_[i] - other;
        values_[i] += other;
      }
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        values_[i] = fmaf(sign, values_[i], __shfl_xor_sync(kAllLanes, values_[i], distance));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) values_[i] *= normaliser;
#pragma unroll
    for (int i = 0; i < kSize; i += 8) set(i, elements(i));
  }

  /// Divides by the block's scale, and returns that. It is NaN unless the whole block is finite.
  __device__ float normalise(const BlockFormat format) {
    float amax = format.least_amax;
#pragma unroll
    for (int i = 0; i < kSize; ++i) amax = max_or_nan(amax, fabsf(values_[i]));
#pragma unroll
    for (int distance = 1; distance < smaller(kLanes, format.block / kSize); distance *= 2)
      amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    // The difference of the bits borrows from the exponent unless amax has the larger fraction.
    const int exponent = larger((__float_as_int(amax) - __float_as_int(format.largest) - 1 >> 23) + 1, -126);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values_[i] *= power_of_two(-exponent);
    return is_finite(amax) ? power_of_two(exponent) : kNaN;
  }

  __device__ void round(const BlockFormat format) {
    constexpr float kMost = __builtin_bit_cast(
        float, (Element::kLargestExponent + 128u << 23) - (1u << 23 - Element::kFractionBits));
    const float scale = normalise(format);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float& value = values_[i];
      // Adding this leaves no bits below the format's last.
      const float binade = __uint_as_float(__float_as_uint(value) & 0x7f800000u);
      const float shift =
          fmaxf(binade, power_of_two(format.least_exponent)) * power_of_two(23 - format.fraction_bits);
      value = copysignf(min_or_nan((fabsf(value) + shift - shift) * scale, kMost), value);
    }
  }

 private:
  __device__ void set(int from, const uint4& elements) {
    const u32 pairs[] = {elements.x, elements.y, elements.z, elements.w};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = Element::unpack(pairs[i / 2]);
      values_[from + i] = pair.x;
      values_[from + i + 1] = pair.y;
    }
  }

  float values_[kSize];
};

template <class Element, int kWidth, bool kRotates, Recipe kRecipe>
__global__ __launch_bounds__(kRoundingThreads) void round_rows(const RoundRowsParams params) {
  using Channels = LaneChannels<Element, kWidth>;
  constexpr BlockFormat kFormat = format_of(kRecipe);
  const i64 row = Channels::row();
  Channels channels(params.from + row * params.stride, row < params.rows);
  if constexpr (kRotates) channels.rotate(params.normaliser);
  if constexpr (kRecipe != Recipe::kNone) channels.round(kFormat);
  if (row >= params.rows) return;
#pragma unroll
  for (int i = 0; i < Channels::kSize; i += 8)
    *reinterpret_cast<uint4*>(params.to + row * kWidth + Channels::first() + i) = channels.elements(i);
}

/// Turns rows that have been rounded to FP8 into bytes and a scale. It needs sm_89 or later.
template <class Element, int kWidth>
__global__ __launch_bounds__(kRoundingThreads) void pack_rows(const PackRowsParams params) {
  using Channels = LaneChannels<Element, kWidth>;
  constexpr BlockFormat kFormat = format_of(Recipe::kFp8);
  static_assert(kWidth <= kFormat.block && Channels::kSize == 16);
  const u32 row = Channels::row();
  Channels channels(params.from.row(row / params.heads, row % params.heads), row < params.rows);
  const float scale = channels.normalise(kFormat);
  if (row >= params.rows) return;
  const auto four = [&](int i) {
    return Float8::pack(channels[i], channels[i + 1]) | Float8::pack(channels[i + 2], channels[i + 3]) << 16;
  };
  *reinterpret_cast<uint4*>(params.to + i64{row} * kWidth + Channels::first()) = {four(0), four(4), four(8),
                                                                                  four(12)};
  if (Channels::first() == 0) params.scales[row] = params.weights ? scale * params.weights[row] : scale;
}

}  // namespace foveal
