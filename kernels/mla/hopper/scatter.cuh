// How a warp of the summer adds its 16 rows of each panel of dKV to the table, as floats or in fixed point.
#pragma once

#include "mla/hopper/backward_plan.cuh"

namespace foveal::hopper::mla_backward_roles {

/// It holds a panel in registers, which lets the scorer run one more panel ahead.
template <class Traits, bool kFixedPoint, bool kPaired>
class Scatter {
 public:
  __device__ Scatter(const MlaTable& table, SharedPlan<Traits>& shared, u32 tiles)
      : table_(table),
        passage_(shared.stages, shared.rings),
        messages_(first_message<Traits>(tiles)),
        unit_(shared.scales().unit * power_of_two(1 - exponent_above(shared.scales().dkv))) {}

  /// Slots past the last hold zeros, which go to the warp's first key: a test for each addition would cost
  /// more. That key is -1 only if the warp has none.
  __device__ void aim(const WarpKeys& keys) {
    const WarpKeys padded = keys.padded();
#pragma unroll
    for (int i = 0; i < Turned::kRows; ++i) keys_[i] = padded[Turned::row(i)];
  }

  /// Takes a panel from the passage.
  __device__ void take(u32 tile, u32 panel) {
    take(tile, panel, [] {});
  }

  /// Adds the held panel, and takes the next. Half of the additions hide the latency of the reads.
  __device__ void add_held_and_take(u32 tile, u32 panel) {
    constexpr int kHalf = Turned::kRows / 2;
    add_held<0, kHalf>(panel - 1);
    take(tile, panel, [&] { add_held<kHalf>(panel - 1); });
  }

  /// Adds some of the lane's rows of the held panel, which has this number.
  template <int kBegin = 0, int kEnd = PassageOf<kFixedPoint, kPaired>::Turned::kRows>
  __device__ void add_held(u32 panel) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const u32 column = panel * kPanelColumns + strip * kStripColumns + own_column_;
      if (keys_[0] < 0 || (Traits::kKeyDim % kPanelColumns != 0 && column >= Traits::kKeyDim)) continue;
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i) {
        add(table_.sums + column + u64{static_cast<u32>(keys_[i])} * Traits::kKeyDim,
            held_[strip].pairs + Turned::kRowPairs * i);
      }
    }
    __syncwarp();
  }

  __device__ void skip_gradients(u32 tile) const { passage_.skip(first_message<Traits>(tile)); }

  /// Frees the stage that holds a tile's dS.
  __device__ void release_gradients(u32 tile) const {
    passage_.release(first_message<Traits>(tile), messages_);
  }

 private:
  using Element = typename Traits::Element;
  using Turned = typename PassageOf<kFixedPoint, kPaired>::Turned;
  static constexpr int kStrips = kPaired ? 1 : 2;

  __device__ void take(u32 tile, u32 panel, auto while_reading) {
    const u32 message = first_message<Traits>(tile) + 1 + panel;
    Turned strips[2];
    passage_.read(strips, message);
    while_reading();
    passage_.release(message, messages_, strips);
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < Turned::kSize; ++i)
        strips[0].pairs[i] = Element::add(strips[0].pairs[i], strips[1].pairs[i]);
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) held_[i] = strips[i];
  }

  __device__ void add(float* to, const u32* pairs) const {
    const float2 low = Element::unpack(pairs[0]);
    if constexpr (kFixedPoint) {
      add_fixed_point(to, to_fixed_point(low, kUnitsPerOne<Element>));
    } else {
      const float2 high = Element::unpack(pairs[1]);
      const float unit = kHasNarrowRange<Element> ? unit_ : 1.f;
      add_four_floats(to, {low.x * unit, low.y * unit, high.x * unit, high.y * unit});
    }
  }

  const MlaTable& table_;
  const PassageOf<kFixedPoint, kPaired> passage_;
  const u32 messages_;
  const float unit_;  // undoes the scales of fp16
  const u32 own_column_ = Turned::column() + (kPaired ? cluster_rank() * kStripColumns : 0);
  int keys_[Turned::kRows];
  Turned held_[kStrips];
};

}  // namespace foveal::hopper::mla_backward_roles
