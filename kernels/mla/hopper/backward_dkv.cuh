// The scatterer of the latent attention backward, which takes Pᵀ and dSᵀ into registers.
//
// It computes dKV = dSᵀ Q + Pᵀ dO strip by strip. While the tensor cores make one strip, it turns earlier
// ones round in shared memory and adds them to the table.
#pragma once

#include "arch/sm90/cluster.cuh"
#include "arch/sm90/wgmma.cuh"
#include "mla/hopper/backward_plan.cuh"

namespace foveal::hopper::mla_backward_roles {

/// P and dS with a row for each key.
struct KeyOperands {
  Fragment<kMlaHeads> weights;
  Fragment<kMlaHeads> gradients;

  __device__ void take_weights(const MlaPanel& buffer) {
    named_sync(kWeightsToScatter, kTwoWarpgroups);
    buffer.read_transposed(weights);
    named_arrive(kWeightsTaken, kTwoWarpgroups);
  }

  __device__ void take_gradients(const MlaPanel& buffer, bool has_next) {
    named_sync(kGradientsToScatter, kTwoWarpgroups);
    buffer.read_transposed(gradients);
    if (has_next) named_arrive(kBufferFree, kMlaThreads);
  }
};

/// A warp's exchange of strips with the same warp of the other block of its pair.
///
/// The inbox holds two messages. Each side is done with message n before it sends n + 1, so the peer's n + 1
/// also says that there is room for n + 2.
template <class Traits>
class Exchange {
 public:
  __device__ explicit Exchange(SharedPlan<Traits>& shared) : shared_(shared) {}

  __device__ void send(const RoundedStrip& strip) {
    const Peer peer(cluster_rank() ^ 1);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      peer.send(shared_address(&chunk(sent_, piece)), strip.pairs + 4 * piece, received(sent_));
    }
    received(sent_).arrive_expecting_as_warp(sizeof(StripSlot));
    ++sent_;
  }

  /// Adds the counterpart of the last strip sent, if there was one.
  __device__ void add_received(RoundedStrip& strip) const {
    // Before the first message this is the phase before the first, and the sum is dropped.
    const u32 message = sent_ - 1;
    received(message).wait_for_peer(message / 2);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 loaded = chunk(message, piece);
      const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        strip.pairs[4 * piece + i] = Traits::Element::add(strip.pairs[4 * piece + i], words[i]);
    }
  }

  /// From `add_received` until the next `send`, or in a block without a peer, this slot is free.
  __device__ StripSlot& spare_slot() const { return slot(sent_ - 1); }

 private:
  static constexpr int kPieces = RoundedStrip::kSize / 4;

  __device__ Barrier& received(u32 message) const { return shared_.received[warp_][message % 2]; }
  __device__ StripSlot& slot(u32 message) const { return shared_.inbox[warp_][message % 2]; }
  __device__ uint4& chunk(u32 message, int piece) const {
    return slot(message).chunks[32 * piece + lane_index()];
  }

  SharedPlan<Traits>& shared_;
  const u32 warp_ = warp_index() & 3;
  u32 sent_ = 0;
};

template <class Traits, bool kFixedPoint, bool kPaired>
class Scatterer {
 public:
  __device__ explicit Scatterer(SharedPlan<Traits>& shared) : shared_(shared), exchange_(shared) {}

  __device__ void run(const MlaTable& table, u32 tiles) {
    operands_.take_weights(shared_.buffer);
    for (u32 tile = 0; tile < tiles; ++tile) {
      const bool has_next = tile + 1 < tiles;
      const auto aim = [&] { scatter_.aim(table, shared_.warp_keys(tile), own_offset()); };
      scatter_.read_units(table, shared_.warp_keys(tile), shared_.scales());
      operands_.take_gradients(shared_.buffer, has_next);
      // The first additions are still those of the tile before.
      step<true>(0);
      if constexpr (!kAddsLate) aim();
      step<(kValueSteps > 1)>(1);
      if constexpr (kAddsLate) aim();
#pragma unroll 2
      for (u32 number = 2; number < kValueSteps; ++number) step<true>(number);
      if (has_next) operands_.take_weights(shared_.buffer);
#pragma unroll 2
      for (u32 number = larger(kValueSteps, 2u); number < kSteps; ++number) step<false>(number);
    }
    if constexpr (kAddsLate) scatter_.add(turned_);
    turn();
    scatter_.add(turned_);
  }

