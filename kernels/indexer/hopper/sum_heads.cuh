// For each query and each of its keys, a sum over heads of a function of their dot product: the indexer's
// scores, or its target.
//
// A block keeps its queries in shared memory, and one warpgroup streams keys past them a panel at a time: by
// TMA for ranges, by a gather for indices. Keys take the rows of a product and heads its columns, so a sum
// stays within four lanes, and is formed in the same order wherever its key lies. The compute warpgroups take
// turns on the tensor cores, each adding up its heads while another multiplies.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/hopper/gather.cuh"
#include "indexer/head_terms.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {

template <class ElementType, HeadTerm kHeadTerm, int kPlanDepth, int kPlanHeads, bool kPlanGathers>
struct SumHeadsTraits {
  using Element = ElementType;
  static constexpr HeadTerm kTerm = kHeadTerm;
  static constexpr int kDepth = kPlanDepth;
  static constexpr int kHeads = kPlanHeads;
  static constexpr bool kGathers = kPlanGathers;

  static constexpr SumHeadsPlan kPlan{kDepth, kHeads, kGathers};
  static constexpr int kWarpgroups = kPlan.warpgroups();
  static constexpr int kThreads = kPlan.threads();
  static constexpr int kQueries = kPlan.queries();
  static constexpr int kColumns = kPlan.columns();
  static constexpr int kGroups = kPlan.groups();
  static constexpr int kBlockQueries = kPlan.block_queries();
  static constexpr int kBlocksPerSm = kPlan.blocks_per_sm();
  static constexpr int kSharedBytes = kPlan.shared_bytes();
  static constexpr int kStages = kPlan.stages();
  static constexpr int kPanels = ceil_div(kDepth, kPanelColumns);
  static constexpr bool kMovesRegisters = kColumns > 128;  // only with three warpgroups
};

namespace sum_heads {

template <class Traits>
struct SharedPlan {
  Tile<Traits::kColumns, Traits::kDepth> q[Traits::kGroups];
  Tile<kIndexerKeys, kPanelColumns> k[Traits::kStages];
  Ring<Traits::kStages> k_ring;
  Barrier q_filled;
  Range ranges[Traits::kBlockQueries];
};

template <class Traits>
using Item = HeadSumItem<Traits::kBlockQueries, kIndexerKeys>;

template <class Traits>
__device__ void load_queries(const SumHeadsParams& params, SharedPlan<Traits>& shared,
                             const Item<Traits>& item) {
  shared.q_filled.arrive_expecting(sizeof(shared.q));
  for (int group = 0; group < Traits::kGroups; ++group) {
    const int query = item.first_query + group * Traits::kQueries;
    load_tile<Reads::kMany>(shared.q[group], shared.q_filled, params.q_map, 0, query, params.first_head);
  }
}

template <class Traits>
__device__ void load_keys(const SumHeadsParams& params, SharedPlan<Traits>& shared,
                          const Item<Traits>& item) {
  for (u32 use = 0; use < item.tiles * Traits::kPanels; ++use) {
    auto& panel = shared.k[shared.k_ring.stage(use)];
    load_tile<Reads::kMany>(panel, shared.k_ring.acquire(use, panel.kBytes), params.k_map, 0, 0,
                            item.column(use / Traits::kPanels), use % Traits::kPanels * kPanelColumns);
  }
}

template <class Traits>
__device__ void gather_keys(const SumHeadsParams& params, SharedPlan<Traits>& shared,
                            const Item<Traits>& item, const KeyList& list) {
  using Gather = RowGather<kIndexerKeys, kWarpgroupThreads>;
  Gather next(list, item.column(0));
  for (int tile = 0; tile < item.tiles; ++tile) {
    const Gather gather = next;
    next = Gather(list, item.column(tile + 1));
#pragma unroll
    for (int panel = 0; panel < Traits::kPanels; ++panel) {
      const u32 use = tile * Traits::kPanels + panel;
      shared.k_ring.wait_free(use);
      gather.copy_panel(shared.k[shared.k_ring.stage(use)], 0, params.keys, panel * kPanelColumns);
      arrive_after_gathers(shared.k_ring.filled(use));
    }
  }
  commit_copies();
  wait_copies();
}

/// A compute warpgroup.
template <class Traits>
class Summer {
 public:
  __device__ Summer(const SumHeadsParams& params, SharedPlan<Traits>& shared, const Item<Traits>& item,
                    int warpgroup)
      : params_(params),
        shared_(shared),
        item_(item),
        warpgroup_(warpgroup),
        group_(warpgroup % Traits::kGroups) {
#pragma unroll
    for (int i = 0; i < Traits::kColumns / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const int query = item.first_query + group_ * Traits::kQueries + column / Traits::kHeads;
      const int head = params.first_head + column % Traits::kHeads + fragment_column();
      factors_[i] = factor_of<Traits::kTerm>(params, query, head);
    }
  }

