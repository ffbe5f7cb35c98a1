// The indexer's target for the tokens that attend in expanded form, where each head has keys of its own.
//
// A CTA takes 128 queries and 256 keys through all heads, and sums the probabilities of every pair in
// registers. It needs no mask: in the end it looks up the pairs that are selected, and drops the others. Each
// compute warpgroup has 64 queries, and takes a head's keys in two halves. The two take turns on the tensor
// cores, each taking exponentials while the other multiplies.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/online_softmax.cuh"
#include "indexer/head_terms.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {
namespace sum_expanded {

inline constexpr int kRows = SumExpandedPlan::kRows;
inline constexpr int kKeys = SumExpandedPlan::kKeys;
inline constexpr int kComputeThreads = 2 * kWarpgroupThreads;
inline constexpr int kTurnBarrier = 1;  // and the next
inline constexpr int kEndBarrier = 3;
inline constexpr int kSearchWarps = 3;
inline constexpr int kEndThreads = kComputeThreads + 32 * kSearchWarps;

using Panel = Tile<kRows, kPanelColumns>;

template <SumExpandedPlan kPlan>
struct SharedPlan {
  union {
    Panel panels[kPlan.kPanels];  // the ring, and then the rotated keys
    float sums[kRows][kKeys + 8];
  };
  Ring<kPlan.stages()> ring;
  Barrier rotated_filled;
  Range slots[kRows];  // of each query, within which lie all that hold one of the CTA's keys

  // A head's uses of the ring are the first half of its keys, its queries, and the second half of its keys.
  static constexpr int key_use(int half) { return half * (2 * kPlan.plain_panels + kPlan.rotated_panels); }
  static constexpr int kQueryUse = kPlan.plain_panels;

  __device__ Panel& panel(u32 use) { return panels[ring.stage(use)]; }
  __device__ Panel& rotated_keys(int half, int panel) { return panels[kPlan.stages() + 2 * panel + half]; }
};

struct Item {
  int first_query;
  int first_key;
  bool has_keys;

  /// The last queries go first, and in each band the first keys.
  __device__ explicit Item(const SumExpandedParams& params) {
    constexpr int kBand = SumExpandedPlan::kBand;
    const int band = (gridDim.x - 1 - blockIdx.x) / (kBand * params.key_tiles);
    first_query = (band * kBand + blockIdx.x % kBand) * kRows;
    int begin = params.early.tokens;
    int end = 0;
    for (int query = first_query + lane_index(); query < smaller(first_query + kRows, params.early.tokens);
         query += 32) {
      if (!params.early.holds(query)) continue;
      begin = smaller(begin, params.early.starts[query]);
      end = larger(end, params.early.ends[query]);
    }
    first_key = __reduce_min_sync(kAllLanes, begin) + blockIdx.x / kBand % params.key_tiles * kKeys;
    has_keys = first_key < __reduce_max_sync(kAllLanes, end);
  }
};

template <SumExpandedPlan kPlan>
__device__ void load(const SumExpandedParams& params, SharedPlan<kPlan>& shared, const Item& item) {
  shared.rotated_filled.arrive_expecting(2 * kPlan.rotated_panels * Panel::kBytes);
  for (int i = 0; i < 2 * kPlan.rotated_panels; ++i) {
    load_tile<Reads::kMany>(shared.rotated_keys(i % 2, i / 2), shared.rotated_filled, params.k_rotated, 0, 0,
                            item.first_key + i % 2 * kRows, i / 2 * kPanelColumns);
  }
  u32 use = 0;
  for (int head = 0; head < params.heads; ++head) {
    const auto load_panels = [&](const TensorMap& map, int row, int panels) {
      for (int panel = 0; panel < panels; ++panel, ++use)
        load_tile<Reads::kMany>(shared.panel(use), shared.ring.acquire(use, Panel::kBytes), map, 0, head, row,
                                panel * kPanelColumns);
    };
    load_panels(params.k_plain, item.first_key, kPlan.plain_panels);
    load_panels(params.q_plain, item.first_query, kPlan.plain_panels);
    load_panels(params.q_rotated, item.first_query, kPlan.rotated_panels);
    load_panels(params.k_plain, item.first_key + kRows, kPlan.plain_panels);
  }
}

/// The keys of the CTA that a query may see.
__device__ inline Range visible_keys(const SumExpandedParams& params, const Item& item, int query) {
  if (query >= params.early.tokens || !params.early.holds(query)) return {0, 0};
  const int begin = larger(params.early.starts[query], item.first_key);
  return {begin, larger(smaller(params.early.ends[query], item.first_key + kKeys), begin)};
}

/// Three warps look through the lists while the others multiply. An ascending list leaves few slots to visit.
__device__ inline void find_slots(const SumExpandedParams& params, const Item& item, Range (&slots)[kRows],
                                  int warp) {
  constexpr int kLoads = 16;
  for (int row = warp; row < kRows; row += kSearchWarps) {
    const Range keys = visible_keys(params, item, item.first_query + row);
    const int* indices = params.indices + i64{item.first_query + row} * params.slots;
    int begin = params.slots;
    int end = 0;
    for (int first = lane_index(); first < params.slots && keys.size() > 0; first += 32 * kLoads) {
      int loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = first + 32 * i < params.slots ? __ldg(indices + first + 32 * i) : -1;
      u32 hits = 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) hits |= u32{keys.holds(loaded[i])} << i;
      if (hits == 0) continue;
      begin = smaller(begin, first + 32 * (__ffs(hits) - 1));
      end = first + 32 * (31 - __clz(hits)) + 1;
    }
    end = __reduce_max_sync(kAllLanes, end);
    begin = smaller(__reduce_min_sync(kAllLanes, begin), end);
    if (lane_index() == 0) slots[row] = {begin, end};
  }
  named_arrive(kEndBarrier, kEndThreads);
}

