// The mask policy of causal, sliding-window and full attention. Everything about a band has a closed form.
//
// A mask policy is all that the flash kernels know of which keys a query sees:
//  - `KeyWalk`, for the forward, has the order of the work items, the tiles of keys that each visits, the
//    interval of keys that the band leaves whole, and the band's element test. `TileBits` narrows a tile
//    further.
//  - `QueryWalk`, for the backward, has the reverse, and the order and count of the partial sums of each tile
//    of dQ. A CTA waits for that count, so it must be exact. The visits that end a sum must come after all
//    that hand one on, and the loaders ask `tiles_down` and `is_full` about a few visits past the last.
//  - `kHasBits` tells whether a SelectionTile narrows the tiles, and `kIsListed` whether each visit has to be
//    asked for its bits and for `is_full`.
// A walk is described from the kernel's parameters and the item's head, and lies in shared memory.
#pragma once

#include "variants/hide_scores.cuh"
#include "variants/sequences.hpp"

namespace foveal {

struct KeyRange {
  int begin;
  int end;
};

/// The keys that a tile of queries sees. In its methods, `row` counts from the tile's first, and `key` is the
/// first of a tile of scores.
template <int kKeys>
struct BandKeyWalk {
  /// The first tile's first key, and the end of the keys. An item without any has one masked tile. Tiles are
  /// counted from the sequence's first key, so a row sums its keys in the same groups in any item.
  int key_begin;
  int key_end;
  int key_length;
  int diagonal;  // the key aligned with the first query

  /// The tile of queries that a sequence's `rank`-th item takes. The last sees the most keys.
  static __device__ int tile_of_rank(const auto& /*params*/, int /*batch*/, int /*head*/, int rank,
                                     int tiles) {
    return tiles - 1 - rank;
  }

  /// For the `rows` real queries from `first_row`, of an item with room for `item_rows`.
  __device__ void describe(const auto& params, const Sequence& sequence, int /*head*/, int first_row,
                           int rows, int /*item_rows*/) {
    const Band& band = params.band;
    const int aligned = first_row + sequence.keys.length - sequence.queries.length;
    const int begin = larger(aligned - band.left, 0);
    const int end = smaller(aligned + rows + band.right, sequence.keys.length);
    const bool has_keys = rows > 0 && begin < end;
    key_begin = has_keys ? static_cast<u32>(begin) / kKeys * kKeys : 0;
    key_end = has_keys ? end : 1;
    key_length = has_keys ? sequence.keys.length : 0;
    diagonal = has_keys ? aligned : 0;
  }

  /// What `key_begin` and `key_end` are for the real queries from `first_row` to `end_row` alone.
  __device__ KeyRange part(const Band& band, int first_row, int end_row) const {
    const int begin = larger(diagonal + first_row - band.left, 0);
    const int end = smaller(diagonal + end_row + band.right, key_length);
    if (first_row >= end_row || begin >= end) return {key_begin, key_begin + 1};
    return {static_cast<int>(static_cast<u32>(begin) / kKeys * kKeys), end};
  }

  /// A kernel steps from `key_begin` to `key_end` by `kKeys`, and this is the first key of a step's tile.
  __device__ int key_at(int step) const { return step; }
  __device__ int after(int step) const { return step + kKeys; }

  /// All rows from `first_row` to `last_row` see the keys from `full_begin` to `full_end`.
  __device__ int full_begin(const Band& band, int last_row) const { return diagonal + last_row - band.left; }
  __device__ int full_end(const Band& band, int first_row) const {
    return smaller(diagonal + first_row + band.right + 1, key_length);
  }

