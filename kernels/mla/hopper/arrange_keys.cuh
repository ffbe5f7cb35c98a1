// The passes that arrange the queries' keys for the backward, whose sums over keys may run in any fixed
// order.
#pragma once

#include "base/block.cuh"
#include "mla/hopper/params.hpp"
#include "variants/visible_keys.cuh"

namespace foveal::hopper {

namespace arrange_keys {

inline constexpr int kWarps = kMlaArrangeThreads / 32;
inline constexpr int kThreadKeys = 8;
inline constexpr int kSegmentKeys = kThreadKeys * kMlaArrangeThreads;
inline constexpr int kNoKey = 0x7fffffff;

/// A bitonic sort of the block's keys. Each thread ends with consecutive ones.
__device__ inline void sort_segment(int (&keys)[kThreadKeys]) {
  __shared__ int of_threads[kThreadKeys][kMlaArrangeThreads];
  const auto order_within_thread = [&](int partner, int lower_bit) {
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      if (i & lower_bit) continue;
      const int least = smaller(keys[i], keys[i ^ partner]);
      keys[i ^ partner] = larger(keys[i], keys[i ^ partner]);
      keys[i] = least;
    }
  };
  // The first step of a merge compares mirrored places, so that every run ascends.
  const auto order_between_threads = [&](int distance, bool is_mirrored) {
    const int partner = is_mirrored ? 2 * distance - 1 : distance;
    const int mirror = is_mirrored ? kThreadKeys - 1 : 0;
    int others[kThreadKeys];
    if (distance >= 32) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kThreadKeys; ++i) of_threads[i][threadIdx.x] = keys[i];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      others[i] = distance >= 32 ? of_threads[i ^ mirror][threadIdx.x ^ partner]
                                 : __shfl_xor_sync(kAllLanes, keys[i ^ mirror], partner);
    }
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i)
      keys[i] = threadIdx.x & distance ? larger(keys[i], others[i]) : smaller(keys[i], others[i]);
  };
#pragma unroll
  for (int run = 1; run < kSegmentKeys; run *= 2) {
#pragma unroll
    for (int distance = run; distance > 0; distance /= 2) {
      if (distance >= kThreadKeys) {
        order_between_threads(distance / kThreadKeys, distance == run);
      } else {
        order_within_thread(distance == run ? 2 * distance - 1 : distance, distance);
      }
    }
  }
}

/// Combines a value from every thread, for all of them.
template <class WarpReduction>
__device__ int reduce_all(int value, WarpReduction reduce) {
  __shared__ int of_warps[kWarps];
  value = reduce(value);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce(of_warps[lane_index() % kWarps]);
}

/// Returns the sum of `count` over the threads before this one, and adds that over all threads to `total`.
__device__ inline int take_slots(int count, int& total) {
  __shared__ int of_warps[kWarps];
  int end = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane_index() >= distance) end += before;
  }
  __syncthreads();
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = end;
  __syncthreads();
  end += total;
#pragma unroll
  for (u32 warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / 32) end += of_warps[warp];
    total += of_warps[warp];
  }
  return end - count;
}

/// The union of ranges, or no keys unless each meets the next.
__device__ inline UsedKeys unite_ranges(const UsedKeys* used, int queries) {
  Range all = {used[0].first, used[0].first + used[0].count};
  for (int i = 1; i < queries; ++i) {
    const int end = used[i].first + used[i].count;
    if (larger(used[i].first, used[i - 1].first) >= smaller(end, used[i - 1].first + used[i - 1].count))
      return {};
    all = {smaller(all.begin, used[i].first), larger(all.end, end)};
  }
  return {nullptr, all.begin, all.size()};
}

