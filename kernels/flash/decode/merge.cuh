// Merges the parts of each row whose keys were split, in a fixed order. A block takes one row.
//
// Parts are weighed by the differences of their unscaled references, which are exact even where the scores
// are too large for an LSE to tell them apart.
#pragma once

#include "attention/online_softmax.cuh"
#include "flash/decode/params.hpp"

namespace foveal::decode {

template <class Element>
__global__ __launch_bounds__(kMergeThreads) void merge_splits(const __grid_constant__ MergeParams params) {
  const Results& results = params.results;
  const int splits = results.splits;
  const Part* parts = results.parts + i64{blockIdx.x} * splits;

  float top = -kInfinity;
  for (int split = lane_index(); split < splits; split += 32) top = fmaxf(top, parts[split].reference);
  top = lanes_max<32>(top);
  const auto weight_of = [&](int split) {
    return top == -kInfinity ? 1.f : fast_exp((parts[split].reference - top) * params.scale);
  };
  float sum = 0.f;
  for (int split = lane_index(); split < splits; split += 32) sum += weight_of(split) * parts[split].sum;
  sum = lanes_sum<32>(sum);

  // A team of threads has four channels each, and the teams take the splits in turn.
  __shared__ float4 of_threads[kMergeThreads];
  const int team_size = results.value_dim / 4;
  const int teams = blockDim.x / team_size;
  const int team = threadIdx.x / team_size;
  const float4* values =
      reinterpret_cast<const float4*>(results.part_values) + i64{blockIdx.x} * splits * team_size;
  float4 own = {};
  const auto add = [&](float weight, float4 more) {
    own = {fmaf(weight, more.x, own.x), fmaf(weight, more.y, own.y), fmaf(weight, more.z, own.z),
           fmaf(weight, more.w, own.w)};
  };
#pragma unroll 4
  for (int split = team < teams ? team : splits; split < splits; split += teams)
    add(weight_of(split), values[split * team_size + threadIdx.x % team_size]);
  of_threads[threadIdx.x] = own;
  __syncthreads();
  if (team > 0) return;
  for (int other = 1; other < teams; ++other) add(1.f, of_threads[other * team_size + threadIdx.x]);

  const int head = blockIdx.x % results.heads;
  const int token = blockIdx.x / results.heads % results.query_tokens;
  const int batch = blockIdx.x / results.heads / results.query_tokens;
  const auto [lse, factor] =
      parts[0].sum < 0.f
          ? RowTotal{-kInfinity, 0.f}
          : total_of_row(__fmul_rn(top, params.scale), sum, results.sink ? results.sink[head] : -kInfinity);
  if (threadIdx.x == 0) results.lse_of(batch, token, head) = lse;
  reinterpret_cast<uint2*>(results.out_of(batch, token, head))[threadIdx.x] =
      factor == 0.f ? uint2{}
                    : uint2{Element::pack(own.x * factor, own.y * factor),
                            Element::pack(own.z * factor, own.w * factor)};
}

}  // namespace foveal::decode
