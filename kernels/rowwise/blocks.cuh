// Writes a table of ranges or of key lists, with a warp for each row.
#pragma once

#include "base/warp.cuh"
#include "rowwise/blocks.hpp"
#include "rowwise/routes.hpp"

namespace foveal {

template <class Table>
__global__ __launch_bounds__(32 * kTokenTableWarps) void write_rows(const __grid_constant__ Table table) {
  const int row = blockIdx.x * kTokenTableWarps + warp_index();
  if (row < table.rows()) table.write(row, lane_index(), 32);
}

}  // namespace foveal
