// Matrices of 16-bit elements in shared memory.
//
// A tile is a row of panels, each 64 columns (128 bytes) wide. Within a panel, the 16-byte chunks of row r
// are permuted by xor with r mod 8: the 128-byte swizzle that TMA and the tensor cores share.
#pragma once

#include "arch/sm90/limits.hpp"
#include "arch/sm90/sync.cuh"
#include "base/fragment.cuh"

namespace foveal::hopper {

/// A wgmma operand in a tile of `kTileRows`. A transposed one is summed over the tile's rows, a plain one
/// over its columns.
template <int kTileRows, bool kIsTransposed>
struct SharedOperand {
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr u32 kPanelBytes = kTileRows * 128;

  u32 start;  // in units of 16 bytes

  /// The low word of the descriptor for the 16 terms of the sum from 16 * `step`.
  __device__ u32 descriptor(int step) const {
    const u32 offset = kTransposed ? step * 16 * 128 : step / 4 * kPanelBytes + step % 4 * 32;
    return start + (offset / 16 + (kTransposed ? kPanelBytes / 16 << 16 : 0));
  }
};

/// Writes four 8x8 matrices; each eight lanes give the addresses of one's rows.
__device__ inline void store_matrices(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(address)
               : "memory");
}

/// Reads four such matrices.
__device__ inline void load_matrices(u32* pairs, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static_assert(kRows % 8 == 0);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr u32 kPanelBytes = kRows * 128;
  static constexpr u32 kBytes = tile_bytes(kRows, kColumns);

  unsigned char bytes[kBytes];

  __device__ u32 panel_address(int panel) const { return shared_address(bytes) + panel * kPanelBytes; }

  /// The address of the eight elements from column 8 * `chunk`.
  __device__ u32 chunk_address(int row, int chunk) const {
    return panel_address(chunk / 8) + row * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  __device__ uint4 chunk(int row, int chunk) const {
    return *reinterpret_cast<const uint4*>(bytes + (chunk_address(row, chunk) - panel_address(0)));
  }

  /// The rows from `row` (a multiple of 8), summed over the columns from panel `panel`: Q or K in Q Kᵀ.
  __device__ SharedOperand<kRows, false> rows(int row = 0, int panel = 0) const {
    return {start() + row * (128 / 16) + panel * (kPanelBytes / 16)};
  }

  /// The columns from panel `panel`, summed over the rows from `row`: V in P V, or P in Pᵀ dO.
  __device__ SharedOperand<kRows, true> columns(int panel = 0, int row = 0) const {
    return {rows(row, panel).start};
  }

  /// The same from any multiple of 8 columns, for a product that ends within that panel.
  __device__ SharedOperand<kRows, true> columns_from(u32 column) const {
    return {columns(column / kPanelColumns).start + column % kPanelColumns / 8};
  }

  /// Reads the 64 columns of a panel, as the 64 rows of a warpgroup.
  __device__ void read_transposed(Fragment<kRows>& to, int panel = 0) const {
    const u32 lane = threadIdx.x % 32;
    const u32 first = chunk_address(lane / 16 * 8 + lane % 8, threadIdx.x / 32 % 4 * 2 + lane / 8 % 2) +
                      panel * kPanelBytes;
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      u32* pairs = to.pairs + 4 * step;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(first + step * 16 * 128)
                   : "memory");
    }
  }

  /// Reads a warpgroup's 64 rows from `row`.
  template <int kWidth>
  __device__ void read(Fragment<kWidth>& to, int row, int column = 0) const {
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      load_matrices(to.pairs + 4 * step, lane_address(row, column + 16 * step));
    }
  }

  /// Writes a warpgroup's 64 rows from `row`.
  template <int kWidth>
  __device__ void write(const Fragment<kWidth>& from, int row, int column = 0) {
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      store_matrices(lane_address(row, column + 16 * step), from.pairs + 4 * step);
    }
  }

 private:
  // In a cluster, the upper bits of an address name the block; a descriptor has no room for them.
  __device__ u32 start() const { return (shared_address(bytes) & 0x3ffff) / 16; }

  // The chunk that this lane names in a move of 16x16 elements from a `column` that is a multiple of 16.
  __device__ u32 lane_address(int row, int column) const {
    const u32 lane = threadIdx.x % 32;
    const u32 first = (threadIdx.x / 32 % 4 * 16 + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    return ((panel_address(0) + first) ^ column % kPanelColumns * 2) + column / kPanelColumns * kPanelBytes +
           row * 128;
  }
};

}  // namespace foveal::hopper
