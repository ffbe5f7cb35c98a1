// What the roles of the flash attention backward share: traits, work items and shared memory.
// backward.cuh explains the schedule.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "flash/hopper/backward_parts.cuh"
#include "flash/hopper/backward_sums.cuh"
#include "flash/hopper/bounded_rows.cuh"
#include "flash/keys.cuh"

namespace foveal::hopper {

template <class Element_, class Score_, class Mask_, FlashBackwardPlan kPlan>
struct FlashBackwardTraits {
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kHeadDim = kPlan.head_dim;
  static constexpr int kValueDim = kPlan.value_dim;
  static constexpr bool kMakesDv = kPlan.makes_dv;
  static constexpr bool kMakesDkDq = kPlan.makes_dk_dq;
  static constexpr int kStepRows = kPlan.step_rows;
  static constexpr int kStages = kPlan.stages;
  static constexpr int kScoreGradStages = kPlan.score_grad_stages;
  static constexpr int kPieceColumns = kPlan.piece_columns;
  static constexpr int kSumSlots = kPlan.sum_slots;
  static constexpr bool kKeysInRegisters = kPlan.keys_in_registers;
  static constexpr bool kValuesInRegisters = kPlan.values_in_registers;
  static constexpr bool kStartsBoth = kPlan.starts_both;
  static constexpr bool kHasEarlyRing = kPlan.has_early_ring;
  static constexpr bool kOverlapsSteps = kPlan.overlaps_steps;
  static_assert(!(kStartsBoth && kHasEarlyRing), "dO is given back before S starts");

  static constexpr bool kTakesNotes = Mask::kIsListed || Score::kReadsPair;
  static constexpr int kKeys = kBackwardKeys;
  static constexpr int kSteps = kQueryTileRows / kStepRows;
  static constexpr int kVisitsInFlight = ceil_div(kStages - 1, kSteps) + 1;
  static constexpr int kPieces = ceil_div(kHeadDim, kPieceColumns);
  using Sums = backward::SumPiece<kPieceColumns>;
  using Route = backward::SumRoute<Sums, kPieces, kSumSlots>;

  static constexpr int kKeyRegisters = kPieceColumns > 64 ? 200 : 208;
  static constexpr int kQueryRegisters = kPieceColumns > 64 ? 80 : 64;
  static constexpr int kProducerRegisters = 32;
};

namespace backward {

/// One tile of keys for one head of the schedule. A negative number of turns ends the block.
template <class Traits>
struct Work : KeyTile<Traits> {
  u32 visits_before;  // in this block's earlier items
  int turns;          // how many of the walk's visits it makes
  int first_visit;    // from which the roles go round; below, "first" means visit 0
  KeyGradPart part;

  int query_rows;  // to write, from row 0 of the sequence
  int real_query_rows;
  RowCoordinates queries;  // of row 0
  RowCoordinates keys;

  QueryTileStats* stats;           // of the first visit
  Traits::Sums* sums;              // of the first visit; those of each later one lie before it
  const SelectionTile* selection;  // of the first visit
  u16* dq;                         // of row 0 of the first head

  __device__ bool is_stop() const { return turns < 0; }
};

/// What the loader tells the key warpgroups of a step, where they cannot work it out cheaply.
struct StepNote {
  int head;
  short has_bits;
  short is_cut;
};

template <class Traits, bool = Traits::Score::kStagesBias>
struct BiasStages {
  static constexpr u32 kBiasBytes = 0;
};

template <class Traits>
struct BiasStages<Traits, true> {
  static constexpr u32 kBiasBytes = tile_bytes(Traits::kStepRows, kBackwardKeys);
  Tile<Traits::kStepRows, kBackwardKeys> bias[Traits::kStages];
};

template <class Traits>
struct SharedPlan : BiasStages<Traits> {
  // The pass for dV alone has the smallest tiles in place of those that it does not use.
  static constexpr int kKeysForDk = Traits::kMakesDkDq ? kBackwardKeys : 8;

  Tile<kBackwardKeys, Traits::kHeadDim> k;
  Tile<kKeysForDk, Traits::kValueDim> v;
  Tile<Traits::kStepRows, Traits::kHeadDim> q[Traits::kStages];
  Tile<Traits::kStepRows, Traits::kValueDim> dout[Traits::kStages];
  Tile<kKeysForDk, kQueryTileRows> score_grads[Traits::kScoreGradStages];  // dSᵀ
  Traits::Route sum_route;
  QueryTileStats stats[Traits::kVisitsInFlight];  // loaded with the first step of a visit
  alignas(16) u16
      selected[Traits::kStages][Traits::kStepRows / 32][Traits::Mask::kHasBits ? 2 * kWarpgroupThreads : 1];

  Ring<1> k_ring;
  Ring<1> v_ring;
  Ring<Traits::kStages> query_ring;
  Ring<Traits::kHasEarlyRing ? Traits::kStages : 1> early_ring;  // for dO
  Ring<Traits::kScoreGradStages> score_grad_ring;
  Mailbox<Work<Traits>, 3> work;
  StepNote notes[Traits::kStages];
};

__device__ inline Visit visit_of(const FlashBackwardParams& params, u32 visit) {
  return {visit, static_cast<u32>(params.heads_per_item)};
}

template <class Traits>
__device__ auto* sums_of_visit(const FlashBackwardParams& params, const Work<Traits>& work, int visit) {
  const int tile = visit_of(params, visit).tile;
  const int skipped = (work.walk.tiles_down(tile) - tile) * params.heads_per_item;
  return work.sums - i64{visit + skipped} * Traits::kPieces;
}

/// The arrival counter of this visit's tile of dQ.
template <class Traits>
__device__ int* arrivals_of(const FlashBackwardParams& params, const Work<Traits>& work, Visit visit) {
  const i64 tiles_down = work.walk.tiles_down(visit.tile);
  return &work.stats[visit.head - tiles_down * (params.schedule.heads * params.heads_per_item)].arrivals;
}

}  // namespace backward
}  // namespace foveal::hopper
