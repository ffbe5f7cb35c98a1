// The first pass of the deterministic backward. It adds to each key's bound the sum, over the rows that see
// it, of |dS| max|Q| + P max|dO|.
//
// A block stays resident and draws work items from a counter. One warpgroup fills a ring of three stages with
// each item's Q, its dO and then its tiles of keys. Another holds Q in registers and makes P. The third holds
// dO in registers, makes dS, and sums over the rows.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "mla/hopper/backward_item.cuh"
#include "mla/hopper/fixed_point.cuh"

namespace foveal::hopper {

namespace mla_bound_roles {

inline constexpr int kStages = 3;
inline constexpr int kHolderRegisters = 224;
inline constexpr int kLoaderRegisters = 56;

enum NamedBarrier { kWeightsWritten = 1, kWeightsTaken, kSumsWritten, kTurnOfScores, kTurnOfGradients };

template <class Traits>
struct SharedPlan {
  Tile<kMlaKeys, Traits::kKeyDim> stages[kStages];
  MlaPanel weights;
  alignas(8) float sums[2][4][kMlaKeys];  // [tile mod 2, warp, key]
  Ring<kStages> ring;
  Mailbox<int, 2> numbers;

  __device__ auto& await_stage(u32 use) {
    ring.wait_filled(use);
    return stages[ring.stage(use)];
  }
};

/// The largest magnitude in one of the thread's rows, which is NaN if the row holds one.
template <class Element, int kColumns>
__device__ float largest_in_row(const Fragment<kColumns>& rows, int half) {
  u32 largest = 0;
#pragma unroll
  for (int i = half; i < rows.kSize; i += 2) largest = __vmaxu2(largest, rows.pairs[i] & 0x7fff7fff);
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
    largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  return Element::unpack(larger(largest >> 16, largest & 0xffff)).x;
}

template <class Traits, bool kGrouped>
class Warpgroup {
 public:
  __device__ Warpgroup(const MlaBackwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared) {}

  __device__ void load() {
    for_each_item<true>([&](const Item& item) {
      item.prefetch_out();
      load_rows<Traits::kKeyDim>(item, params_.forward.q);
      load_rows<Traits::kValueDim>(item, params_.dout);
      WarpKeys next_keys(item.used(), 0);
      for (int slot = 0; slot < item.used().count; slot += kMlaKeys) {
        const WarpKeys keys = next_keys;
        next_keys = WarpKeys(item.used(), slot + kMlaKeys);
        fill([&](auto& stage, Barrier& filled) {
          keys.load<Traits, 0, Traits::kKeyPanels>(stage, filled, params_.forward, !item.used().list);
        });
      }
    });
  }

  __device__ void make_weights() {
    for_each_item<false>([&](const Item& item) {
      const float lse[2] = {item.read_lse(0), item.read_lse(1)};
      const float lift = scales_of(item).lift;
      Fragment<round_up(Traits::kKeyDim, 16)> q;
      take_rows(q);
      skip();
      for (u32 tile = 0; static_cast<int>(tile * kMlaKeys) < item.used().count; ++tile) {
        Accumulator<kMlaKeys> scores;
        start_with_keys(scores, q, kTurnOfScores, kTurnOfGradients);
        const u32 viewers = item.read_viewers(tile);
        wait_products<0>(scores);
        release();
        item.weigh(scores, tile, viewers, lse, lift);
        const auto weights = to_fragment<Element>(scores);
        named_sync(kWeightsTaken, 2 * kWarpgroupThreads);
        shared_.weights.write(weights, 0);
        named_arrive(kWeightsWritten, 2 * kWarpgroupThreads);
      }
    });
    named_sync(kWeightsTaken, 2 * kWarpgroupThreads);
    named_sync(kTurnOfScores, 2 * kWarpgroupThreads);
  }

