// Combines what the blocks of a query gave to its output, or to its dQ, in ascending order of the blocks.
// A thread takes eight channels of one row.
#pragma once

#include "sparse/prepare.cuh"

namespace foveal::sparse {

class MergedPiece {
 public:
  __device__ MergedPiece(const ForwardParams& params, int columns) {
    const u32 pieces = columns / 8;
    const u32 thread = blockIdx.x * kMergeThreads + threadIdx.x;
    const u32 row = thread / pieces;
    const u32 selection = row / params.group;
    const u32 local_query = selection % params.chunk.queries;
    exists = selection / params.chunk.queries < params.chunk.kv_heads;
    kv_head = params.chunk.first_head + selection / params.chunk.queries;
    query = params.chunk.first_query + local_query;
    head = kv_head * params.group + row % params.group;
    column = thread % pieces * 8;
    first_row = Partials::row(params, kv_head, local_query, 0, row % params.group);
    blocks = exists ? params.selections.totals[params.selections.index(query, kv_head)].blocks : 0;
  }

  template <class Element>
  __device__ void add(const u16* from, float weight) {
    const uint4 chunk = __ldcs(reinterpret_cast<const uint4*>(from));
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Element::unpack(words[i]);
      sums_[2 * i] = fmaf(pair.x, weight, sums_[2 * i]);
      sums_[2 * i + 1] = fmaf(pair.y, weight, sums_[2 * i + 1]);
    }
  }

  __device__ void add(const float* from, float weight) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(from + i));
      sums_[i] = fmaf(four.x, weight, sums_[i]);
      sums_[i + 1] = fmaf(four.y, weight, sums_[i + 1]);
      sums_[i + 2] = fmaf(four.z, weight, sums_[i + 2]);
      sums_[i + 3] = fmaf(four.w, weight, sums_[i + 3]);
    }
  }

  template <class Element>
  __device__ void store(const HeadRows& to, float factor, int columns) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = column / 32 * 32 + 8 * i + fragment_column();
      const u32 pair = Element::pack(sums_[2 * i] * factor, sums_[2 * i + 1] * factor);
      if (own < columns) *reinterpret_cast<u32*>(to.row(query, head) + own) = pair;
    }
  }

  bool exists;
  int kv_head;
  int query;
  int head;
  int column;  // of the partials
  int blocks;
  i64 first_row;  // of the partials; those of later blocks follow a group of heads apart

 private:
  float sums_[8] = {};
};

template <class Element>
__global__ __launch_bounds__(kMergeThreads) void merge_outputs(
    const __grid_constant__ BlockParams<ForwardParams> params) {
  const ForwardParams& call = params.call;
  const int columns = params.partials.columns;
  MergedPiece piece(call, columns);
  if (!piece.exists) return;
  const BlockTotal* totals = params.partials.totals + piece.first_row;
  const i64 first = piece.first_row * columns + piece.column;
  float top = -kInfinity;
#pragma unroll 8
  for (int slot = 0; slot < piece.blocks; ++slot) top = fmaxf(top, totals[i64{slot} * call.group].top);
  const float origin = top == -kInfinity ? 0.f : top;
  float sum = 0.f;
#pragma unroll 8
  for (int slot = 0; slot < piece.blocks; ++slot) {
    const i64 row = i64{slot} * call.group;
    const BlockTotal block = totals[row];
    const float weight = __fmul_rn(block.sum, fast_exp(block.top - origin));
    sum += weight;
    const i64 offset = first + row * columns;
    if constexpr (kHasNarrowRange<Element>) {
      piece.add(static_cast<const float*>(params.partials.rows) + offset, weight);
    } else {
      piece.add<Float16>(static_cast<const u16*>(params.partials.rows) + offset, weight * block.unit);
    }
  }
  const RowTotal total = total_of_row(top, sum, call.sink ? call.sink[piece.head] : -kInfinity);
  piece.store<Element>(call.out, total.factor, call.value_dim);
  if (piece.column == 0) call.lse[call.row(piece.query, piece.head)] = total.lse;
}

template <class Element>
__global__ __launch_bounds__(kMergeThreads) void merge_query_grads(
    const __grid_constant__ BlockParams<BackwardParams> params) {
  const ForwardParams& call = params.call.forward;
  MergedPiece piece(call, params.partials.columns);
  if (!piece.exists) return;
#pragma unroll 8
  for (int slot = 0; slot < piece.blocks; ++slot) {
    const i64 offset = (piece.first_row + i64{slot} * call.group) * params.partials.columns + piece.column;
    if constexpr (kHasNarrowRange<Element>) {
      piece.add(static_cast<const float*>(params.partials.rows) + offset, 1.f);
    } else {
      piece.add<Element>(static_cast<const u16*>(params.partials.rows) + offset, 1.f);
    }
  }
  piece.store<Element>(params.call.dq, Lifts<Element>(params.call, piece.kv_head).unit(call.scale),
                       call.key_dim);
}

}  // namespace foveal::sparse
