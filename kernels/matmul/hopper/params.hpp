// The arguments and the plan of a GEMM that skips tiles of tokens. Shared by host and device.
#pragma once

#include "arch/sm90/limits.hpp"
#include "base/tensor_map.hpp"
#include "rowwise/routes.hpp"

namespace foveal::hopper {

struct LiveMatmulPlan {
  static constexpr int kRows = kLiveTileTokens;
  static constexpr int kThreads = kWarpgroupThreads * (1 + kRows / kWarpgroupRows);

  int columns;  // of a tile of the product
  bool transposes_a;
  bool transposes_b;

  constexpr int stage_bytes() const { return tile_bytes(kRows + columns, kPanelColumns); }
  constexpr int stages() const { return (kMaxSharedBytes - 1024) / stage_bytes(); }
  constexpr int shared_bytes() const { return stages() * stage_bytes() + 1024; }
};

struct LiveMatmulParams {
  TensorMap a;
  TensorMap b;
  void* c;
  i64 batch_stride;  // of `c`, in elements
  i64 row_stride;
  const int* live_rows;  // a flag for each tile of tokens; one of these two is null
  const int* live_depth;
  int batch;
  int rows;
  int columns;  // a multiple of 8
  int depth;
  bool is_float;  // whether `c` is fp32
  bool adds;
};

}  // namespace foveal::hopper