/// The ascending union of lists, or no keys unless each list meets the next and none repeats a key.
///
/// It marks each list's keys in a bitmap, for one window of keys at a time.
__device__ inline UsedKeys unite_lists(const UsedKeys* used, int queries, i64 all_counts, int* list,
                                       unsigned char* viewers) {
  constexpr int kWords = 8192;
  constexpr int kMostWindows = 64;  // beyond which the windows would cost more than the union saves
  __shared__ u32 bitmaps[kWords];
  const auto for_each_key = [&](auto visit) {
    for (int query = 0; query < queries; ++query) {
      const UsedKeys own = used[query];
#pragma unroll 8
      for (int slot = threadIdx.x; slot < own.count; slot += kMlaArrangeThreads)
        visit(query, __ldg(own.list + slot));
    }
  };
  int least = kNoKey;
  int greatest = -1;
  for_each_key([&](int, int key) {
    least = smaller(least, key);
    greatest = larger(greatest, key);
  });
  least = reduce_all(least, [](int x) { return __reduce_min_sync(kAllLanes, x); });
  greatest = reduce_all(greatest, [](int x) { return __reduce_max_sync(kAllLanes, x); });
  const int window_words = kWords / queries;
  if (greatest < 0 || (greatest - least) / (32 * window_words) >= kMostWindows) return {};

  int count = 0;
  int marks = 0;
  u32 meetings = 0;  // bit i: query i shares a key with the one before it
  for (int start = least; start <= greatest; start += 32 * window_words) {
    const int words = smaller(window_words, (greatest - start) / 32 + 1);
    for (int i = threadIdx.x; i < queries * words; i += kMlaArrangeThreads) bitmaps[i] = 0;
    __syncthreads();
    for_each_key([&](int query, int key) {
      const u32 bit = key - start;
      if (bit < 32u * words) atomicOr(bitmaps + query * words + bit / 32, 1u << bit % 32);
    });
    __syncthreads();
    for (int word = threadIdx.x; word - static_cast<int>(threadIdx.x) < words; word += kMlaArrangeThreads) {
      u32 bits[kMlaMostGroupQueries];
      u32 seen = 0;
#pragma unroll
      for (int i = 0; i < kMlaMostGroupQueries; ++i) {
        bits[i] = i < queries && word < words ? bitmaps[i * words + word] : 0;
        seen |= bits[i];
        marks += __popc(bits[i]);
        if (i > 0 && (bits[i] & bits[i - 1])) meetings |= 1u << i;
      }
      for (int slot = take_slots(__popc(seen), count); seen != 0; seen &= seen - 1, ++slot) {
        const int bit = __ffs(seen) - 1;
        u32 by = 0;
#pragma unroll
        for (int i = 0; i < kMlaMostGroupQueries; ++i) by |= (bits[i] >> bit & 1) << i;
        list[slot] = start + 32 * word + bit;
        viewers[slot] = by;
      }
    }
  }
  if (threadIdx.x == 0 && count % 2 == 1) viewers[count] = 0;  // They are read in pairs.
  int all_marks = 0;
  take_slots(marks, all_marks);
  meetings = reduce_all(meetings, [](u32 x) { return __reduce_or_sync(kAllLanes, x); });
  return all_marks == all_counts && __popc(meetings) == queries - 1 ? UsedKeys{list, 0, count} : UsedKeys{};
}

}  // namespace arrange_keys

/// A block for each query. Unless its list ascends, it sorts each segment of it.
template <int kThreads>
__global__ __launch_bounds__(kThreads) void mla_sort_keys(const MlaSortParams params) {
  using namespace arrange_keys;
  static_assert(kThreads == kMlaArrangeThreads);
  const UsedKeys used = params.used[blockIdx.x];
  bool descends = false;
#pragma unroll 8
  for (int slot = threadIdx.x + 1; slot < used.count; slot += kThreads)
    descends |= used.list[slot] < used.list[slot - 1];
  if (!__syncthreads_or(descends)) return;

  // This may be `used.list`. The sort's barriers stand between a segment's reads and its writes.
  int* sorted = params.sorted + i64{blockIdx.x} * params.slots;
  for (int first = 0; first < used.count; first += kSegmentKeys) {
    int keys[kThreadKeys];
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int slot = first + i * kThreads + threadIdx.x;
      keys[i] = slot < used.count ? used.list[slot] : kNoKey;
    }
    sort_segment(keys);
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int slot = first + kThreadKeys * threadIdx.x + i;
      if (slot < used.count) sorted[slot] = keys[i];
    }
  }
  if (threadIdx.x == 0) params.used[blockIdx.x].list = sorted;
}

/// A block for each group of queries.
///
/// A GEMM multiplies what a query does not see by zero, which does not hide a NaN. Queries therefore share a
/// work item only if common keys link them, which they never do to padding or to another sequence.
template <int kThreads>
__global__ __launch_bounds__(kThreads) void mla_unite_keys(const MlaUniteParams params) {
  using namespace arrange_keys;
  static_assert(kThreads == kMlaArrangeThreads);
  const MlaGroups& groups = params.groups;
  const int first = blockIdx.x * groups.size();
  const int queries = smaller(groups.size(), params.queries - first);
  const UsedKeys* used = params.used + first;
  i64 all_counts = 0;
  i64 all_tiles = 0;
  for (int i = 0; i < queries; ++i) {
    all_counts += used[i].count;
    all_tiles += ceil_div(used[i].count, kMlaKeys);
  }
  const i64 row = blockIdx.x * groups.slots;
  UsedKeys united = used[0].list
                        ? unite_lists(used, queries, all_counts, params.lists + row, groups.viewers + row)
                        : unite_ranges(used, queries);
  const i64 tiles = ceil_div(united.count, kMlaKeys);
  if (tiles * queries * params.united_waves > all_tiles * params.separate_waves) united = {};
  if (threadIdx.x == 0) groups.united[blockIdx.x] = united;
}

}  // namespace foveal::hopper