  __device__ void run(const KeyList& list) {
    const int turns = item_.tiles * Traits::kGroups;
    const int first_query = group_ * Traits::kQueries + lane_index() % 4 / 2;
    float* const first_row = params_.sums.row(item_.first_query + first_query);
    shared_.q_filled.wait(0);

    for (int turn = warpgroup_; turn < turns; turn += Traits::kWarpgroups) {
      const int tile = turn / Traits::kGroups;
      const int column = item_.column(tile) + fragment_row() + lane_index() % 2 * 8;
      const int index = Traits::kGathers ? list[column] : 0;
      const float key_scale = scale_of(column);
      Accumulator<Traits::kColumns> dots;
      multiply(dots, tile, turn > 0, turn + 1 < turns);
#pragma unroll
      for (int pair = 0; pair < Traits::kQueries; pair += 2) {
        const bool has_query = pair + lane_index() % 4 / 2 < Traits::kQueries;
        const bool sees = has_query && (Traits::kGathers ? list.is_key(index)
                                                         : shared_.ranges[first_query + pair].holds(column));
        store_head_sum<Traits::kTerm>(params_, first_row + pair * params_.sums.stride + column,
                                      sum_two_queries(dots, pair) * key_scale, sees);
      }
    }
  }

 private:
  using Element = Traits::Element;
  using Summand = Term<Traits::kTerm>;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kLastPanel = Traits::kPanels - 1;

  __device__ float scale_of(int key) const {
    static_assert(!kIsFloat8<Element> || !Traits::kGathers);
    return kIsFloat8<Element> ? __ldg(params_.key_scales + smaller(key, params_.visible.keys - 1)) : 1.f;
  }

  __device__ void multiply(Accumulator<Traits::kColumns>& dots, int tile, bool awaits_turn,
                           bool passes_turn) {
    // Or a warpgroup that waits for its first panel could be two phases ahead of the barrier.
    static_assert(Traits::kStages > Traits::kPanels);
    auto& ring = shared_.k_ring;
    const u32 first_use = tile * Traits::kPanels;
#pragma unroll
    for (int panel = 0; panel <= kLastPanel; ++panel) {
      const auto keys = shared_.k[ring.stage(first_use + panel)].rows();
      const auto heads = shared_.q[group_].rows(0, panel);
      const Sum sum = panel == 0 ? Sum::kReplace : Sum::kAdd;
      ring.wait_filled(first_use + panel);
      if (Traits::kGathers) fence_shared_for_async();
      if (panel == 0 && awaits_turn) named_sync(kTurnBarrier + warpgroup_, 2 * kWarpgroupThreads);
      if (panel < kLastPanel) {
        start_product<Element, kPanelColumns>(dots, keys, heads, sum);
      } else {
        start_product<Element, Traits::kDepth - kLastPanel * kPanelColumns>(dots, keys, heads, sum);
        if (passes_turn)
          named_arrive(kTurnBarrier + (warpgroup_ + 1) % Traits::kWarpgroups, 2 * kWarpgroupThreads);
      }
      if (panel > 0) {
        wait_products<1>();
        ring.release(first_use + panel - 1);
      }
    }
    wait_products<0>(dots);
    ring.release(first_use + kLastPanel);
  }

  // Each four lanes have two keys. Lane i of them returns the sum of query `first + i / 2` and key `i % 2`.
  __device__ float sum_two_queries(const Accumulator<Traits::kColumns>& dots, int first) const {
    float of_query[2] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if (first + n == Traits::kQueries) break;
      float chains[4] = {};
#pragma unroll
      for (int j = 0; j < Traits::kHeads / 2; ++j) {
        const int i = (first + n) * Traits::kHeads / 2 + j;
        chains[j % 4] = Summand::add(chains[j % 4], dots[i], factors_[i / 4 * 2 + i % 2], params_.operand);
      }
      of_query[n] = exchange_sums(chains[0] + chains[1], chains[2] + chains[3], 1);
    }
    return exchange_sums(of_query[0], of_query[1], 2);
  }

  const SumHeadsParams& params_;
  SharedPlan<Traits>& shared_;
  const Item<Traits> item_;
  const int warpgroup_;
  const int group_;
  float factors_[Traits::kColumns / 4];  // of this thread's columns
};

}  // namespace sum_heads

template <class Traits>
__global__ __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm) void indexer_sum_heads(
    const __grid_constant__ SumHeadsParams params) {
  using namespace sum_heads;
  static_assert(sizeof(SharedPlan<Traits>) <= Traits::kSharedBytes &&
                Traits::kSharedBytes <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();

  Item<Traits> item(params);
  const KeyList list(params.visible, item.first_query);
  item.take_share(params,
                  Traits::kGathers ? list.columns() : cover_ranges(params, item.first_query, shared.ranges));
  if (item.tiles <= 0) return;

  if (threadIdx.x == 0) {
    shared.k_ring.init(Traits::kGathers ? kWarpgroupThreads : 1, 4 * Traits::kGroups);
    shared.q_filled.init(1);
    fence_shared_for_async();
    load_queries(params, shared, item);
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    if constexpr (Traits::kMovesRegisters) shrink_registers<32>();
    if constexpr (Traits::kGathers) {
      gather_keys(params, shared, item, list);
    } else if (warp_index() == 0 && elect_one()) {
      load_keys(params, shared, item);
    }
  } else {
    if constexpr (Traits::kMovesRegisters) grow_registers<160>();
    Summer<Traits>(params, shared, item, warpgroup - 1).run(list);
  }
}

}  // namespace foveal::hopper
