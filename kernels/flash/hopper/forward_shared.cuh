// What the roles of the flash attention forward share: its traits, its work items and its shared memory.
#pragma once

#include "arch/sm90/cluster.cuh"
#include "arch/sm90/store_rows.cuh"
#include "flash/hopper/bounded_rows.cuh"
#include "flash/hopper/params.hpp"
#include "flash/queries.cuh"

namespace foveal::hopper {

template <class Element_, class Score_, class Mask_, FlashForwardPlan kPlan>
struct FlashForwardTraits {
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kHeadDim = kPlan.head_dim;
  static constexpr int kValueDim = kPlan.value_dim;
  static constexpr int kWarpgroups = kPlan.warpgroups;
  static constexpr int kKeys = kPlan.tile_keys;
  static constexpr int kStages = kPlan.stages;
  static constexpr int kQueryStages = kPlan.query_stages;
  static constexpr bool kQueriesInRegisters = kPlan.queries_in_registers;
  static constexpr bool kSkipsTiles = kPlan.skips_tiles;
  static constexpr bool kRoundsEarly = kPlan.rounds_early;
  static constexpr bool kMayPair = kPlan.may_pair;

  /// Of an item, unless the launch chooses more.
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr bool kDrawsBatches = kWarpgroups == 3;
  /// Narrow heads are bound by the number of instructions, and have shared memory to spare.
  static constexpr bool kStagesOut = kWarpgroups == 3;
  static constexpr bool kNarrowsTiles = kSkipsTiles && Score::kIsPlain && !Mask::kHasBits;
  static constexpr int kComputeRegisters = kWarpgroups == 2 ? 240 : 160;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 24 : 32;

  /// Whether the block shares its items, and their K and V, with the other of a cluster of two.
  static __device__ bool is_paired() { return kMayPair && cluster_size() == 2; }
  /// The first of an item's parts that is this block's.
  static __device__ int first_part() { return kMayPair ? cluster_rank() * kWarpgroups : 0; }
};

namespace forward {

/// What 64 of an item's queries see.
struct alignas(16) Part {
  KeyRange keys;
  KeyRange full;     // All of its rows see these keys.
  u32 tiles_before;  // of the item's, outside `keys`
  u32 tiles_after;
};

template <bool kSkipsTiles>
struct Parts {};

template <>
struct Parts<true> {
  Part parts[kMostItemParts];
  int part_count;  // that have rows to write
};

/// An empty range of keys ends the block.
template <class Traits>
struct Work : QueryTile<Traits>, Parts<Traits::kSkipsTiles> {
  RowCoordinates queries;
  RowCoordinates keys;  // of key 0

  __device__ bool is_stop() const { return this->walk.key_end == 0; }

  static __device__ u32 tiles_to(u32 key) { return ceil_div<u32>(key, Traits::kKeys); }
  __device__ u32 tiles() const { return tiles_to(this->walk.key_end - this->walk.key_begin); }

  /// The keys that all of the 64 rows from `first_row` see.
  __device__ KeyRange full_keys(const Band& band, int first_row) const {
    const auto& walk = this->walk;
    return {walk.full_begin(band, first_row + kWarpgroupRows - 1), walk.full_end(band, first_row)};
  }

  __device__ void describe_part(const Band& band, int part) {
    const auto& walk = this->walk;
    const int first = part * kWarpgroupRows;
    const KeyRange own = walk.part(band, first, smaller(first + kWarpgroupRows, this->real_rows));
    this->parts[part] = {own, full_keys(band, first), tiles_to(own.begin - walk.key_begin),
                         tiles_to(walk.key_end) - tiles_to(own.end)};
  }
};

/// The tickets that the first block of a pair draws for both. The rings of K and V keep it from getting so
/// far ahead that it overwrites one.
class PairTickets {
 public:
  __device__ void init() {
    for (Barrier& barrier : sent_) barrier.init(1);
  }

  __device__ void send(u32 item, u32 ticket) {
    Peer(1).send(shared_address(&slots_[item % kSlots]), uint4{ticket}, sent_[item % kSlots]);
  }

  __device__ u32 receive(u32 item) {
    sent_[item % kSlots].arrive_expecting(sizeof(uint4));
    sent_[item % kSlots].wait_for_peer(item / kSlots);
    return slots_[item % kSlots].x;
  }

 private:
  static constexpr int kSlots = 8;

  uint4 slots_[kSlots];
  Barrier sent_[kSlots];
};

template <class Traits, bool = Traits::Score::kStagesBias>
struct BiasStages {};

template <class Traits>
struct BiasStages<Traits, true> {
  Tile<Traits::kQueries, Traits::kKeys> bias[Traits::kStages];
};

template <class Traits, bool = Traits::kStagesOut>
struct OutStages {};

template <class Traits>
struct OutStages<Traits, true> {
  RowStage out[4 * Traits::kWarpgroups];
};

template <class Traits>
struct SharedPlan : BiasStages<Traits>, OutStages<Traits> {
  Tile<kWarpgroupRows, Traits::kHeadDim> q[Traits::kWarpgroups][Traits::kQueryStages];
  Tile<Traits::kKeys, Traits::kHeadDim> k[Traits::kStages];
  Tile<Traits::kKeys, Traits::kValueDim> v[Traits::kStages];
  Ring<Traits::kQueryStages> q_rings[Traits::kWarpgroups];
  Ring<Traits::kStages> k_ring;
  Ring<Traits::kStages> v_ring;
  Mailbox<Work<Traits>, 2 * kLargestBatch> work;
  Barrier wants_work;  // a phase for each batch of items
  Ring<Traits::kStages> bias_ring;
  PairTickets tickets;
};

}  // namespace forward
}  // namespace foveal::hopper
