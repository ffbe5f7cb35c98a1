// The thread of the flash attention backward that draws work items and loads their tiles.
#pragma once

#include "flash/hopper/backward_shared.cuh"

namespace foveal::hopper::backward {

/// Narrows an item to one run of its visits. `cut` counts the runs of all items that are cut.
template <class Traits>
__device__ void cut_work(Work<Traits>& work, u32 cut, u32 cuts) {
  const u32 index = cut % cuts;
  const u32 shortest = work.walk.visits / cuts;
  const u32 longer = work.walk.visits % cuts;
  work.first_visit = index * shortest + smaller(index, longer);
  work.turns = shortest + (index < longer);
  work.part = {static_cast<int>(cut / cuts), static_cast<int>(index), static_cast<int>(cuts)};
}

template <class Traits>
__device__ void describe_work(const FlashBackwardParams& params, u32 ticket, Work<Traits>& work) {
  const Sequences& all = params.sequences;
  const int cut = Traits::Mask::kIsListed ? -1 : static_cast<int>(ticket) - params.parts.first_cut_item;
  const u32 item = cut < 0 ? ticket : params.parts.first_cut_item + cut / params.parts.cuts;
  const auto [sequence, head, turn, tiles] =
      place<Side::kKeys, kBackwardKeys, Traits::Score::kStagesBias>(all, params.schedule, item);
  if (tiles == 0) {
    work.turns = -1;
    return;
  }
  const auto& [queries, keys, batch, first_shared_tile, number] = sequence;
  const int rank = work.walk.tile_of_rank(params, batch, head, turn);
  const int key = rank * kBackwardKeys;
  const int heads = params.heads_per_item;
  const int kv_head = head / params.items_per_kv;

  work.describe(params, sequence, head, key);
  work.keys = locate_row(all.packed, batch, keys, kv_head, key);

  work.query_rows = queries.extent;
  work.real_query_rows = queries.length;
  work.queries = locate_row(all.packed, batch, queries, head * heads, 0);
  work.dq = static_cast<u16*>(params.dq.data) + params.dq.offset(batch, queries.start, head * heads);

  work.walk.describe(params, sequence, head, rank, heads);
  work.turns = work.walk.visits;
  work.first_visit = 0;
  work.part = {(keys.first_tile + rank) * (params.schedule.heads / params.items_per_kv) + kv_head,
               head % params.items_per_kv, params.writes_partials ? 1 : params.items_per_kv};
  if constexpr (!Traits::Mask::kIsListed) {
    if (params.aligns_visits) work.first_visit = work.walk.first_visit(params.band, sequence, heads);
    if (cut >= 0) cut_work(work, cut, params.parts.cuts);
  }
  const int top_tile = work.walk.top_row / kQueryTileRows;
  const int query_heads = params.schedule.heads * heads;
  const int query_tiles = ceil_div(queries.length, kQueryTileRows);
  work.stats = params.stats + i64{queries.first_tile + top_tile} * query_heads + head * heads;
  work.selection = params.selection.of(queries.first_tile + top_tile, rank);
  const i64 last_sum =
      i64{first_shared_tile} * query_heads + (i64{head} * query_tiles + top_tile + 1) * heads - 1;
  work.sums = reinterpret_cast<Traits::Sums*>(params.sums) + last_sum * Traits::kPieces;
}

template <class Traits>
__device__ void load_keys_and_values(const FlashBackwardParams& params, SharedPlan<Traits>& shared,
                                     const Work<Traits>& work, u32 item) {
  const RowCoordinates at = work.keys;
  if constexpr (Traits::kMakesDkDq) {
    load_rows(shared.v, shared.v_ring.acquire(item, shared.v.kBytes), params.v, at);
  }
  load_rows(shared.k, shared.k_ring.acquire(item, shared.k.kBytes), params.k, at);
}

template <class Traits>
__device__ void draw_work_and_load(const FlashBackwardParams& params, SharedPlan<Traits>& shared) {
  constexpr u32 kSelectionBytes = Traits::Mask::kHasBits ? sizeof(shared.selected[0]) : 0;
  constexpr u32 kStepBytes = sizeof(shared.q[0]) + (Traits::kHasEarlyRing ? 0 : sizeof(shared.dout[0])) +
                             SharedPlan<Traits>::kBiasBytes;
  u32 use = 0;
  u32 visits = 0;
  for (u32 item = 0;; ++item) {
    // An item waits only for one with a lower ticket. Drawing even the first ticket, instead of using the
    // block's index, ensures that its block is running.
    Work<Traits>& work = shared.work.draft(item);
    describe_work<Traits>(params, atomicAdd(params.schedule.ticket, 1), work);
    work.visits_before = visits;
    shared.work.send(item);
    if (work.is_stop()) return;
    visits += work.turns;

    prefetch_rows<Traits::kHeadDim>(params.k, work.keys);
    if constexpr (Traits::kMakesDkDq) {
      prefetch_rows<Traits::kValueDim>(params.v, work.keys);
    }
    if (work.turns == 0) load_keys_and_values(params, shared, work, item);

    auto [tile, head] = visit_of(params, Traits::Mask::kIsListed ? 0 : work.first_visit);
    int row = work.queries.row + work.walk.top_row - tile * kQueryTileRows;
    const QueryTileStats* stats = work.stats - i64{tile} * params.schedule.heads * params.heads_per_item;
    const SelectionTile* selection = work.selection - i64{tile} * params.selection.key_tiles;
    for (int visit = 0; visit < work.turns; ++visit) {
      StepNote note = {work.queries.head + head, Traits::Mask::kHasBits};
      if constexpr (Traits::Mask::kIsListed) {
        selection = work.walk.bits(params, tile);
        note.has_bits = selection != nullptr;
        note.is_cut = !work.walk.is_full(visit);
      }
#pragma unroll 1
      for (int step = 0; step < Traits::kSteps; ++step, ++use) {
        const u32 stage = shared.query_ring.stage(use);
        const RowCoordinates at = {work.queries.outer, work.queries.head + head,
                                   row + step * Traits::kStepRows};
        if constexpr (Traits::kHasEarlyRing)
          load_rows(shared.dout[stage], shared.early_ring.acquire(use, sizeof(shared.dout[0])), params.dout,
                    at);
        if constexpr (Traits::kTakesNotes) {
          shared.query_ring.wait_free(use);
          shared.notes[shared.query_ring.stage(use)] = note;
        }
        const u32 bytes =
            kStepBytes + (step == 0 ? sizeof(QueryTileStats) : 0) + (note.has_bits ? kSelectionBytes : 0);
        Barrier& filled = shared.query_ring.acquire(use, bytes);
        load_rows(shared.q[stage], filled, params.q, at);
        if constexpr (!Traits::kHasEarlyRing) load_rows(shared.dout[stage], filled, params.dout, at);
        if (step == 0) {
          load_bytes(&shared.stats[use / Traits::kSteps % Traits::kVisitsInFlight], filled, stats + head,
                     sizeof(QueryTileStats));
        }
        if constexpr (Traits::Score::kStagesBias)
          load_rows(shared.bias[stage], filled, params.bias, at, work.keys.row);
        if (note.has_bits) {
          load_bytes(shared.selected[stage], filled, selection->words + step * kSelectionBytes / 4,
                     kSelectionBytes);
        }
        // K and V become free later than the first stage of queries does.
        if (visit == 0 && step == 0) load_keys_and_values(params, shared, work, item);
      }
      if (++head == params.heads_per_item) {
        const bool wraps = !Traits::Mask::kIsListed && visit + 1 + work.first_visit == work.walk.visits;
        const int next = wraps ? 0 : tile + 1;
        const int tiles = work.walk.tiles_down(next) - work.walk.tiles_down(tile);
        head = 0;
        tile = next;
        row -= tiles * kQueryTileRows;
        selection -= tiles * params.selection.key_tiles;
        stats -= tiles * params.schedule.heads * params.heads_per_item;
      }
    }
  }
}

}  // namespace foveal::hopper::backward
