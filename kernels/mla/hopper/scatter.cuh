// How a warp adds its 16 rows of a strip of dKV to the table.
//
// Additions travel best when neighbouring lanes cover a whole line, but an accumulator gives four lanes only
// 32 bytes of a row. A strip is therefore rounded to 16 bits and turned round in shared memory.
#pragma once

#include "mla/hopper/fixed_point.cuh"
#include "mla/hopper/keys.cuh"
#include "mla/range.hpp"

namespace foveal::hopper {

/// 128 bytes of the table's rows.
inline constexpr int kStripColumns = 32;
using Strip = Accumulator<kStripColumns>;
using RoundedStrip = Fragment<kStripColumns>;

/// A lane's four columns of the rows 4 i + lane / 8.
struct StripRows {
  uint2 words[4];
};

/// Room for a warp's rows of a strip.
struct alignas(128) StripSlot {
  uint4 chunks[kMlaWarpKeys * kStripColumns / 8];

  /// A lane's two pairs of columns are neighbours, or with `kSplit` half a strip apart.
  template <bool kSplit>
  __device__ StripRows turn(const RoundedStrip& strip) {
    const u32 lane = lane_index();
    const u32 to = shared_address(chunks) + offset(lane % 16, lane / 16 * 16);
    const u32 from = shared_address(chunks) + offset(lane / 8, lane % 8 * (kSplit ? 4 : 8));
    __syncwarp();
    store_matrices(to, strip.pairs);
    store_matrices(to ^ 32, strip.pairs + 4);
    __syncwarp();
    StripRows rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](u32 byte) {
        return static_cast<const u32*>(
            __cvta_shared_to_generic((from ^ i % 2 * 16 ^ byte) + 4 * i * kRowBytes));
      };
      rows.words[i] = kSplit ? uint2{*word(0), *word(32)} : *reinterpret_cast<const uint2*>(word(0));
    }
    __syncwarp();
    return rows;
  }

 private:
  static constexpr u32 kRowBytes = 2 * kStripColumns;

  // The swizzle keeps all three ways of access free of bank conflicts.
  static __device__ u32 offset(u32 row, u32 byte) {
    return row * kRowBytes + (byte ^ (row & 2) * 16 ^ (row & 4) * 4);
  }
};

/// Adds `kSteps` strips `kStepColumns` apart, as floats or in fixed point.
template <class Traits, bool kFixedPoint, int kStepColumns, int kSteps>
class Scatter {
 public:
  /// Comes before the first strip of a tile is rounded.
  __device__ void read_units(const MlaTable& table, const int* keys, const GradScales& scales) {
    if constexpr (kFixedPoint) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        units_[half] = __ldg(table.units + larger(keys[8 * half + lane_index() / 4], 0)) * scales.unit;
      }
    } else if constexpr (kHasNarrowRange<Element>) {
      units_[0] = scales.dkv;
      unit_ = scales.unit * power_of_two(1 - exponent_above(scales.dkv));
    }
  }

  __device__ RoundedStrip round(Strip strip) const {
    if constexpr (kFixedPoint) {
      strip.scale_rows({units_[0] / kUnitsPerOne, units_[1] / kUnitsPerOne});
    } else if constexpr (kHasNarrowRange<Element>) {
      strip.scale_rows({units_[0], units_[0]});
    }
    return to_fragment<Element>(strip);
  }

  /// The next strip goes to `column` of the rows of the warp's `keys`. Slots past the last hold zeros, which
  /// go to the warp's first key: a test for each addition would cost more.
  __device__ void aim(const MlaTable& table, const int* keys, int column) {
    const int* own_keys = keys + lane_index() / 8;
    least_key_ = __reduce_min_sync(kAllLanes, own_keys[0]);
    column_ = column + lane_index() % 8 * (kFixedPoint ? 2 : 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows_[i] = table.sums + column_ + u64{static_cast<u32>(own_keys[4 * i])} * Traits::kKeyDim;
    }
  }

  /// Until it is aimed, it drops its strips.
  __device__ void add(const StripRows& strip) {
    if (least_key_ >= 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        add_four(i, Element::unpack(strip.words[i].x), Element::unpack(strip.words[i].y));
    }
    column_ += kStepColumns;
    for (float*& row : rows_) row += kStepColumns;
  }

 private:
  using Element = typename Traits::Element;
  /// In fixed point, a rounded strip counts in multiples of this many units, which keeps it within fp16's
  /// range.
  static constexpr float kUnitsPerOne = 1 << larger(kFixedPointBits - Element::kLargestExponent, 0);

  __device__ bool has_column(int offset) const {
    return Traits::kKeyDim == kSteps * kStepColumns || column_ + offset < Traits::kKeyDim;
  }

  __device__ void add_four(int row, float2 low, float2 high) const {
    if constexpr (kFixedPoint) {
      add_pair(row, 0, low);
      add_pair(row, kStripColumns / 2, high);
    } else if (has_column(0)) {
      const float unit = kHasNarrowRange<Element> ? unit_ : 1.f;
      add_four_floats(rows_[row], {low.x * unit, low.y * unit, high.x * unit, high.y * unit});
    }
  }

  __device__ void add_pair(int row, int offset, float2 pair) const {
    if (!has_column(offset)) return;
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(rows_[row] + offset),
                 "l"(__builtin_bit_cast(u64, to_fixed_point(pair, kUnitsPerOne))));
  }

  float* rows_[4] = {};
  int column_ = 0;
  int least_key_ = -1;  // as the result of a reduction, it stays in a uniform register
  float units_[2];      // the factors on a strip's rows before it is rounded
  float unit_;          // and, for fp16 without fixed point, on a rounded strip
};

}  // namespace foveal::hopper
