// The pass before the flash attention backward, a block for each head of each tile of queries.
//
// It gathers the rows' statistics and their share of dsink, zeroes the dQ of tiles that no key will visit,
// and zeroes the counters of the main kernel. In fp16 it also bounds dS, with further blocks for V.
#pragma once

#include "attention/online_softmax.cuh"
#include "flash/range.cuh"
#include "flash/schedule.cuh"

namespace foveal {

namespace prepare {

inline constexpr int kLanesPerRow = 8;
inline constexpr int kRowsPerPass = kPrepareThreads / kLanesPerRow;

/// Up to `kRows` rows of one head, spread over the block's registers. What the tensor lacks is zero.
template <class Element, int kRows, int kWidth>
class HeldRows {
 public:
  __device__ HeldRows(const HeadTensor& tensor, int batch, int token, int head, int rows, int columns) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsPerPass + threadIdx.x / kLanesPerRow;
      const u16* from = static_cast<const u16*>(tensor.data) + tensor.offset(batch, token + row, head);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int column = (chunk * kLanesPerRow + threadIdx.x % kLanesPerRow) * 8;
        if (row < rows && column < columns)
          chunks_[pass][chunk] = __ldg(reinterpret_cast<const uint4*>(from + column));
      }
    }
  }

  /// Fills `dots` with each row's dot product with the same row of `other`.
  __device__ void dot(const HeldRows& other, float (&dots)[kRows]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float dot = 0.f;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        dot = add_dot<Element>(dot, chunks_[pass][chunk], other.chunks_[pass][chunk]);
      dot = lanes_sum<kLanesPerRow>(dot);
      if (threadIdx.x % kLanesPerRow == 0) dots[pass * kRowsPerPass + threadIdx.x / kLanesPerRow] = dot;
    }
  }

 private:
  static constexpr int kPasses = kRows / kRowsPerPass;
  static constexpr int kChunks = ceil_div(kWidth, 8 * kLanesPerRow);

  uint4 chunks_[kPasses][kChunks] = {};
};

__device__ inline void zero_dq(const FlashPrepareParams& params, int batch, int token, int head, int rows) {
  for (int row = threadIdx.x / kLanesPerRow; row < rows; row += kRowsPerPass) {
    u16* to = static_cast<u16*>(params.dq.data) + params.dq.offset(batch, token + row, head);
    for (int column = threadIdx.x % kLanesPerRow * 8; column < params.head_dim; column += 8 * kLanesPerRow) {
      *reinterpret_cast<uint4*>(to + column) = {};
    }
  }
}

/// There is an `item` for each key head of each tile of keys.
template <class Element, int kValueDim>
__device__ void bound_values(const FlashPrepareParams& params, int item) {
  constexpr int kMostRows = 128;
  const Sequences& all = params.sequences;
  const int tile = item / params.bounds.key_heads;
  const int head = item % params.bounds.key_heads;
  const Sequence sequence = all.packed
                                ? all.of_key_tile[tile]
                                : dense_sequence(all, tile / ceil_div(all.key_tokens, all.key_tile_rows));
  if (sequence.keys.length == 0) return;
  const int first_row = (tile - sequence.keys.first_tile) * all.key_tile_rows;
  const int rows = smaller(sequence.keys.length - first_row, all.key_tile_rows);

  __shared__ float norms[kMostRows];
  const HeldRows<Element, kMostRows, kValueDim> values(
      params.v, sequence.batch, sequence.keys.start + first_row, head, rows, params.value_dim);
  values.dot(values, norms);
  __syncthreads();
  if (threadIdx.x >= kMostRows / 2) return;
  raise_maximum(params.bounds.of(sequence, head).value_norm, norms[threadIdx.x],
                norms[threadIdx.x + kMostRows / 2]);
}

}  // namespace prepare

