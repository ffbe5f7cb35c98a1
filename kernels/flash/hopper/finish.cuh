// Rounds the sums of dQ, after a backward that added to them in any order and ended none.
#pragma once

#include "flash/hopper/backward_sums.cuh"
#include "flash/range.cuh"
#include "flash/schedule.cuh"

namespace foveal::hopper {

/// A warpgroup for each head of each tile of queries of a dense batch.
template <class Element, int kHeadDim, int kPieceColumns>
__global__ __launch_bounds__(kWarpgroupThreads) void flash_finish(
    const __grid_constant__ FlashBackwardParams params) {
  constexpr int kPieces = ceil_div(kHeadDim, kPieceColumns);
  const int item_heads = params.heads_per_item;
  const int heads = params.schedule.heads * item_heads;
  const int head = blockIdx.x % heads;
  const Sequence sequence = sequence_of_query_tile<kQueryTileRows>(params.sequences, blockIdx.x / heads);
  const int tile = blockIdx.x / heads - sequence.queries.first_tile;
  // As the loader lays them out: by item, by tile, and then by the item's heads from the last.
  const int tiles = ceil_div(sequence.queries.length, kQueryTileRows);
  const i64 place = i64{sequence.first_shared_tile} * heads +
                    (i64{head / item_heads} * tiles + tile + 1) * item_heads - 1 - head % item_heads;
  const auto* sums =
      reinterpret_cast<const backward::SumPiece<kPieceColumns>*>(params.sums) + place * kPieces;
  const int lift = score_grad_lift<Element>(params.bounds, sequence, head / params.bounds.heads_per_kv);

#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    Accumulator<kPieceColumns> dq;
    sums[piece].load(dq, /*is_fresh=*/false);
    const int column = piece * kPieceColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile * kQueryTileRows + fragment_row() + 8 * half;
      u16* to = static_cast<u16*>(params.dq.data) + params.dq.offset(sequence.batch, row, head) + column;
      store_row<Element>(dq, half, params.softmax_scale * power_of_two(-lift), /*is_zero=*/false,
                         row < sequence.queries.length ? to : nullptr, params.head_dim - column);
    }
  }
}

}  // namespace foveal::hopper