  /// The element tests of a tile that begins before that range, and of one that ends after it.
  __device__ void hide_early_keys(Accumulator<kKeys>& scores, const Band& band, int row, int key) const {
    const int begin = diagonal - key + row - band.left;
    mask_before(scores, {begin, begin + 8});
  }
  __device__ void hide_late_keys(Accumulator<kKeys>& scores, const Band& band, int row, int key) const {
    const int end = diagonal - key + row + band.right + 1;
    const int length = key_length - key;
    mask_from(scores, {smaller(end, length), smaller(end + 8, length)});
  }
  /// Both tests, on a tile's columns from `kFirst` to `kColumns`.
  template <int kFirst = 0, int kColumns>
  __device__ void hide(Accumulator<kColumns>& scores, const Band& band, int row, int key) const {
    const int begin = diagonal - key + row - band.left;
    const int end = diagonal - key + row + band.right + 1;
    const int length = key_length - key;
    mask_outside<kFirst>(scores, {begin, begin + 8}, {smaller(end, length), smaller(end + 8, length)});
  }
};

/// A thread's bits for one tile of the forward, of which a band has none. A kernel calls `find` as early as
/// it can, with the thread's first row in the item, and then `read`, with its row in the item's `half`-th 64.
struct NoBits {
  __device__ void find(const auto& /*walk*/, int /*step*/, int /*row*/) {}
  __device__ void read(const auto& /*params*/, const auto& /*item*/, int /*step*/, int /*half*/,
                       int /*row*/) {}
  __device__ void mask(auto& /*scores*/) const {}
  /// The walk's `key_at`.
  __device__ int key(int step) const { return step; }
};

struct StepRange {
  int begin;
  int end;

  __device__ bool contains(int step) const { return step >= begin && step < end; }
};

/// The steps of the backward whose queries see any of some keys, and those that need no element test.
struct StepsOfKeys {
  StepRange any;
  StepRange all;
};

/// The query tiles that see a tile of `kKeys` keys, and that tile's place among the partial sums of each
/// one's dQ.
///
/// It visits them from the last down, each for `heads` query heads. The next tile of keys does so in the same
/// order.
template <int kKeys>
struct BandQueryWalk {
  int visits;
  /// The visits from this on add the last partial sum to their dQ; a later tile follows the others.
  int handed_on;
  int top_row;  // of the first visit's tile

  __device__ void describe(const auto& params, const Sequence& sequence, int /*head*/, int rank, int heads) {
    const Band& band = params.band;
    const int key = rank * kKeys;
    const TileRange own = tiles_that_see(band, sequence, key);
    const auto visits_down_to = [&](int tile) {
      return (own.end - clamped(tile, own.begin, own.end)) * heads;
    };
    visits = visits_down_to(own.begin);
    fresh_ = visits_down_to(tiles_that_see(band, sequence, key - kKeys).end);
    const TileRange next = tiles_that_see(band, sequence, key + kKeys);
    handed_on = next.end > 0 ? visits_down_to(next.begin) : 0;

    const int diagonal = key + sequence.queries.length - sequence.keys.length;
    const bool has_all_keys = sequence.keys.length - key >= kKeys;
    const u32 full_row = larger(diagonal + kKeys - 1 - band.right, 0);
    const u32 full_row_end = larger(diagonal + band.left + 1, 0);
    full_ = {visits_down_to(full_row_end / kQueryTileRows),
             has_all_keys ? visits_down_to(ceil_div<u32>(full_row, kQueryTileRows)) : 0};

    rank_ = rank;
    top_row = (own.end - 1) * kQueryTileRows;
    top_row_first_key_ = top_row + key - diagonal - band.left;
  }

  /// The visit with which a CTA should begin, to go on with visit 0 after the last.
  ///
  /// Under a window, each tile of keys has other query tiles than its neighbour. These are counted in rounds
  /// as long as an item, from the end of the sequence. If every item begins where a round does, all reach a
  /// query tile equally long after their start, and find it in L2.
  __device__ int first_visit(const Band& band, const Sequence& sequence, int heads) const {
    const int rows = sequence.queries.length;
    const u32 tiles_above = ceil_div(rows, kQueryTileRows) - 1 - top_row / kQueryTileRows;
    if (visits == 0 || tiles_above == 0) return 0;
    const u32 skew = static_cast<u32>(rows - sequence.keys.length - band.right) % kQueryTileRows;
    const u32 round = ceil_div<u32>(skew + band.right + kKeys + band.left, kQueryTileRows);
    const u32 tile = round - 1 - (tiles_above - 1) % round;
    return tile < static_cast<u32>(visits / heads) ? tile * heads : 0;
  }

