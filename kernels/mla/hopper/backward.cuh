// The latent attention backward; docs/internals/mla-kernels.md explains its schedule.
//
// A block takes one work item. Q and dO stay in shared memory, beside one tile of keys. The scorer makes P,
// dS and dKV, and sums the last part of dQ. The summer sums the other two, loads the keys, and adds dKV to
// the table.
#pragma once

#include "mla/hopper/backward_scorer.cuh"
#include "mla/hopper/scatter.cuh"

namespace foveal::hopper {

namespace mla_backward_roles {

template <class Traits, class Item, bool kFixedPoint, bool kPaired>
class Summer {
 public:
  __device__ Summer(const MlaBackwardParams& params, SharedPlan<Traits>& shared, const Item& item)
      : params_(params),
        shared_(shared),
        item_(item),
        tiles_(ceil_div(item.used().count, kMlaKeys)),
        scatter_(params.dkv, shared, tiles_) {}

  __device__ void run(WarpKeys keys) {
    if (tiles_ > 0) {
      load_keys<0>(keys);
      load_keys<1>(keys);
      load_keys<2>(keys);
    }
    const u32 viewers = item_.read_key_viewers(0);
    const float units = read_units(keys);
    describe_rows();
    shared_.q_filled.wait(0);
    first_part_.clear();
    second_part_.clear();
    if (tiles_ > 0) {
      describe_tile(units, viewers);
      shared_.pacer.await_turn(params_.pacing, kAmongSummer);
      for (u32 tile = 0; tile < tiles_; ++tile) keys = visit(tile, keys);
      scatter_.add_held(kPanels - 1);
      shared_.pacer.end(params_.pacing);
    }
    second_part_.write(params_.dq, item_, shared_.scales().unit);
    first_part_.write(params_.dq, item_, shared_.scales().unit);
  }

 private:
  static constexpr u32 kPanels = Traits::kKeyPanels;
  static constexpr int kSummingThreads =
      QueryGradients<Traits, kParts - 1>::kExists ? kTwoWarpgroups : kWarpgroupThreads;

  /// Each part of the keys is replaced soon after its product has ended. The additions go between all that,
  /// so that they leave the SM all the time. It returns the next tile's keys.
  __device__ WarpKeys visit(u32 tile, const WarpKeys& keys) {
    const bool has_next = tile + 1 < tiles_;
    shared_.pacer.begin_tile(params_.pacing, tile);
    const WarpKeys next_keys(item_.used(), (tile + 1) * kMlaKeys, thread_index_anew());
    const u32 next_viewers = item_.read_key_viewers(tile + 1);

    named_sync(kGradientsWritten, kTwoWarpgroups);
    first_part_.start({shared_, tile});
    scatter_.skip_gradients(tile);
    if (tile > 0) scatter_.add_held(kPanels - 1);
    wait_products<0>();
    second_part_.start({shared_, tile});
    named_sync(kAmongSummer, kWarpgroupThreads);
    scatter_.aim(keys);
    if (has_next) load_keys<0>(next_keys);
    const float next_units = read_units(next_keys);

    wait_products<0>();
    named_sync(kGradientsUsed, kSummingThreads);
    scatter_.release_gradients(tile);
    scatter_.take(tile, 0);
    if constexpr (kPanels > 1) scatter_.add_held(0);
    if (has_next) load_keys<1>(next_keys);
    if constexpr (kPanels > 1) scatter_.take(tile, 1);
    if (has_next) {
      load_keys<2>(next_keys);
      describe_tile(next_units, next_viewers);
    }
#pragma unroll 1
    for (u32 panel = 2; panel < kPanels; ++panel) scatter_.add_held_and_take(tile, panel);
    return next_keys;
  }

  template <int kPart>
  __device__ void load_keys(const WarpKeys& keys) {
    if constexpr (QueryGradients<Traits, kPart>::kExists) {
      Barrier& filled = shared_.kv_filled[kPart];
      keys.load<Traits, part_begin<Traits>(kPart), part_begin<Traits>(kPart + 1)>(
          anew(shared_.kv), filled, params_.forward, item_.used().list == nullptr, thread_index_anew());
      arrive_after_gathers(filled);
    }
  }

  __device__ float read_units(const WarpKeys& keys) const {
    return kFixedPoint && tiles_ > 0 ? __ldg(params_.dkv.units + larger(keys.own(), 0)) : 0.f;
  }

  __device__ void describe_tile(float units, u32 viewers) {
    if (lane_index() < kMlaWarpKeys) {
      if constexpr (kFixedPoint)
        shared_.factors[WarpKeys::row()] =
            units * shared_.scales().unit / kUnitsPerOne<typename Traits::Element>;
      if constexpr (Item::kIsGroup) shared_.viewers[WarpKeys::row()] = viewers;
    }
    __syncwarp();
    shared_.tile_described.arrive_as_warp();
  }

