// The passes before the backward, and the scales that keep its P and dS within the range of fp16.
//
// dS feeds sums over queries, so one scale serves a whole key head. It follows from |dS| <= |dO| |V| +
// |delta|, over the keys that each query sees. bf16 has the range of fp32, and needs none.
#pragma once

#include "attention/online_softmax.cuh"
#include "base/row_measures.cuh"
#include "sparse/params.hpp"

namespace foveal::sparse {

/// The powers of two by which P and dS are multiplied before they are rounded.
template <class Element>
struct Lifts {
  static constexpr float kProbabilities = kHasNarrowRange<Element> ? 0x1p14f : 1.f;
  float score_grads = 1.f;

  __device__ Lifts(const BackwardParams& params, int kv_head) {
    if constexpr (kHasNarrowRange<Element>)
      score_grads =
          power_of_two(clamped(15 - exponent_above(__int_as_float(params.bounds[kv_head])), -60, 60));
  }

  /// What turns a sum over the lifted dS into dQ or dK.
  __device__ float unit(float scale) const { return scale / score_grads; }
};

/// The scaled score is rounded as in the forward, so that however large it is, it does not pass the LSE.
__device__ inline float probability(float score, float scale, float lse) {
  return fast_exp(__fmul_rn(score, scale) - lse);
}

/// A warp for each row of V. One that is not finite counts as zero.
template <class Element>
__global__ __launch_bounds__(32 * kRowWarps) void value_norms(const __grid_constant__ PrepareParams params) {
  const ForwardParams& forward = params.backward.forward;
  const i64 row = i64{blockIdx.x} * kRowWarps + warp_index();
  if (row >= i64{params.keys} * forward.kv_heads) return;
  const u16* value = forward.v.row(row / forward.kv_heads, row % forward.kv_heads);
  const float square = row_dot<Element>(value, value, forward.value_dim);
  if (lane_index() == 0) params.value_norms[row] = is_finite(square) ? sqrtf(square) : 0.f;
}

__device__ inline float largest_value_norm(const PrepareParams& params, int query, int kv_head) {
  const Selections& selections = params.backward.forward.selections;
  const i64 row = selections.index(query, kv_head);
  const int* first_keys = selections.first_keys + row * selections.slots;
  const u32 keys = selections.totals[row].keys;
  const u32 size = selections.block_size;
  float largest = 0.f;
#pragma unroll 4
  for (u32 position = lane_index(); position < keys; position += 32) {
    const i64 key = first_keys[position / size] + position % size;
    largest = fmaxf(largest, params.value_norms[key * params.backward.forward.kv_heads + kv_head]);
  }
  return lanes_max<32>(largest);
}

/// A warp for each query and key head, and eight lanes for each row. It finds delta, and the shares of dsink.
template <class Element>
__global__ __launch_bounds__(32 * kRowWarps) void prepare(const __grid_constant__ PrepareParams params) {
  const BackwardParams& backward = params.backward;
  const ForwardParams& forward = backward.forward;
  const i64 warp = i64{blockIdx.x} * kRowWarps + warp_index();
  if (warp >= i64{forward.chunk.queries} * forward.kv_heads) return;
  const int query = static_cast<int>(warp / forward.kv_heads);
  const int kv_head = static_cast<int>(warp % forward.kv_heads);
  const bool has_keys = forward.selections.totals[forward.selections.index(query, kv_head)].keys > 0;
  const float value_norm = kHasNarrowRange<Element> ? largest_value_norm(params, query, kv_head) : 0.f;

  float bound = 0.f;
  for (int first = 0; first < forward.group; first += 4) {
    const bool exists = first + lane_index() / 8 < forward.group;
    const int head = kv_head * forward.group + first + lane_index() / 8;
    float dot = 0.f;
    float square = 0.f;
#pragma unroll 2
    for (int column = lane_index() % 8 * 8; exists && has_keys && column < forward.value_dim; column += 64) {
      const uint4 dout = __ldg(reinterpret_cast<const uint4*>(backward.dout.row(query, head) + column));
      const uint4 out = __ldg(reinterpret_cast<const uint4*>(forward.out.row(query, head) + column));
      dot = add_dot<Element>(dot, dout, out);
      if constexpr (kHasNarrowRange<Element>) square = add_dot<Element>(square, dout, dout);
    }
    dot = lanes_sum<8>(dot);
    if constexpr (kHasNarrowRange<Element>) square = lanes_sum<8>(square);
    if (!exists || lane_index() % 8 != 0) continue;
    const i64 row = forward.row(query, head);
    const float delta = dot - (params.dlse ? params.dlse[row] : 0.f);
    backward.delta[row] = delta;
    if (params.dsink) {
      const float share = has_keys ? sink_share(forward.sink[head], forward.lse[row]) : 1.f;
      params.dsink[i64{head} * forward.chunk.queries + query] = -share * delta;
    }
    const float own = fmaf(sqrtf(square), value_norm, fabsf(delta));
    if (has_keys && is_finite(own)) bound = fmaxf(bound, own);
  }
  if constexpr (kHasNarrowRange<Element>) {
    bound = lanes_max<32>(bound);
    if (lane_index() == 0) atomicMax(backward.bounds + kv_head, __float_as_int(bound));
  }
}

}  // namespace foveal::sparse