  __device__ void add_bounds() {
    // A tile's sums are added during the next product, whose fence would otherwise wait for them.
    int key = -1;
    float sum = 0.f;
    const auto add_sums = [&] {
      if (lane_index() < kMlaWarpKeys && key >= 0) add_to_bound(params_.dkv, key, sum);
      __syncwarp();
    };
    named_arrive(kWeightsTaken, 2 * kWarpgroupThreads);
    named_arrive(kTurnOfScores, 2 * kWarpgroupThreads);
    for_each_item<false>([&](const Item& item) {
      const GradScales scales = scales_of(item);
      Fragment<round_up(Traits::kKeyDim, 16)> q;
      take_rows(q);
      const float largest_q[2] = {largest_in_row<Element>(q, 0), largest_in_row<Element>(q, 1)};
      float deltas[2];
      item.find_deltas(deltas, scales.upstream, [&] { return &shared_.await_stage(use_); });
      Fragment<round_up(Traits::kValueDim, 16)> dout;
      take_rows(dout);
      const float largest_dout[2] = {largest_in_row<Element>(dout, 0), largest_in_row<Element>(dout, 1)};
      for (int slot = 0; slot < item.used().count; slot += kMlaKeys) {
        Accumulator<kMlaKeys> terms;
        start_with_keys(terms, dout, kTurnOfGradients, kTurnOfScores);
        const WarpKeys keys(item.used(), slot);
        add_sums();
        wait_products<0>(terms);
        release();
        to_terms(terms, deltas, largest_q, largest_dout);
        sum = sum_rows(terms) * scales.unit;
        key = keys[lane_index() % kMlaWarpKeys];
      }
    });
    add_sums();
  }

 private:
  using Element = typename Traits::Element;
  using Item = BackwardItem<Traits, kGrouped>;

  /// Visits the block's items that have keys.
  template <bool kDraws, class Visitor>
  __device__ void for_each_item(Visitor visit) {
    for (u32 turn = 0;; ++turn) {
      if (kDraws && threadIdx.x % kWarpgroupThreads == 0) {
        shared_.numbers.draft(turn) = atomicAdd(params_.forward.ticket, 1);
        shared_.numbers.send(turn);
      }
      __syncwarp();
      const int number = uniform(shared_.numbers.receive(turn));
      shared_.numbers.release(turn);
      if (number >= params_.items) return;
      const Item item(params_, number);
      if (!item.is_void() && item.used().count > 0) visit(item);
    }
  }

  __device__ GradScales scales_of(const Item& item) const {
    return scales_at<Element>(params_.scales + item.first_query());
  }

  template <class Copy>
  __device__ void fill(Copy copy) {
    shared_.ring.wait_free(use_);
    copy(shared_.stages[shared_.ring.stage(use_)], shared_.ring.filled(use_));
    arrive_after_gathers(shared_.ring.filled(use_++));
  }

  template <int kColumns>
  __device__ void load_rows(const Item& item, const TensorMap& map) {
    fill([&](auto& stage, Barrier& filled) {
      auto& tile = reinterpret_cast<Tile<kMlaHeads, kColumns>&>(stage);
      if (warp_index() % 4 == 0 && elect_one()) {
        filled.expect(tile.kBytes);
        item.load_rows(tile, filled, map);
      }
      __syncwarp();
    });
  }

  template <int kColumns>
  __device__ void take_rows(Fragment<kColumns>& rows) {
    shared_.await_stage(use_).read(rows, 0);
    fence_shared_for_async();  // The release must not overtake the reads.
    release();
  }

  __device__ void release() {
    __syncwarp();
    shared_.ring.release(use_++);
  }

  __device__ void skip() {
    shared_.ring.wait_filled(use_);
    release();
  }

