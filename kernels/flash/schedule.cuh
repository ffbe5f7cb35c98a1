// The order in which blocks take their work.
//
// A work item is one tile of one head, and blocks draw tickets for them from a counter. Tickets run through
// groups of heads, and within a group through the tiles, a short run for one head after another. Under a
// causal mask the long items thus start first and the short ones fill the gaps, while a group's data stays in
// L2.
#pragma once

#include "variants/sequences.hpp"

namespace foveal {

enum class Side { kQueries, kKeys };

struct Placement {
  Sequence sequence;
  int head;
  int rank;   // 0 for the tile that comes first
  int tiles;  // of this sequence; 0 if the tickets have run out
};

__device__ inline Sequence dense_sequence(const Sequences& all, int batch) {
  const int query_tile = batch * ceil_div(all.query_tokens, all.query_tile_rows);
  const int key_tile = batch * ceil_div(all.key_tokens, all.key_tile_rows);
  return {{0, all.query_tokens, all.query_tokens, query_tile},
          {0, all.key_tokens, all.key_tokens, key_tile},
          batch,
          query_tile,
          batch};
}

/// The sequence of a tile of queries, counted in the whole batch. A spare tile has one of no extent.
template <int kTileRows>
__device__ Sequence sequence_of_query_tile(const Sequences& all, int tile) {
  return all.packed ? all.of_query_tile[tile]
                    : dense_sequence(all, tile / ceil_div(all.query_tokens, kTileRows));
}

/// With `kByHead`, a dense batch goes through all sequences of one head before the next head, so that they
/// find the bias that they share in L2. `tile_rows` is for a kernel whose launch chooses the size of a tile.
template <Side kSide, int kTileRows, bool kByHead = false>
__device__ Placement place(const Sequences& all, const Schedule& schedule, u32 ticket,
                           int tile_rows = kTileRows) {
  constexpr bool kByQuery = kSide == Side::kQueries;
  Placement placement = {};
  const u32 heads = schedule.heads;
  if (ticket / heads >= static_cast<u32>(kByQuery ? all.query_tiles : all.key_tiles)) return placement;

  // The heads of a dense batch's sequences, being alike, form one long row of columns.
  u32 tiles = ceil_div(kByQuery ? all.query_tokens : all.key_tokens, tile_rows);
  const u32 columns = all.batch * heads;
  if (all.packed) {
    placement.sequence = (kByQuery ? all.of_query_tile : all.of_key_tile)[ticket / heads];
    const Span& span = kByQuery ? placement.sequence.queries : placement.sequence.keys;
    tiles = ceil_div(span.extent, tile_rows);
    if (tiles == 0) return placement;
    ticket -= span.first_tile * heads;
  }

  // Groups are counted back from the last, so that an incomplete one comes first.
  const auto columns_for = [&](u32 wanted_tiles) {
    return larger((wanted_tiles + tiles / 2) / tiles, 1u) * schedule.group_multiple;
  };
  const u32 columns_after = columns - 1 - ticket / tiles;
  u32 size = columns_for(schedule.last_group_tiles);
  u32 end_column = columns;
  if (columns_after >= size) {
    const u32 group = columns_for(schedule.group_tiles);
    end_column -= columns_after - (columns_after - size) % group;
    size = group;
  }
  size = smaller(size, end_column);
  const u32 first_column = end_column - size;
  ticket -= first_column * tiles;
  const u32 first_rank = ticket / size / schedule.run * schedule.run;
  const u32 run = smaller<u32>(schedule.run, tiles - first_rank);
  ticket -= first_rank * size;
  const u32 column = first_column + ticket / run;

  if (!all.packed) placement.sequence = dense_sequence(all, kByHead ? column % all.batch : column / heads);
  placement.head = kByHead ? column / all.batch : column % heads;
  placement.rank = first_rank + ticket % run;
  placement.tiles = tiles;
  return placement;
}

}  // namespace foveal