 private:
  using Element = typename Traits::Element;
  /// In a pair, a step has a strip for each block.
  static constexpr int kStepColumns = kPaired ? 2 * kStripColumns : kStripColumns;
  static constexpr u32 kValueSteps = ceil_div(Traits::kValueDim, kStepColumns);
  /// With fewer, a strip would still be in the pipeline when the tile after the next begins.
  static constexpr u32 kSteps = larger(ceil_div(Traits::kKeyDim, kStepColumns), 2);

  /// Whether a strip is added two steps after it is made, or in the next. Fixed point has more work between
  /// its products, and is faster with the second.
  static constexpr bool kAddsLate = !kFixedPoint;

  static __device__ u32 own_offset() { return kPaired ? cluster_rank() * kStripColumns : 0; }

  __device__ void turn() {
    if constexpr (kPaired) exchange_.add_received(made_);
    turned_ = exchange_.spare_slot().template turn<kFixedPoint>(made_);
  }

  template <bool kHasValues, int kColumns>
  __device__ void start_strips(Accumulator<kColumns>& sums, u32 column) {
    const auto start_term = [&](const Fragment<kMlaHeads>& left, auto right, Sum sum) {
#pragma unroll
      for (int i = 0; i < kMlaHeads / 16; ++i) {
        Wgmma<kColumns>::template from_registers<Element, true>(
            sums.values, left.pairs + 4 * i, right.descriptor(i), i > 0 || sum == Sum::kAdd);
      }
    };
    pin(operands_.gradients);
    if constexpr (kHasValues) pin(operands_.weights);
    open_product();
    start_term(operands_.gradients, shared_.q.columns_from(column), Sum::kReplace);
    if constexpr (kHasValues) start_term(operands_.weights, shared_.dout.columns_from(column), Sum::kAdd);
    commit_product();
  }

  template <bool kHasValues>
  __device__ void step(u32 number) {
    if constexpr (kAddsLate) {
      make_together<kHasValues>(number * kStepColumns);
    } else {
      make_apart<kHasValues>(number * kStepColumns);
    }
  }

  /// The last strip is turned during the product for the peer, and added during the block's own.
  template <bool kHasValues>
  __device__ void make_apart(u32 column) {
    Strip sums;
    if constexpr (kPaired) start_strips<kHasValues>(sums, column + (own_offset() ^ kStripColumns));
    turn();
    if constexpr (kPaired) {
      wait_products<0>(sums);
      exchange_.send(scatter_.round(sums));
    }
    start_strips<kHasValues>(sums, column + own_offset());
    scatter_.add(turned_);
    wait_products<0>(sums);
    made_ = scatter_.round(sums);
  }

  /// One product makes the step's strips. The peer's last strip arrives during the additions, and nothing
  /// waits for the turned strip until the next step.
  template <bool kHasValues>
  __device__ void make_together(u32 column) {
    Accumulator<kStepColumns> sums;
    start_strips<kHasValues>(sums, column);
    scatter_.add(turned_);
    turn();
    wait_products<0>(sums);

    const Strip* strips = reinterpret_cast<const Strip*>(&sums);
    made_ = scatter_.round(strips[0]);
    if constexpr (kPaired) {
      RoundedStrip other = scatter_.round(strips[1]);
#pragma unroll
      for (int i = 0; i < made_.kSize; ++i) {
        const u32 first = made_.pairs[i];
        made_.pairs[i] = cluster_rank() == 0 ? first : other.pairs[i];
        other.pairs[i] = cluster_rank() == 0 ? other.pairs[i] : first;
      }
      pin(made_);
      exchange_.send(other);
    }
  }

  SharedPlan<Traits>& shared_;
  KeyOperands operands_;
  RoundedStrip made_ = {};
  StripRows turned_ = {};
  Scatter<Traits, kFixedPoint, kStepColumns, kSteps> scatter_;
  Exchange<Traits> exchange_;
};

template <class Traits, bool kFixedPoint, bool kPaired>
__device__ void serve_table(const MlaBackwardParams& params, SharedPlan<Traits>& shared, u32 tiles) {
  if (tiles == 0) return;
  shared.pacer.await_turn(params.pacing, kFirstOwnBarrier + 2);
  shared.q_filled.wait(0);
  shared.dout_filled.wait(0);
  Scatterer<Traits, kFixedPoint, kPaired>(shared).run(params.dkv, tiles);
  shared.pacer.end(params.pacing);
}

}  // namespace foveal::hopper::mla_backward_roles