  /// The two warpgroups take turns, so that each does its other work during the other's product.
  template <int kDepth>
  __device__ void start_with_keys(Accumulator<kMlaKeys>& sums, Fragment<kDepth>& rows, NamedBarrier own_turn,
                                  NamedBarrier next_turn) {
    const auto& keys = shared_.await_stage(use_);
    fence_shared_for_async();
    named_sync(own_turn, 2 * kWarpgroupThreads);
    start_product<Element, kDepth>(sums, rows, keys.rows(), Sum::kReplace);
    named_arrive(next_turn, 2 * kWarpgroupThreads);
  }

  /// Turns dP into the terms of the bound. dS is rounded as in the main pass, since a subnormal may double.
  /// That pass makes dS from P before it is rounded, which the larger scale allows for.
  __device__ void to_terms(Accumulator<kMlaKeys>& terms, const float (&deltas)[2],
                           const float (&largest_q)[2], const float (&largest_dout)[2]) {
    Fragment<kMlaKeys> weights;
    named_sync(kWeightsWritten, 2 * kWarpgroupThreads);
    shared_.weights.read(weights, 0);
    named_arrive(kWeightsTaken, 2 * kWarpgroupThreads);
    const float scale = params_.forward.scale * (1 + 0x1p-9f);
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) {
      const int half = i % 2;
      const float2 pair = Element::unpack(weights.pairs[i]);
      const auto gradient = [&](int value) { return (terms[value] - deltas[half]) * scale; };
      const float2 gradients =
          Element::unpack(Element::pack(pair.x * gradient(2 * i), pair.y * gradient(2 * i + 1)));
      terms[2 * i] = fmaf(fabsf(gradients.x), largest_q[half], pair.x * largest_dout[half]);
      terms[2 * i + 1] = fmaf(fabsf(gradients.y), largest_q[half], pair.y * largest_dout[half]);
    }
  }

  /// The sum over all rows, for the warp's key `lane mod 16`.
  __device__ float sum_rows(const Accumulator<kMlaKeys>& terms) {
    float of_lane[2];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      float columns[kMlaKeys / 8];
#pragma unroll
      for (int i = 0; i < kMlaKeys / 8; ++i) columns[i] = terms[4 * i + odd] + terms[4 * i + 2 + odd];
#pragma unroll
      for (int left = kMlaKeys / 16; left > 0; left /= 2) {
#pragma unroll
        for (int i = 0; i < left; ++i) columns[i] = exchange_sums(columns[i], columns[i + left], 4 * left);
      }
      of_lane[odd] = columns[0];
    }
    auto& sums = shared_.sums[tiles_++ % 2];
    reinterpret_cast<float2*>(sums[threadIdx.x / 32 % 4])[lane_index()] = {of_lane[0], of_lane[1]};
    named_sync(kSumsWritten, kWarpgroupThreads);
    const int key = threadIdx.x / 32 % 4 * kMlaWarpKeys + lane_index() % kMlaWarpKeys;
    return (sums[0][key] + sums[1][key]) + (sums[2][key] + sums[3][key]);
  }

  const MlaBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  u32 use_ = 0;
  u32 tiles_ = 0;
};

}  // namespace mla_bound_roles

template <class Traits, bool kGrouped>
__global__ __launch_bounds__(kMlaThreads,
                             1) void mla_bound(const __grid_constant__ MlaBackwardParams params) {
  using namespace mla_bound_roles;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (params.forward.is_wanted && __ldg(params.forward.is_wanted) == 0) return;
  if (threadIdx.x == 0) {
    shared.ring.init(kWarpgroupThreads, 8);
    shared.numbers.init(kMlaThreads / 32);
    fence_shared_for_async();
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    grow_registers<kHolderRegisters>();
    Warpgroup<Traits, kGrouped>(params, shared).make_weights();
  } else if (warpgroup == 1) {
    grow_registers<kHolderRegisters>();
    Warpgroup<Traits, kGrouped>(params, shared).add_bounds();
  } else {
    shrink_registers<kLoaderRegisters>();
    Warpgroup<Traits, kGrouped>(params, shared).load();
  }
}

}  // namespace foveal::hopper
