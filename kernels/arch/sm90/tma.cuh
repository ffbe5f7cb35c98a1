// Asynchronous copies by the tensor memory accelerator. One thread issues each.
#pragma once

#include "arch/sm90/tile.cuh"
#include "base/tensor_map.hpp"

namespace foveal::hopper {

__device__ inline void prefetch_descriptor(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// What is read only once should be the first to leave L2.
enum class Reads { kMany, kOne };

__device__ inline u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Fills a tile from a 4-D map with boxes one panel wide and `kRows` high. The coordinates are those of the
/// map's three outer axes, outermost first. `filled` must expect the tile's bytes.
template <Reads kReads, int kRows, int kColumns>
__device__ void load_tile(Tile<kRows, kColumns>& tile, Barrier& filled, const TensorMap& map, int first,
                          int second, int third, int column = 0) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    const u32 to = tile.panel_address(panel);
    const int from_column = column + panel * kPanelColumns;
    if constexpr (kReads == Reads::kOne) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
          "l"(&map), "r"(filled.address()), "r"(from_column), "r"(third), "r"(second), "r"(first),
          "l"(evict_first_policy())
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
          "l"(&map), "r"(filled.address()), "r"(from_column), "r"(third), "r"(second), "r"(first)
          : "memory");
    }
  }
}

/// Brings what `load_tile` would read into L2.
template <int kColumns>
__device__ void prefetch_tile(const TensorMap& map, int first, int second, int third) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(column), "r"(third), "r"(second), "r"(first));
  }
}

// Contiguous copies. Addresses and sizes are multiples of 16 bytes.

__device__ inline void load_bytes(void* to_shared, Barrier& filled, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to_shared)),
      "l"(from), "r"(bytes), "r"(filled.address())
      : "memory");
}

__device__ inline void store_bytes(void* to, const void* from_shared, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from_shared)), "r"(bytes)
               : "memory");
}

/// The same for bytes that should be the first to leave L2.
__device__ inline void stream_bytes(void* to, const void* from_shared, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
               "r"(shared_address(from_shared)), "r"(bytes), "l"(evict_first_policy())
               : "memory");
}

__device__ inline void add_floats(void* to, const void* from_shared, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from_shared)), "r"(bytes)
               : "memory");
}

/// Closes a group of this thread's stores and additions.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but the last `kPending` groups have read their shared memory.
template <int kPending = 0>
__device__ void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Waits until all but the last `kPending` groups have reached global memory.
template <int kPending = 0>
__device__ void wait_stores_done() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace foveal::hopper
