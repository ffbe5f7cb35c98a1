// The exact top k of each row of scores, in ascending order of key.
//
// A radix selection narrows down a bucket of ranks that holds the k-th highest, one histogram a digit. As
// soon as the scores in and above the bucket fit in shared memory, usually after the first digit, they move
// there in order. A last pass keeps all above the bucket and the first of those in it: the tie rule.
#pragma once

#include "indexer/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal {
namespace select {

inline constexpr int kBins = 1 << kSelectDigitBits;
inline constexpr u32 kRankOfInfinity = 0xff800000u;
inline constexpr u32 kRankOfNaN = 0xffffffffu;

/// Orders scores as unsigned integers. Adding zero turns -0 into 0, and every NaN into one.
__device__ inline u32 rank_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.f));
  return bits ^ (bits >> 31 | 0x80000000u);
}

__device__ inline float score_of(u32 rank) {
  return __uint_as_float(rank >> 31 ? rank ^ 0x80000000u : ~rank);
}

/// The 2^`bits` ranks from `low`. It holds `size` scores, of which `wanted` belong to the top k.
struct Bucket {
  u32 low;
  int bits;
  int size;
  int wanted;

  __device__ u32 last_offset() const { return (1u << bits) - 1; }
  __device__ bool is_settled() const { return bits == 0 || size == wanted; }
};

struct SharedPlan {
  alignas(16) int histogram[kBins + 1];  // the last bin takes what lies outside, which saves a branch
  alignas(16) float scores[kSelectFinalists];
  int keys[kSelectFinalists];
  int warp_totals[2][32];
  Bucket narrowed;
};

/// Scores that are read four at a time, from a multiple of four.
struct Scores {
  const float* values;
  Range places;

  __device__ int first() const { return places.begin / 4 * 4; }
};

/// A thread's part of a round, in which each warp takes `kGroups` runs of 128 neighbouring places. Sets of
/// its scores are masks with a byte for each group.
template <int kGroups>
struct Batch {
  static constexpr int kSize = 4 * kGroups;
  static constexpr int kWarpPlaces = 32 * kSize;
  static constexpr u32 kAll = 0x0f0f0f0fu >> 8 * (4 - kGroups);

  int first;
  u32 present = kAll;
  alignas(16) float scores[kSize] = {};

  __device__ Batch(const Scores& from, int warp_first) : first(warp_first + 4 * lane_index()) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      if (place(i) < from.places.end) {
        *reinterpret_cast<float4*>(scores + i) = *reinterpret_cast<const float4*>(from.values + place(i));
      }
    }
    if (warp_first < from.places.begin || warp_first + kWarpPlaces > from.places.end) {
      present = 0;
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const auto before = [&](int limit) { return (1u << clamped(limit - place(i), 0, 4)) - 1; };
        present |= (before(from.places.end) & ~before(from.places.begin)) * bit(i);
      }
    }
  }

  __device__ int place(int i) const { return first + i / 4 * 128 + i % 4; }
  static constexpr u32 bit(int i) { return 1u << (i / 4 * 8 + i % 4); }

  __device__ u32 at_least(u32 rank) const {
    if (rank > kRankOfInfinity) return those([](float score) { return score != score; });
    return those([bound = score_of(rank)](float score) { return !(score < bound); });
  }

  template <class Predicate>
  __device__ u32 those(Predicate holds) const {
    u32 set = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (holds(scores[i])) set |= bit(i);
    }
    return set & present;
  }
};

/// The sum over this lane and those before it.
__device__ inline u32 running_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 before; shfl.sync.up.b32 before|p, %0, %1, 0, 0xffffffff;"
        " @p add.u32 %0, %0, before; }"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

template <int kThreads>
class Selector {
 public:
  __device__ explicit Selector(SharedPlan& shared) : shared_(shared), warp_(warp_index()) {
    for (int i = 0; i < kRun; i += 4) run_of_bins(i) = {};
    __syncthreads();
  }

  /// Returns the part of all ranks, by their first digit, that holds the `topk`-th highest score.
  __device__ Bucket first_bucket(const Scores& from, int topk) {
    constexpr int kRest = 32 - kSelectDigitBits;
    count<4>(from, [](u32 rank) { return rank >> kRest; });
    return choose_bin(0, kRest, topk);
  }

