// The table of dKV in fixed point, for the deterministic backward.
//
// A first pass sums, for each key, the magnitudes of everything that the second will add to its row. The row
// is then converted in place to 32-bit integers, in the finest unit in which that bound cannot overflow.
#pragma once

#include "base/numeric.cuh"
#include "base/warp.cuh"
#include "mla/hopper/params.hpp"

namespace foveal::hopper {

/// A bound becomes less than 2 to this power, which leaves room for the rounding of every term.
inline constexpr int kFixedPointBits = 30;
/// A term of a bound keeps this many bits of its fraction, and is rounded up.
inline constexpr int kBoundFractionBits = 7;
inline constexpr int kExponentsPerBin = 256 / kMlaBoundBins;
/// The `units` of a row that nothing is added to, and that stays as it is. Those of a row without a finite
/// bound are zero, and it comes back as NaN.
inline constexpr float kUnconverted = -1.f;

/// `term` is not negative. If it is infinite or NaN, the bound becomes infinite.
__device__ inline void add_to_bound(const MlaTable& table, int key, float term) {
  const u32 bits = __float_as_uint(term) & 0x7fffffff;
  if (bits == 0) return;
  const u32 exponent = bits >> 23;
  const u32 significand = (((bits & 0x7fffff) | 0x800000) >> (23 - kBoundFractionBits)) + 1;
  atomicAdd(table.bounds + i64{key} * kMlaBoundBins + exponent / kExponentsPerBin,
            u64{significand << exponent % kExponentsPerBin});
}

/// The two words of the 64-bit integer `first + second * 2^32`.
__device__ inline int2 to_fixed_point(float2 values, float units) {
  const int first = __float2int_rn(values.x * units);
  return {first, __float2int_rn(values.y * units) + (first >> 31)};
}

/// A rounded strip counts in multiples of this many units, which keeps it within fp16's range.
template <class Element>
inline constexpr float kUnitsPerOne = 1 << larger(kFixedPointBits - Element::kLargestExponent, 0);

__device__ inline void add_fixed_point(float* to, int2 words) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(to), "l"(__builtin_bit_cast(u64, words)));
}

__device__ inline float2 from_fixed_point(int2 words, float units) {
  const float unit = units == 0.f ? kNaN : 1.f / units;
  return {static_cast<float>(words.x) * unit, static_cast<float>(words.y - (words.x >> 31)) * unit};
}

/// The bound of a row, with what it holds already; zero if nothing will be added. A whole warp calls it.
__device__ inline float read_bound(const MlaTable& table, int key) {
  const int bin = lane_index();
  const u64 count = bin < kMlaBoundBins ? table.bounds[i64{key} * kMlaBoundBins + bin] : 0;
  const float added =
      lanes_sum<32>(ldexpf(static_cast<float>(count), bin * kExponentsPerBin - 127 - kBoundFractionBits));
  if (added == 0.f) return 0.f;
  float held = 0.f;
  for (int column = lane_index(); column < table.channels; column += 32) {
    held = max_or_nan(held, fabsf(table.sums[i64{key} * table.channels + column]));
  }
  return added + lanes_max<32>(held == held ? held : kInfinity);
}

template <bool kToFixedPoint>
__global__ __launch_bounds__(32 * kMlaHelperWarps) void mla_convert_table(const MlaTable table) {
  const int key = blockIdx.x * kMlaHelperWarps + warp_index();
  if (key >= table.keys) return;

  float units;
  if constexpr (kToFixedPoint) {
    const float bound = read_bound(table, key);
    units = bound == 0.f         ? kUnconverted
            : bound == kInfinity ? 0.f
                                 : ldexpf(1.f, smaller(kFixedPointBits - 1 - ilogbf(bound), 126));
    if (lane_index() == 0) table.units[key] = units;
  } else {
    units = table.units[key];
  }
  if (units == kUnconverted) return;

  float2* row = reinterpret_cast<float2*>(table.sums + i64{key} * table.channels);
  for (int pair = lane_index(); pair < table.channels / 2; pair += 32) {
    if constexpr (kToFixedPoint) {
      row[pair] = __builtin_bit_cast(float2, to_fixed_point(row[pair], units));
    } else {
      row[pair] = from_fixed_point(__builtin_bit_cast(int2, row[pair]), units);
    }
  }
}

}  // namespace foveal::hopper
