// The producers of the flash attention forward. One warp draws the items and posts them to the others, and
// three load Q, K and V. The one for K also loads the bias, if that is staged.
#pragma once

#include "flash/hopper/forward_shared.cuh"

namespace foveal::hopper::forward {

/// The next items are drawn when so many tiles of K remain to be loaded.
inline constexpr int kLeadTiles = 3;

template <class Traits>
__device__ void describe_work(const FlashForwardParams& params, u32 ticket, Work<Traits>& work) {
  const Sequences& all = params.sequences;
  const int rows = Traits::kSkipsTiles || Traits::kMayPair ? all.query_tile_rows : Traits::kQueries;
  const Placement placement =
      place<Side::kQueries, Traits::kQueries, Traits::Score::kStagesBias>(all, params.schedule, ticket, rows);
  const auto& [sequence, head, rank, tiles] = placement;
  if (tiles == 0) {
    work.walk.key_end = 0;
    return;
  }
  const int row = work.describe(params, placement, rows);
  work.queries = locate_row(all.packed, sequence.batch, sequence.queries, head, row);
  work.keys = locate_row(all.packed, sequence.batch, sequence.keys, head / params.heads_per_kv, 0);
  if constexpr (Traits::kSkipsTiles)
    work.part_count = ceil_div<u32>(smaller(work.rows, rows), kWarpgroupRows);
}

/// One thread calls this. Even the first ticket is drawn: a block that waits for a free SM must not hold back
/// a long item. Without a counter, no block has more than one.
template <class Traits>
__device__ void draw_work(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  for (u32 item = 0;; ++item) {
    u32 ticket = (item * gridDim.x + blockIdx.x) >> Traits::is_paired();
    if (Traits::first_part() > 0) {
      ticket = shared.tickets.receive(item);
    } else {
      if (params.schedule.ticket) ticket = atomicAdd(params.schedule.ticket, 1);
      if (Traits::is_paired()) shared.tickets.send(item, ticket);
    }
    Work<Traits>& work = shared.work.draft(item);
    describe_work<Traits>(params, ticket, work);
    const bool is_stop = work.is_stop();
    shared.work.send(item);
    if (is_stop) return;
    shared.wants_work.wait(item);
  }
}

/// To describe an item takes longer than to compute a short one of narrow heads. Those come in batches, and a
/// whole warp calls this instead: a lane describes each item, and then a lane each of its parts.
template <class Traits>
__device__ void draw_batches(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  static_assert(kLargestBatch * kMostItemParts <= 32);
  const int batch = params.schedule.batch;
  const int place = lane_index() / kMostItemParts;
  const int part = lane_index() % kMostItemParts;
  for (u32 round = 0;; ++round) {
    u32 ticket = round * gridDim.x + blockIdx.x;
    if (params.schedule.ticket && lane_index() == 0) ticket = atomicAdd(params.schedule.ticket, batch);
    ticket = uniform(ticket) + place;
    const u32 item = round * batch + place;
    Work<Traits>* work = place < batch ? &shared.work.draft(item) : nullptr;
    if (work && part == 0) describe_work<Traits>(params, ticket, *work);
    __syncwarp();
    const bool is_stop = work && work->is_stop();
    if (work && !is_stop) work->describe_part(params.band, part);
    if (work) shared.work.send(item);
    if (__any_sync(kAllLanes, is_stop)) return;
    shared.wants_work.wait(round);
  }
}

/// Loads the tile of K or V that begins at `key`. The blocks of a pair load every other panel, for both.
template <class Traits, class Buffer>
__device__ void load_key_tile(const TensorMap& map, RowCoordinates keys, int key, Buffer* tiles,
                              Ring<Traits::kStages>& ring, u32 use) {
  Barrier& filled = ring.acquire(use, Buffer::kBytes);
  keys.row += key;
  if (Traits::is_paired()) {
    load_rows_for_pair(tiles[ring.stage(use)], filled, map, keys, cluster_rank());
  } else {
    load_rows(tiles[ring.stage(use)], filled, map, keys);
  }
}

/// A block of a pair must stay until the other has released its last tiles.
template <class Traits>
__device__ void outlast_releases(Ring<Traits::kStages>& ring, u32 uses) {
  if (!Traits::is_paired()) return;
  for (int stage = 0; stage < Traits::kStages; ++stage) ring.wait_free(uses + stage);
}

template <class Traits>
__device__ void load_keys(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.k);
  u32 use = 0;
  shared.work.for_each([&](u32 item, const Work<Traits>& work) {
    const RowCoordinates keys = work.keys;
    const int end = work.walk.key_end;
    bool must_ask = !Traits::kDrawsBatches || (item & (params.schedule.batch - 1)) == 0;
    for (int step = work.walk.key_begin; step < end; step = work.walk.after(step), ++use) {
      if (must_ask && end - step <= kLeadTiles * Traits::kKeys) {
        shared.wants_work.arrive();
        must_ask = false;
      }
      const int key = work.walk.key_at(step);
      load_key_tile<Traits>(params.k, keys, key, shared.k, shared.k_ring, use);
      if constexpr (Traits::Score::kStagesBias) {
        auto& tile = shared.bias[shared.bias_ring.stage(use)];
        load_rows(tile, shared.bias_ring.acquire(use, tile.kBytes), params.bias, work.queries, key);
      }
    }
  });
  outlast_releases<Traits>(shared.k_ring, use);
}

template <class Traits>
__device__ void load_values(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.v);
  u32 use = 0;
  shared.work.for_each([&](u32, const Work<Traits>& work) {
    const RowCoordinates keys = work.keys;
    const int end = work.walk.key_end;
    for (int step = work.walk.key_begin; step < end; step = work.walk.after(step), ++use)
      load_key_tile<Traits>(params.v, keys, work.walk.key_at(step), shared.v, shared.v_ring, use);
  });
  outlast_releases<Traits>(shared.v_ring, use);
}

/// Deals the parts of the items to the warpgroups, in rotation.
template <class Traits>
__device__ void load_queries(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.q);
  u32 dealt = 0;
  shared.work.for_each([&](u32, const Work<Traits>& work) {
    const auto rows_of = [first = work.queries](int part) {
      return RowCoordinates{first.outer, first.head,
                            first.row + (Traits::first_part() + part) * kWarpgroupRows};
    };
    int parts = Traits::kWarpgroups;
    if constexpr (Traits::kSkipsTiles) parts = work.part_count;
    if constexpr (!Traits::kQueriesInRegisters) {
#pragma unroll 1
      for (int part = 0; part < parts; ++part) prefetch_rows<Traits::kHeadDim>(params.q, rows_of(part));
    }
#pragma unroll 1
    for (int part = 0; part < parts; ++part, ++dealt) {
      const u32 warpgroup = dealt % Traits::kWarpgroups;
      const u32 turn = dealt / Traits::kWarpgroups;
      auto& ring = shared.q_rings[warpgroup];
      auto& tile = shared.q[warpgroup][ring.stage(turn)];
      load_rows(tile, ring.acquire(turn, tile.kBytes), params.q, rows_of(part));
    }
  });
}

}  // namespace foveal::hopper::forward