  /// The same for a bucket and its next digit.
  template <int kGroups>
  __device__ Bucket narrow(const Scores& from, const Bucket& bucket) {
    const int rest = larger(bucket.bits - kSelectDigitBits, 0);
    count<kGroups>(from, [&](u32 rank) {
      return rank - bucket.low <= bucket.last_offset() ? (rank - bucket.low) >> rest : kBins;
    });
    return choose_bin(bucket.low, rest, bucket.wanted);
  }

  /// Calls `keep(position, score, place)` for all scores above the bucket and the first `quota` in it,
  /// numbered in the order of their places.
  template <int kGroups, class Keep>
  __device__ void compact(const Scores& from, const Bucket& bucket, int quota, Keep keep) {
    using Batch = Batch<kGroups>;
    const u32 high = bucket.low + bucket.last_offset();
    int ties_so_far = 0;
    int kept_so_far = 0;
    for (int round = from.first(); round < from.places.end; round += kWarps * Batch::kWarpPlaces) {
      const Batch batch(from, round + warp_ * Batch::kWarpPlaces);
      u32 kept = batch.at_least(bucket.low);
      if (quota < bucket.size) {
        const u32 tied = high == kRankOfNaN ? kept : kept & ~batch.at_least(high + 1);
        enumerate<kGroups>(tied, ties_so_far, [&](int i, int number) {
          if (number >= quota) kept &= ~batch.bit(i);
        });
      }
      enumerate<kGroups>(kept, kept_so_far,
                         [&](int i, int number) { keep(number, batch.scores[i], batch.place(i)); });
    }
  }

 private:
  static constexpr int kWarps = kThreads / 32;
  /// Each thread looks after a run of bins; the first has the highest.
  static constexpr int kRun = kBins / kThreads;

  static __device__ int first_bin() { return kBins - kRun * (threadIdx.x + 1); }
  __device__ int4& run_of_bins(int i) {
    return *reinterpret_cast<int4*>(shared_.histogram + first_bin() + i);
  }

  template <int kGroups, class BinOf>
  __device__ void count(const Scores& from, BinOf bin_of) {
    using Batch = Batch<kGroups>;
    for (int first = from.first() + warp_ * Batch::kWarpPlaces; first < from.places.end;
         first += kWarps * Batch::kWarpPlaces) {
      const Batch batch(from, first);
      u32 bins[batch.kSize];
#pragma unroll
      for (int i = 0; i < batch.kSize; ++i) bins[i] = bin_of(rank_of(batch.scores[i]));
      if (__any_sync(kAllLanes, batch.present != batch.kAll)) {
#pragma unroll
        for (int i = 0; i < batch.kSize; ++i) bins[i] = batch.present & batch.bit(i) ? bins[i] : kBins;
      }
#pragma unroll
      for (const u32 bin : bins) atomicAdd(&shared_.histogram[bin], 1);
    }
    __syncthreads();
  }