  /// How many query tiles lie between the first that is visited and the `tile`-th.
  __device__ int tiles_down(int tile) const { return tile; }

  /// The tile of keys that a sequence's `rank`-th item takes.
  static __device__ int tile_of_rank(const auto& /*params*/, int /*batch*/, int /*head*/, int rank) {
    return rank;
  }
  /// Whether the partial sums of a tile of dQ follow one another. If not, none is the first or the last.
  static __device__ bool has_order(const auto& /*params*/) { return true; }

  /// Whether this visit's partial sum is the first of its dQ.
  __device__ bool begins_sum(int visit) const { return visit < fresh_; }
  /// How many partial sums the earlier tiles of keys add to the dQ of the `tile`-th query tile.
  __device__ int earlier_sums(int tile) const {
    return rank_ - larger(top_row_first_key_ - tile * kQueryTileRows, 0) / kKeys;
  }

  /// For `kSome` neighbouring keys, of which `real` exist and the first is aligned with the query `diagonal`.
  /// A query tile has `tile_steps`. A whole warp calls it.
  template <int kSome>
  __device__ StepsOfKeys steps_of(const Band& band, int diagonal, int real, int tile_steps) const {
    const int end_row = uniform(top_row) + kQueryTileRows;
    // The steps of the tiles that lie wholly at or above a row.
    const auto above = [&](int row) {
      return (end_row - clamped(row, 0, end_row)) / kQueryTileRows * tile_steps;
    };
    const int first = diagonal - band.right;
    const int last = diagonal + band.left;
    constexpr int kRest = kQueryTileRows - 1;
    return {{above(last + kSome), real > 0 ? above(first - kRest) : 0},
            {above(last + 1 - kRest), real >= kSome ? above(first + kSome - 1) : 0}};
  }

  /// Whether the queries of a visit see all of the keys.
  __device__ bool is_full(int visit) const { return full_.contains(visit); }

  /// The element test, on transposed scores. `key` is the first of the thread's two among the tile's
  /// `real_keys`, and `aligned` the column of the query that is aligned with it.
  template <int kQueries>
  static __device__ void hide(Accumulator<kQueries>& scores, const Band& band, int aligned, int key,
                              const int& real_keys) {
    const int begin = aligned - band.right;
    const int end = aligned + band.left + 1;
    mask_outside(scores, {begin, begin + 8}, {key < real_keys ? end : 0, key + 8 < real_keys ? end + 8 : 0});
  }

 private:
  struct TileRange {
    int begin;
    int end;
  };

  static __device__ TileRange tiles_that_see(const Band& band, const Sequence& sequence, int key) {
    const int rows = sequence.queries.length;
    const int keys = smaller(sequence.keys.length - key, kKeys);
    const int diagonal = key + rows - sequence.keys.length;
    if (key < 0 || keys <= 0) return {0, 0};
    const u32 begin = larger(diagonal - band.right, 0);
    const u32 end = clamped(diagonal + keys + band.left, 0, rows);
    return {static_cast<int>(begin / kQueryTileRows), static_cast<int>(ceil_div<u32>(end, kQueryTileRows))};
  }

  int fresh_;  // the visits before this begin their sum
  StepRange full_;
  int rank_;               // of this tile of keys in its sequence
  int top_row_first_key_;  // where the band of `top_row` starts
};

struct BandMask {
  template <int kKeys>
  using KeyWalk = BandKeyWalk<kKeys>;
  template <int kKeys>
  using QueryWalk = BandQueryWalk<kKeys>;
  template <int kKeys>
  using TileBits = NoBits;
  static constexpr bool kHasBits = false;
  static constexpr bool kIsListed = false;
};

}  // namespace foveal
