// The 16-bit element types, and the hardware's fast functions.
#pragma once

#include "base/integer.hpp"

namespace foveal {

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000u);
inline constexpr float kNaN = __builtin_bit_cast(float, 0x7fffffffu);
inline constexpr float kLog2E = 1.4426950408889634f;

// Elements travel in pairs, the first in the low half of a word.
struct BFloat16 {
  static constexpr char kPtxOperands[] = ".bf16.bf16";
  static constexpr int kLargestExponent = 127;
  static constexpr int kFractionBits = 7;

  static __device__ u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static __device__ u32 add(u32 pair, u32 other) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
  }
  static __device__ float2 unpack(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
};

struct Float16 {
  static constexpr char kPtxOperands[] = ".f16.f16";
  static constexpr int kLargestExponent = 15;
  static constexpr int kFractionBits = 10;

  static __device__ u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static __device__ u32 add(u32 pair, u32 other) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
  }
  static __device__ float2 unpack(u32 pair) {
    float2 values;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
};

/// E4M3, which needs sm_89 or later. To tiles and their loads, two of them are one 16-bit element.
struct Float8 {
  static __device__ u32 pack(float first, float second) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    return pair;
  }
};

template <class Element>
inline constexpr bool kIsFloat8 = false;
template <>
inline constexpr bool kIsFloat8<Float8> = true;

/// Whether the type has less range than fp32, so that intermediates must be scaled before they are rounded to
/// it.
template <class Element>
inline constexpr bool kHasNarrowRange = Element::kLargestExponent < 127;

__device__ inline bool is_finite(float x) { return fabsf(x) < kInfinity; }

/// The least `e` with |x| < 2^e, for a finite `x`.
__device__ inline int exponent_above(float x) { return (__float_as_int(x) >> 23 & 0xff) - 126; }
/// For an exponent from -126 to 127.
__device__ inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

/// `sum` plus the dot product of eight elements with eight.
template <class Element>
__device__ float add_dot(float sum, const uint4& a, const uint4& b) {
  const u32 left[] = {a.x, a.y, a.z, a.w};
  const u32 right[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = Element::unpack(left[i]);
    const float2 y = Element::unpack(right[i]);
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  }
  return sum;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// An atomic addition to global memory. Where the compiler cannot tell which memory an address is in,
/// atomicAdd() waits for each addition to say so.
__device__ inline void add_float(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
}

/// The same for four at once. It needs sm_90 or later.
__device__ inline void add_four_floats(float* to, float4 values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values.x), "f"(values.y),
               "f"(values.z), "f"(values.w));
}

/// An atomic maximum in global memory. Floats of one sign are ordered as their bits are, or the reverse.
__device__ inline void raise_float(float* to, float value) {
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(to), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<u32*>(to), __float_as_uint(value));
  }
}

/// Unlike fminf, it lets a NaN through.
__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace foveal