  /// Finds each row's LSE and delta = dO·O - dLSE, and its share of dsink.
  __device__ void describe_rows() {
    const float lse[2] = {item_.read_lse(0), item_.read_lse(1)};
    float deltas[2];
    item_.find_deltas(deltas, shared_.scales().upstream, [&] {
      shared_.dout_filled.wait(0);
      return &shared_.rows;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 != 0) continue;
      const int row = fragment_row() + 8 * half;
      shared_.row_pairs[row / 2].lse[row % 2] = lse[half] == -kInfinity ? kInfinity : lse[half];
      shared_.row_pairs[row / 2].delta[row % 2] = deltas[half];
      if (params_.dsink && item_.is_real(half)) {
        const int head = item_.head(half);
        const float share = tiles_ > 0 ? sink_share(params_.forward.sink[head], lse[half]) : 1.f;
        params_.dsink[head * params_.dsink_stride + item_.query(half)] =
            -share * deltas[half] * power_of_two(1 - exponent_above(shared_.scales().upstream));
      }
    }
    __syncwarp();
  }

  const MlaBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const Item item_;
  const u32 tiles_;
  Scatter<Traits, kFixedPoint, kPaired> scatter_;
  QueryGradients<Traits, 0> first_part_;
  QueryGradients<Traits, 1> second_part_;
};

/// One thread starts to load the item's dO and Q.
template <class Traits, class Item>
__device__ void load_rows(const MlaBackwardParams& params, SharedPlan<Traits>& shared, const Item& item) {
  StackedRows<Traits>& rows = shared.rows;
  shared.dout_filled.arrive_expecting(Traits::kValuePanels * MlaPanel::kBytes);
#pragma unroll
  for (int panel = 0; panel < Traits::kValuePanels; ++panel)
    item.load_rows(rows.panels[rows.of_dout(panel)], shared.dout_filled, params.dout, panel * kPanelColumns);
  shared.q_filled.arrive_expecting(Traits::kKeyPanels * MlaPanel::kBytes);
#pragma unroll
  for (int panel = 0; panel < Traits::kKeyPanels; ++panel)
    item.load_rows(rows.panels[rows.of_q(panel)], shared.q_filled, params.forward.q, panel * kPanelColumns);
}

}  // namespace mla_backward_roles

/// With `kFixedPoint`, it adds to a table that `mla_convert_table` has prepared.
template <class Traits, MlaRows kRows, bool kFixedPoint>
__global__ __launch_bounds__(kMlaBackwardThreads,
                             1) void mla_backward(const __grid_constant__ MlaBackwardParams params) {
  using namespace mla_backward_roles;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (params.forward.is_wanted && __ldg(params.forward.is_wanted) == 0) return;
  using Item = BackwardItem<Traits, kRows == MlaRows::kGroups>;
  constexpr bool kPaired = kRows == MlaRows::kPairedHeads;

  // These reads come first, or they would queue behind Q and dO.
  const Item item(params, blockIdx.x);
  if (item.is_void()) return;
  // The compiler cannot tell that this is threadIdx.x, and so keeps nothing from here in the roles'
  // registers.
  const u32 thread = __shfl_xor_sync(kAllLanes, threadIdx.x ^ 1, 1);
  const WarpKeys first_keys(item.used(), 0, thread);

  if (thread == 0) {
    shared.q_filled.init(1);
    shared.dout_filled.init(1);
    for (Barrier& barrier : shared.kv_filled) barrier.init(kWarpgroupThreads);
    shared.tile_described.init(kWarpgroupThreads / 32);
    for (Ring<2>& ring : shared.rings) ring.init(1, kPaired ? 2 : 1);
    fence_shared_for_async();
    load_rows(params, shared, item);
  }
  if (thread == kWarpgroupThreads) {
    if constexpr (kHasNarrowRange<typename Traits::Element>)
      shared.own_scales = params.scales[item.first_query()];
    shared.pacer.init(params.pacing, ceil_div(item.used().count, kMlaKeys));
  }
  __syncthreads();
  if constexpr (kPaired) sync_cluster();

  if (uniform(thread / kWarpgroupThreads) == 0) {
    Scorer<Traits, Item, kFixedPoint, kPaired>(params, shared).run(item);
  } else {
    Summer<Traits, Item, kFixedPoint, kPaired>(params, shared, item).run(first_keys);
  }
  // No warp may end while an arrival of its own at a named barrier is pending.
  named_meet(0, kTwoWarpgroups);
}

}  // namespace foveal::hopper