template <class Element, int kValueDim, bool kIsVariant>
__global__ __launch_bounds__(kPrepareThreads) void flash_prepare(const FlashPrepareParams params) {
  if (kHasNarrowRange<Element> && blockIdx.x >= params.query_blocks)
    return prepare::bound_values<Element, kValueDim>(params, blockIdx.x - params.query_blocks);
  for (i64 i = i64{blockIdx.x} * kPrepareThreads + threadIdx.x; i < params.ticket_count;
       i += i64{params.query_blocks} * kPrepareThreads)
    params.tickets[i] = 0;

  const Sequences& all = params.sequences;
  const int tile = blockIdx.x / params.heads;
  const int head = blockIdx.x % params.heads;
  const Sequence sequence = sequence_of_query_tile<kQueryTileRows>(all, tile);
  const Span& queries = sequence.queries;
  const int first_row = queries.extent == 0 ? 0 : (tile - queries.first_tile) * kQueryTileRows;
  const int token = queries.start + first_row;
  const int rows = smaller(queries.length - first_row, kQueryTileRows);
  // Under a band, a query sees no key only if there is none, or if its band ends before the first.
  const MaskCells& mask = params.visible.mask;
  const bool is_unvisited =
      kIsVariant && mask.words != nullptr &&
      params.visible.visited(mask.mask_of(sequence.batch, head), first_row / kCellQueries) == 0;
  const int keyless_rows = sequence.keys.length == 0 || is_unvisited
                               ? kQueryTileRows
                               : queries.length - sequence.keys.length - first_row - params.band.right;

  // The first warp ends the work, each lane for two rows.
  float lse[2] = {kInfinity, kInfinity};
  float dlse[2] = {};
  if (threadIdx.x < 32) {
    const i64 first = (i64{sequence.batch} * params.heads + head) * all.query_tokens + token;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * i + threadIdx.x;
      if (row >= rows) continue;
      lse[i] = params.lse[first + row];
      if (params.dlse) dlse[i] = params.dlse[first + row];
    }
  }

  __shared__ float dots[kQueryTileRows];
  __shared__ float dout_norms[kQueryTileRows];
  using Rows = prepare::HeldRows<Element, kQueryTileRows, kValueDim>;
  const Rows out(params.out, sequence.batch, token, head, rows, params.value_dim);
  const Rows dout(params.dout, sequence.batch, token, head, rows, params.value_dim);
  out.dot(dout, dots);
  if constexpr (kHasNarrowRange<Element>) dout.dot(dout, dout_norms);
  if (rows <= larger(keyless_rows, 0)) {
    prepare::zero_dq(params, sequence.batch, token, head,
                     smaller(queries.extent - first_row, kQueryTileRows));
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  QueryTileStats& stats = params.stats[blockIdx.x];
  float dsink = 0.f;
  float deltas[2];
  bool is_large = false;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 32 * i + threadIdx.x;
    const bool is_keyless = row < keyless_rows || (kIsVariant && lse[i] == -kInfinity);
    const float delta = is_keyless ? -dlse[i] : dots[row] - dlse[i];
    if (params.sink && row < rows) {
      // A row without keys here may have some in another call. Its LSE is then not the sink.
      const float sink = params.sink[head];
      dsink -= sink_share(sink, lse[i]) * (lse[i] == sink ? delta : dots[row] - dlse[i]);
    }
    if (is_keyless || lse[i] == -kInfinity) lse[i] = kInfinity;
    stats.minus_delta[row] = deltas[i] = is_keyless   ? 0.f
                                         : kIsVariant ? -delta * params.delta_factor
                                                      : -delta;
    is_large |= lse[i] != kInfinity && fabsf(lse[i]) * kLog2E > kLargestFusedExponent;
  }
  if (kHasNarrowRange<Element> && rows > larger(keyless_rows, 0)) {
    ScoreGradBound& bound = params.bounds.of(sequence, head / params.bounds.heads_per_kv);
    const float slope = kIsVariant ? params.largest_slope : 1.f;
    raise_maximum(bound.dout_norm, slope * slope * dout_norms[threadIdx.x],
                  slope * slope * dout_norms[threadIdx.x + 32]);
    raise_maximum(bound.delta, slope * deltas[0], slope * deltas[1]);
  }
  is_large = __any_sync(kAllLanes, is_large);
#pragma unroll
  for (int i = 0; i < 2; ++i) stats.lse[32 * i + threadIdx.x] = is_large ? lse[i] : lse[i] * kLog2E;
  dsink = lanes_sum<32>(dsink);
  if (threadIdx.x == 0) {
    stats.has_large_lse = is_large;
    stats.first_row = first_row;
    stats.head_value = params.head_values.of(sequence.number, head);
    stats.arrivals = 0;
    if (params.sink) params.dsink_by_tile[i64{head} * all.query_tiles + tile] = dsink;
  }
}

}  // namespace foveal
