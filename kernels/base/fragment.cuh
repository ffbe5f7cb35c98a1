// Matrices spread over the registers of a warp, as the tensor cores lay them out.
//
// A warp holds 16 rows, and the four warps of a warpgroup 64. A thread has two of the rows, 8 apart, and in
// each of them two neighbouring columns out of every eight.
#pragma once

#include "base/numeric.cuh"
#include "base/warp.cuh"

namespace foveal {

/// The first of this thread's two rows among the 64 of its warpgroup.
__device__ inline int fragment_row(u32 thread = threadIdx.x) {
  return thread / 32 % 4 * 16 + thread % 32 / 4;
}
/// This thread's first column.
__device__ inline int fragment_column() { return lane_index() % 4 * 2; }

template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  /// Which of the thread's two rows holds value `i`.
  static constexpr int half_of(int i) { return i / 2 % 2; }
  /// The column of value `i`, counted from `fragment_column()`.
  static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = 0.f;
  }

  /// Gives each column its value from an array.
  __device__ void fill_columns(const float* of_columns) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(of_columns + fragment_column() + column_of(i));
      values[i] = values[i + 2] = pair.x;
      values[i + 1] = values[i + 3] = pair.y;
    }
  }

  __device__ void add_columns(const float* of_columns) {
    Accumulator terms;
    terms.fill_columns(of_columns);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += terms[i];
  }

  __device__ void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= factors[half_of(i)];
  }
};

/// A number for each of the thread's columns of an accumulator.
template <int kColumns, bool kIsHeld = true>
struct ColumnValues {
  float2 pairs[kColumns / 8];

  __device__ void read(const float* values) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      pairs[i] = *reinterpret_cast<const float2*>(values + fragment_column() + 8 * i);
    }
  }

  /// It happens here, not where the values are used.
  __device__ void subtract(float value) {
#pragma unroll
    for (float2& pair : pairs) {
      pair = {pair.x - value, pair.y - value};
      asm volatile("" : "+f"(pair.x), "+f"(pair.y));
    }
  }

  /// That of the accumulator's value `i`.
  __device__ float of(int i) const { return i % 2 ? pairs[i / 4].y : pairs[i / 4].x; }
};

/// The same where registers are short: each is read from memory when it is used.
template <int kColumns>
struct ColumnValues<kColumns, false> {
  const float* values;
  float shift = 0.f;

  __device__ void read(const float* from) { values = from + fragment_column(); }
  __device__ void subtract(float value) { shift = value; }
  __device__ float of(int i) const {
    const float2 pair = *reinterpret_cast<const float2*>(values + i / 4 * 8);
    return (i % 2 ? pair.y : pair.x) - shift;
  }
};

/// An accumulator's layout in 16-bit elements: the left operand of a product.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 4;
  u32 pairs[kSize];
};

template <class Element, int kColumns>
__device__ Fragment<kColumns> to_fragment(const Accumulator<kColumns>& sums) {
  Fragment<kColumns> fragment;
#pragma unroll
  for (int i = 0; i < fragment.kSize; ++i) fragment.pairs[i] = Element::pack(sums[2 * i], sums[2 * i + 1]);
  return fragment;
}

/// Rounds one of the thread's two rows and writes its first `columns` (a multiple of 8) to global memory,
/// 16 bytes a lane. The whole warp calls it; `row` is null in the lanes that have nothing to write.
template <class Element, int kColumns>
__device__ void store_row(const Accumulator<kColumns>& sums, int half, float factor, bool is_zero, u16* row,
                          int columns) {
#pragma unroll
  for (int first = 0; first < kColumns; first += 32) {
    u32 words[4] = {};
#pragma unroll
    for (int j = 0; j < smaller(4, (kColumns - first) / 8); ++j) {
      const int i = first / 2 + 4 * j + 2 * half;
      words[j] = is_zero ? 0 : Element::pack(sums[i] * factor, sums[i + 1] * factor);
    }
    transpose_quad(words);
    const int column = first + lane_index() % 4 * 8;
    if (row != nullptr && column < columns) {
      __stwb(reinterpret_cast<uint4*>(row + column), uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

/// The same in fp32, for the lanes that have a row to write.
template <int kColumns>
__device__ void store_float_row(const Accumulator<kColumns>& sums, int half, float factor, bool is_zero,
                                float* row, int columns) {
#pragma unroll
  for (int first = 0; first < kColumns; first += 8) {
    const int i = first / 2 + 2 * half;
    const float2 pair = is_zero ? float2{} : float2{sums[i] * factor, sums[i + 1] * factor};
    if (first < columns) __stwb(reinterpret_cast<float2*>(row + first + fragment_column()), pair);
  }
}

}  // namespace foveal
