// Loads through the maps that bounded_rows.hpp describes.
#pragma once

#include "arch/sm90/tma.cuh"
#include "flash/hopper/bounded_rows.hpp"
#include "variants/sequences.hpp"

namespace foveal::hopper {

/// The coordinates of a row of one head.
struct RowCoordinates {
  int outer;
  int head;
  int row;
};

__device__ inline RowCoordinates locate_row(bool packed, int batch, const Span& span, int head, int row) {
  if (!packed) return {batch, head, row};
  return {span.start + span.length, head, kRowLimit - span.length + row};
}

template <int kRows, int kColumns>
__device__ void load_rows(Tile<kRows, kColumns>& tile, Barrier& filled, const TensorMap& map,
                          RowCoordinates at, int column = 0) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(tile.panel_address(panel)),
        "l"(&map), "r"(filled.address()), "r"(column + panel * kPanelColumns), "r"(at.row), "r"(at.head),
        "r"(at.outer), "r"(kRowLimit)
        : "memory");
  }
}

/// Loads every other panel into both blocks of a cluster of two, and counts it towards the barriers of both.
template <int kRows, int kColumns>
__device__ void load_rows_for_pair(Tile<kRows, kColumns>& tile, Barrier& filled, const TensorMap& map,
                                   RowCoordinates at, int first_panel) {
  constexpr u16 kBothBlocks = 0b11;
#pragma unroll
  for (int panel = first_panel; panel < tile.kPanels; panel += 2) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(tile.panel_address(panel)),
        "l"(&map), "r"(filled.address()), "r"(panel * kPanelColumns), "r"(at.row), "r"(at.head),
        "r"(at.outer), "r"(kRowLimit), "h"(kBothBlocks)
        : "memory");
  }
}

/// Brings what `load_rows` would read into L2.
template <int kColumns>
__device__ void prefetch_rows(const TensorMap& map, RowCoordinates at) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
                 "r"(column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(kRowLimit));
  }
}

}  // namespace foveal::hopper
