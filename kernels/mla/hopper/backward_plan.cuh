// What the two warpgroups of the latent attention backward share.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "mla/hopper/fixed_point.cuh"
#include "mla/hopper/pacing.cuh"
#include "mla/hopper/strips.cuh"
#include "mla/range.cuh"

namespace foveal::hopper::mla_backward_roles {

enum NamedBarrier {
  kGradientsWritten = 1,  // by the scorer: dS
  kGradientsUsed,         // by all products of dQ
  kAmongScorer,
  kAmongSummer,
};
inline constexpr int kTwoWarpgroups = 2 * kWarpgroupThreads;

/// The keys are loaded, and dQ is summed, in three parts. The last ones may be empty.
inline constexpr int kParts = 3;

/// The first panel of a part.
template <class Traits>
constexpr int part_begin(int part) {
  return smaller(part * ceil_div(Traits::kKeyPanels, kParts), Traits::kKeyPanels);
}

/// A tile's messages in the passage are dS and then the panels of dKV.
template <class Traits>
constexpr u32 first_message(u32 tile) {
  return tile * (1 + Traits::kKeyPanels);
}

/// A lane adds 16 bytes at a time, but only 8 in fixed point.
template <bool kFixedPoint, bool kPaired>
using PassageOf = Passage<kPaired, kFixedPoint ? 16 : 8>;

/// Q and dO. Each panel of dO lies below the same panel of Q, so that one product gives both S and dP.
template <class Traits>
struct StackedRows {
  static constexpr int kPanels = Traits::kKeyPanels + Traits::kValuePanels;
  MlaPanel panels[kPanels];

  static constexpr int of_q(int panel) { return panel + smaller(panel, Traits::kValuePanels); }
  static constexpr int of_dout(int panel) { return 2 * panel + 1; }

  /// Of dO, as in `Tile`.
  __device__ uint4 chunk(int row, int chunk) const {
    return panels[of_dout(chunk / 8)].chunk(row, chunk % 8);
  }
};

/// Two neighbouring rows. An LSE of +inf gives a row no weights.
struct alignas(16) RowPair {
  float lse[2];
  float delta[2];
};

template <class Traits>
struct SharedPlan {
  // `Operands` counts panels through these three, so they must follow one another.
  StackedRows<Traits> rows;
  Tile<kMlaKeys, Traits::kKeyDim> kv;
  MlaPanel stages[2];  // of the passage
  RowPair row_pairs[kMlaHeads / 2];
  float factors[kMlaKeys];          // in fixed point: on the key's dKV, before it is rounded
  unsigned char viewers[kMlaKeys];  // in a group: bit i says that its query i sees the key
  GradScales own_scales;
  Pacer pacer;
  Ring<2> rings[4];  // of the passage, for each warp
  Barrier q_filled;
  Barrier dout_filled;
  Barrier kv_filled[kParts];
  Barrier tile_described;  // its keys' factors and viewers, and with the first tile the rows

  __device__ GradScales scales() const { return scales_at<typename Traits::Element>(&own_scales); }
  /// dS, as [key, head].
  __device__ MlaPanel& gradients(u32 tile) { return stages[first_message<Traits>(tile) % 2]; }
};

/// The plan's panels from some column on, as operands of a tile's products.
template <class Traits>
class Operands {
 public:
  template <bool kTransposed>
  using Operand = SharedOperand<kMlaKeys, kTransposed>;

  /// The offset is zero. It keeps the compiler from holding every descriptor in a register over the loop.
  __device__ Operands(const SharedPlan<Traits>& shared, u32 tile)
      : origin_(shared.rows.panels[0].rows().start + (tile >> 31)), tile_(tile) {}

  template <bool kTransposed>
  __device__ Operand<kTransposed> q(int column) const {
    return {at(Rows::of_q(column / kPanelColumns), column)};
  }
  __device__ Operand<true> dout(int column) const {
    return {at(Rows::of_dout(column / kPanelColumns), column)};
  }
  template <bool kTransposed>
  __device__ Operand<kTransposed> kv(int column) const {
    return {at(Rows::kPanels + column / kPanelColumns, column)};
  }
  __device__ Operand<true> gradients() const {
    return {at(Rows::kPanels + Traits::kKeyPanels + first_message<Traits>(tile_) % 2, 0)};
  }

 private:
  using Rows = StackedRows<Traits>;

  __device__ u32 at(u32 panel, int column) const {
    return origin_ + panel * (MlaPanel::kBytes / 16) + column % kPanelColumns / 8;
  }

  u32 origin_;
  u32 tile_;
};

/// A warpgroup's sums of one part of dQ.
template <class Traits, int kPart>
class QueryGradients {
 public:
  static constexpr int kPanels = part_begin<Traits>(kPart + 1) - part_begin<Traits>(kPart);
  static constexpr bool kExists = kPanels > 0;

  __device__ void clear() {
    if constexpr (kExists) sums_.clear();
  }

  /// dQ += dS K
  __device__ void start(Operands<Traits> operands) {
    if constexpr (kExists) {
      start_product<Element, kMlaKeys>(sums_, operands.gradients(), operands.template kv<true>(kColumn),
                                       Sum::kAdd);
    }
  }

  template <class Item>
  __device__ void write(const HeadRows& dq, const Item& item, float unit) {
    if constexpr (kExists) {
      wait_products<0>(sums_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 thread = thread_index_anew();
        u16* row = item.is_real(half, thread)
                       ? dq.row(item.query(half, thread), item.head(half, thread)) + kColumn
                       : nullptr;
        store_row<Element>(sums_, half, unit, false, row, Traits::kKeyDim - kColumn);
      }
    }
  }

 private:
  using Element = typename Traits::Element;
  static constexpr int kColumn = part_begin<Traits>(kPart) * kPanelColumns;

  Accumulator<larger(kPanels, 1) * kPanelColumns> sums_;
};

}  // namespace foveal::hopper::mla_backward_roles