  // Finds the bin with the `wanted`-th highest score, and empties the histogram.
  __device__ Bucket choose_bin(u32 low, int bits, int wanted) {
    alignas(16) int counts[kRun];
    int in_run = 0;
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      *reinterpret_cast<int4*>(counts + i) = run_of_bins(i);
      run_of_bins(i) = {};
      in_run += counts[i] + counts[i + 1] + counts[i + 2] + counts[i + 3];
    }
    const int through_run = running_sum(in_run);
    int all = 0;
    wanted -= sum_earlier_warps(__shfl_sync(kAllLanes, through_run, 31), all) + through_run - in_run;
    if (wanted > 0 && wanted <= in_run) {
      int bin = kRun - 1;
      int size = counts[bin];
#pragma unroll
      for (int i = kRun - 2; i >= 0; --i) {
        if (wanted > size) wanted -= size, bin = i, size = counts[i];
      }
      shared_.narrowed = {low + (static_cast<u32>(first_bin() + bin) << bits), bits, size, wanted};
    }
    __syncthreads();
    return shared_.narrowed;
  }

  // Calls `visit(i, number)` for the members of every thread's set, numbered by place from `next` on.
  template <int kGroups, class Visitor>
  __device__ void enumerate(u32 set, int& next, Visitor visit) {
    // A byte counts each group, so that one scan serves them all.
    const u32 pairs = set - (set >> 1 & 0x05050505u);
    const u32 counts = (pairs & 0x03030303u) + (pairs >> 2 & 0x03030303u);
    const u32 through = running_sum(counts);
    const u32 of_warp = __shfl_sync(kAllLanes, through, 31);
    int first = sum_earlier_warps(__dp4a(of_warp, 0x01010101u, 0u), next);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const u32 this_byte = 1u << 8 * group;
      int number = __dp4a(through - counts, this_byte, static_cast<u32>(first));
      first = __dp4a(of_warp, this_byte, static_cast<u32>(first));
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; ++i) {
        if (set & Batch<kGroups>::bit(i)) visit(i, number++);
      }
    }
  }

  // Returns `total` plus the earlier warps' numbers, and adds all warps' to `total`. Two buffers in turn
  // make one barrier enough.
  __device__ int sum_earlier_warps(int of_warp, int& total) {
    int* totals = shared_.warp_totals[exchanges_++ % 2];
    if (lane_index() == 0) totals[warp_] = of_warp;
    __syncthreads();
    const int value = lane_index() < kWarps ? totals[lane_index()] : 0;
    const int before = total + __reduce_add_sync(kAllLanes, lane_index() < warp_ ? value : 0);
    total += __reduce_add_sync(kAllLanes, value);
    return before;
  }

  SharedPlan& shared_;
  const int warp_;
  u32 exchanges_ = 0;
};

template <int kThreads>
__device__ void choose(SharedPlan& shared, const Scores& row, int topk, int* indices) {
  if (row.places.size() <= topk) {
    for (int i = threadIdx.x; i < topk; i += kThreads)
      indices[i] = i < row.places.size() ? row.places.begin + i : -1;
    return;
  }

  Selector<kThreads> selector(shared);
  const auto contenders = [&](const Bucket& bucket) { return topk - bucket.wanted + bucket.size; };
  Bucket bucket = selector.first_bucket(row, topk);
  while (!bucket.is_settled() && contenders(bucket) > kSelectFinalists)
    bucket = selector.template narrow<4>(row, bucket);
  if (bucket.is_settled()) {
    selector.template compact<4>(row, bucket, bucket.wanted,
                                 [&](int position, float, int key) { indices[position] = key; });
    return;
  }

  const Scores finalists{shared.scores, {0, contenders(bucket)}};
  selector.template compact<4>(row, bucket, bucket.size, [&](int position, float score, int key) {
    shared.scores[position] = score;
    shared.keys[position] = key;
  });
  __syncthreads();
  while (!bucket.is_settled()) bucket = selector.template narrow<2>(finalists, bucket);
  selector.template compact<2>(finalists, bucket, bucket.wanted, [&](int position, float, int place) {
    indices[position] = shared.keys[place];
  });
}

}  // namespace select

template <int kThreads>
__global__ __launch_bounds__(kThreads, 3) void indexer_select(const SelectParams params) {
  using namespace select;
  static_assert(sizeof(SharedPlan) <= kSelectSharedBytes);
  extern __shared__ __align__(16) unsigned char select_bytes[];

  const int query = gridDim.x - 1 - blockIdx.x;  // the longest rows first
  const Scores row{params.scores.row(query), range_of(params.visible, query)};
  int* indices = params.indices + i64{query} * params.topk;
  choose<kThreads>(*reinterpret_cast<SharedPlan*>(select_bytes), row, params.topk, indices);
  if (params.chosen_scores == nullptr) return;

  __syncthreads();
  float* __restrict__ chosen = params.chosen_scores + i64{query} * params.topk;
#pragma unroll 4
  for (int i = threadIdx.x; i < params.topk; i += kThreads)
    chosen[i] = indices[i] >= 0 ? __ldg(row.values + indices[i]) : 0.f;
}

}  // namespace foveal
