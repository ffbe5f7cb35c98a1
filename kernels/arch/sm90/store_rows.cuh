// Results that leave the registers for global memory through a little shared memory. That takes fewer
// instructions than the shuffles of `store_row`, and writes whole lines.
#pragma once

#include "arch/sm90/tile.cuh"

namespace foveal::hopper {

/// One warp's own.
using RowStage = Tile<8, kPanelColumns>;

/// A branch would take the address's arithmetic with it, and repeat that for every store.
__device__ inline void store_if(bool is_wanted, u16* to, uint4 chunk) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                   static_cast<u32>(is_wanted)),
               "l"(to), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
}

/// Scales and rounds a warp's 16 rows, and writes the first `columns` (a multiple of 8) of the first `rows`.
/// A factor of 0 gives zeros, whatever the row holds.
template <class Element, int kColumns>
__device__ void store_rows(Accumulator<kColumns> sums, const float (&factors)[2], RowStage& stage, u16* to,
                           i64 stride, u32 first_row, int rows, int columns) {
  sums.scale_rows(factors);
  Fragment<kColumns> rounded = to_fragment<Element>(sums);
  if (__any_sync(kAllLanes, factors[0] == 0.f || factors[1] == 0.f)) {
#pragma unroll
    for (int i = 0; i < rounded.kSize; ++i)
      rounded.pairs[i] = anew(factors[i % 2] == 0.f ? 0 : rounded.pairs[i]);
  }

  // Eight lanes write a line.
  const u32 lane = thread_index_anew() % 32;
  const u32 own_row = first_row + lane / 8;
  const int rows_left = rows - own_row;
  const int columns_left = columns - lane % 8 * 8;
  u16* lines[4] = {to + own_row * stride + lane % 8 * 8};
#pragma unroll
  for (int i = 1; i < 4; ++i) {
    asm volatile("" : "+l"(lines[i - 1]));
    lines[i] = lines[i - 1] + 4 * stride;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
      __syncwarp();
#pragma unroll
      for (int first = panel; first < smaller(panel + kPanelColumns, kColumns); first += 32) {
        u32 pairs[4] = {};
#pragma unroll
        for (int j = 0; j < smaller(4, (kColumns - first) / 8); ++j)
          pairs[j] = rounded.pairs[first / 4 + 2 * j + half];
        store_matrices(stage.chunk_address(lane % 8, (first - panel) / 8 + lane / 8), pairs);
      }
      __syncwarp();
#pragma unroll
      for (int row = 8 * half; row < 8 * half + 8; row += 4) {
        const uint4 chunk = stage.chunk(row % 8 + lane / 8, lane % 8);
        store_if(row < rows_left && panel < columns_left, lines[row / 4] + panel, chunk);
      }
    }
  }
}

}  // namespace foveal::hopper