/// A compute warpgroup.
template <class Element, SumExpandedPlan kPlan>
class Summer {
 public:
  __device__ Summer(const SumExpandedParams& params, SharedPlan<kPlan>& shared, const Item& item,
                    int warpgroup)
      : params_(params), shared_(shared), item_(item), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    for (auto& sums : sums_) sums.clear();
    float next_lse[2] = {read_lse(0, 0), read_lse(0, 1)};
    shared_.rotated_filled.wait(0);
    if (warpgroup_ == 1) named_arrive(kTurnBarrier, kComputeThreads);
    for (int head = 0; head < params_.heads; ++head) {
      const u32 first_use = head * kPlan.panels_per_head();
      float lse[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Accumulator<kRows> dots;
        start_dots(dots, first_use, half);
        for (int row = 0; row < 2 && half == 0; ++row) {
          lse[row] = Summand::prepare(next_lse[row]);
          next_lse[row] = read_lse(head + 1, row);
        }
        finish_dots(dots, first_use, half);
        add(sums_[half], dots, lse);
        pin(sums_[half]);
      }
    }
    if (warpgroup_ == 0) named_sync(kTurnBarrier, kComputeThreads);
    write_selected();
  }

 private:
  using Summand = Term<HeadTerm::kProbability>;
  static constexpr int kLoads = 4;
  static constexpr int kQueryPanels = kPlan.plain_panels + kPlan.rotated_panels;

  __device__ __forceinline__ void add(Accumulator<kRows>& sums, const Accumulator<kRows>& dots,
                                      const float (&lse)[2]) const {
    const float lse2[2] = {lse[0] * kLog2E, lse[1] * kLog2E};
    const auto may_fuse = [&](int half) {
      return fabsf(lse2[half]) <= kLargestFusedExponent || lse[half] == Summand::kAbsentHead;
    };
    if (may_fuse(0) && may_fuse(1)) {
      const float scale2 = params_.scale * kLog2E;
#pragma unroll
      for (int i = 0; i < dots.kSize; ++i)
        sums[i] += fast_exp2(fmaf(dots[i], scale2, -lse2[dots.half_of(i)]));
    } else {
#pragma unroll
      for (int i = 0; i < dots.kSize; ++i)
        sums[i] = Summand::add(sums[i], dots[i], lse[dots.half_of(i)], params_.scale);
    }
  }

  __device__ int own_row() const { return warpgroup_ * kWarpgroupRows + fragment_row(); }

  __device__ float read_lse(int head, int half) const {
    const int query = smaller(item_.first_query + own_row() + 8 * half, params_.early.tokens - 1);
    return __ldg(params_.lse + query * params_.lse_token_stride +
                 smaller(head, params_.heads - 1) * params_.lse_head_stride);
  }

  /// Each panel is awaited while the one before is multiplied.
  __device__ __forceinline__ void start_dots(Accumulator<kRows>& dots, u32 first_use, int half) {
    const u32 key_use = first_use + shared_.key_use(half);
    const u32 query_use = first_use + shared_.kQueryUse;
#pragma unroll
    for (int panel = 0; panel < kQueryPanels; ++panel) {
      if (panel < kPlan.plain_panels) shared_.ring.wait_filled(key_use + panel);
      if (half == 0) shared_.ring.wait_filled(query_use + panel);
      if (panel == 0) named_sync(kTurnBarrier + warpgroup_, kComputeThreads);
      const Panel& keys = panel < kPlan.plain_panels ? shared_.panel(key_use + panel)
                                                     : shared_.rotated_keys(half, panel - kPlan.plain_panels);
      start_product<Element, kPanelColumns>(
          dots, shared_.panel(query_use + panel).rows(warpgroup_ * kWarpgroupRows), keys.rows(),
          panel == 0 ? Sum::kReplace : Sum::kAdd);
    }
    named_arrive(kTurnBarrier + 1 - warpgroup_, kComputeThreads);
  }

  /// Each panel from `kPanel` on is released while the next is multiplied.
  template <int kPanel = 0>
  __device__ __forceinline__ void finish_dots(Accumulator<kRows>& dots, u32 first_use, int half) {
    constexpr int kLater = kQueryPanels - 1 - kPanel;
    if constexpr (kLater > 0) {
      wait_products<kLater>();
    } else {
      wait_products<0>(dots);
    }
    if (kPanel < kPlan.plain_panels) shared_.ring.release(first_use + shared_.key_use(half) + kPanel);
    if (half == 1) shared_.ring.release(first_use + shared_.kQueryUse + kPanel);
    if constexpr (kLater > 0) finish_dots<kPanel + 1>(dots, first_use, half);
  }

  /// Each warp writes the selected pairs of its own 16 queries.
  __device__ __forceinline__ void write_selected() {
    named_meet(kEndBarrier, kEndThreads);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < sums_[half].kSize; i += 2) {
        float* row = shared_.sums[own_row() + 8 * sums_[half].half_of(i)];
        *reinterpret_cast<float2*>(row + half * kRows + sums_[half].column_of(i) + fragment_column()) = {
            sums_[half][i], sums_[half][i + 1]};
      }
    }
    __syncwarp();
    const int first_row = uniform(own_row());
    const Range keys = visible_keys(params_, item_, item_.first_query + first_row + lane_index() % 16);
    const int longest = __reduce_max_sync(kAllLanes, shared_.slots[first_row + lane_index() % 16].size());
    for (int offset = 0; offset < longest; offset += 32 * kLoads)
      write_slots(first_row, keys, offset + lane_index());
  }

  /// Lane i has the `keys` of row i. All reads are in flight together.
  __device__ __forceinline__ void write_slots(int first_row, const Range& keys, int offset) const {
    const i64 first = i64{item_.first_query + first_row} * params_.slots;
    int loaded[16][kLoads];
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      const Range slots = shared_.slots[first_row + row];
      const int* indices = params_.indices + first + i64{row} * params_.slots + slots.begin + offset;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[row][i] = offset + 32 * i < slots.size() ? __ldg(indices + 32 * i) : -1;
    }
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      const Range own = {__shfl_sync(kAllLanes, keys.begin, row), __shfl_sync(kAllLanes, keys.end, row)};
      float* to =
          params_.sums + first + i64{row} * params_.slots + shared_.slots[first_row + row].begin + offset;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool is_held = own.holds(loaded[row][i]);
        const float sum = shared_.sums[first_row + row][is_held ? loaded[row][i] - item_.first_key : 0];
        if (is_held) add_float(to + 32 * i, sum);
      }
    }
  }

  const SumExpandedParams& params_;
  SharedPlan<kPlan>& shared_;
  const Item item_;
  const int warpgroup_;
  Accumulator<kRows> sums_[2];  // for each half of the keys
};

}  // namespace sum_expanded

template <class Element, SumExpandedPlan kPlan>
__global__ __launch_bounds__(kPlan.kThreads,
                             1) void indexer_sum_expanded(const __grid_constant__ SumExpandedParams params) {
  using namespace sum_expanded;
  static_assert(kPlan.fits() && sizeof(SharedPlan<kPlan>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<kPlan>>();
  const Item item(params);
  if (!item.has_keys) return;
  if (threadIdx.x == 0) {
    shared.ring.init(1, kComputeThreads / 32);
    shared.rotated_filled.init(1);
    fence_shared_for_async();
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<40>();
    if (const int warp = warp_index(); warp > 0) {
      find_slots(params, item, shared.slots, warp - 1);
    } else if (elect_one()) {
      load(params, shared, item);
    }
  } else {
    grow_registers<232>();
    Summer<Element, kPlan>(params, shared, item, warpgroup - 1).run();
  }
}

}  // namespace foveal::hopper
