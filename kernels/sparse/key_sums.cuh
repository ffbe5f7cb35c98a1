// dK = dSᵀ Q and dV = Pᵀ dO, from the weights that `gather_backward` left. The back ends differ in how they
// load.
//
// A CTA holds one of the two for a tile of keys, and streams past it the Q or dO of the queries that visit
// the tile. The 16 heads of a visit are the depth of one product, which a warp skips if the query sees none
// of its 16 keys.
#pragma once

#include "arch/sm80/mma.cuh"
#include "sparse/items.cuh"
#include "sparse/prepare.cuh"

namespace foveal::sparse {

/// What a visit brings for one group of heads.
template <int kWidth>
struct VisitData {
  portable::Tile<kWarpHeads, kWidth> rows;
  uint4 weights[2 * kTileKeys];  // of the keys that it sees, without gaps
};

/// Finds the weights of an item's visits, for one group of heads.
class ItemWeights {
 public:
  __device__ ItemWeights(const GatherBackwardParams& params, const HeldItem& item, int part)
      : positions_(params.weights.positions) {
    const ForwardParams& forward = params.backward.forward;
    const int group = (item.kv_head - forward.chunk.first_head) * ceil_div(forward.group, kWarpHeads) + part;
    const u32* words = item.pass == 0 ? params.weights.score_grads : params.weights.probabilities;
    first_ = reinterpret_cast<const uint4*>(words + params.weights.first_word(forward.chunk, group, 0));
  }

  __device__ const uint4* of(Visit visit) const {
    return first_ + 2 * (i64{visit.query} * positions_ + visit.position);
  }

 private:
  const uint4* first_;
  int positions_;
};

/// A warp's 16 rows of dK or dV.
template <class Element, KeySumsPlan kPlan>
class WarpSums {
 public:
  using Stage = VisitData<kPlan.width>[kPlan.step_visits];

  /// `zeros` lies in shared memory.
  __device__ WarpSums(const HeldItem& item, const uint4& zeros)
      : item_(item), zeros_(shared_address(&zeros)) {
    sums_.clear();
  }

  /// Looks at the visits of some steps ahead, if it is time to. The steps come in order.
  __device__ void look_at(int step) {
    if (step % kLookedSteps != 0) return;
    const int index = step * kPlan.step_visits + lane_index();
    const KeyMask& mask = item_.masks[smaller(index, item_.count - 1)];
    KeyMask earlier = {};
    add_keys(earlier, 0, thread_index_anew() / 32 * 16);
#pragma unroll
    for (int word = 0; word < kTileKeys / 32; ++word) earlier.words[word] &= mask.words[word];
    const u32 keys = item_.of_warp(mask);
    found_ = keys | count_keys(earlier) << 16;
    active_ = __ballot_sync(kAllLanes, index < item_.count && keys != 0);
  }

  __device__ void add(int step, const Stage& stage) {
    const int first_lane = step % kLookedSteps * kPlan.step_visits;
#pragma unroll 1
    for (u32 left = active_ >> first_lane & ((1u << kPlan.step_visits) - 1); left != 0; left &= left - 1) {
      const int visit = __ffs(left) - 1;
      add_visit(stage[visit], __shfl_sync(kAllLanes, found_, first_lane + visit));
    }
  }

  /// All warps that hold sums call it.
  __device__ void finish(const GatherBackwardParams& params) const {
    const BackwardParams& backward = params.backward;
    const ForwardParams& forward = backward.forward;
    const Lifts<Element> lifts(backward, item_.kv_head);
    const bool is_dk = item_.pass == 0;
    item_.in_turn(params.index, [&] {
      item_.add_rows(sums_, is_dk ? lifts.unit(forward.scale) : 1.f / lifts.kProbabilities,
                     is_dk ? backward.dk : backward.dv, forward.kv_heads,
                     is_dk ? forward.key_dim : forward.value_dim);
    });
  }

 private:
  static constexpr u32 kLookedSteps = 32 / kPlan.step_visits;

  __device__ void add_visit(const VisitData<kPlan.width>& data, u32 found) {
    const u32 own_bit = 1u << lane_index() % 16;
    const int position = (found >> 16) + __popc(found & (own_bit - 1));
    const u32 own = shared_address(&data.weights[2 * position + lane_index() / 16]);
    Fragment<kWarpHeads> weights;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(weights.pairs[0]), "=r"(weights.pairs[1]), "=r"(weights.pairs[2]),
                   "=r"(weights.pairs[3])
                 : "r"(found & own_bit ? own : zeros_)
                 : "memory");
    portable::add_product<Element, kWarpHeads>(sums_, weights, data.rows.columns());
  }

  const HeldItem& item_;
  u32 zeros_;
  Accumulator<kPlan.width> sums_;
  u32 found_ =
      0;  // of this lane's visit: a bit for each of the warp's keys, and the count of keys below those
  u32 active_ = 0;  // a bit for each lane whose visit sees any
};

}  // namespace foveal::sparse
