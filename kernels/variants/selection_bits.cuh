// Marks the selected keys: a block for each 64 queries and each kMarkedTiles tiles of keys.
#pragma once

#include "variants/selection_bits.hpp"

namespace foveal {

__global__ __launch_bounds__(kMarkThreads) void mark_selection(const MarkSelectionParams params) {
  __shared__ u32 words[kMarkedTiles * SelectionTile::kWords];
  const int windows = ceil_div(params.bits.key_tiles, kMarkedTiles);
  const int query_tile = blockIdx.x / windows;
  const int first_tile = blockIdx.x % windows * kMarkedTiles;
  const int tiles = smaller(params.bits.key_tiles - first_tile, kMarkedTiles);
  const int parts = params.sequences.query_tile_rows / kSelectionRows;
  const Sequence sequence = params.sequences.of_query_tile[query_tile / parts];
  if (sequence.queries.extent == 0) return;

  for (int i = threadIdx.x; i < tiles * SelectionTile::kWords; i += kMarkThreads) words[i] = 0;
  __syncthreads();

  const int first_row = (query_tile - sequence.queries.first_tile * parts) * kSelectionRows;
  const int rows = smaller(sequence.queries.length - first_row, kSelectionRows);
  const int first_key = first_tile * params.tile_keys;
  const u32 keys =
      clamped(smaller(sequence.keys.length, params.reach) - first_key, 0, tiles * params.tile_keys);
  for (int row = threadIdx.x / 32; row < rows && keys > 0; row += kMarkThreads / 32) {
    const int* indices = params.indices + i64{sequence.queries.start + first_row + row} * params.slots;
#pragma unroll 8
    for (int slot = threadIdx.x % 32; slot < params.slots; slot += 32) {
      const u32 key = static_cast<u32>(indices[slot]) - (sequence.keys.start + first_key);
      if (key >= keys) continue;
      const u32 bit = selection_bit(row, key % params.tile_keys, params.is_backward);
      atomicOr(&words[key / params.tile_keys * SelectionTile::kWords + bit / 32], 1u << bit % 32);
    }
  }
  __syncthreads();

  u32* to = params.bits.tiles[i64{query_tile} * params.bits.key_tiles + first_tile].words;
  for (int i = threadIdx.x; i < tiles * SelectionTile::kWords; i += kMarkThreads) to[i] = words[i];
}

}  // namespace foveal
