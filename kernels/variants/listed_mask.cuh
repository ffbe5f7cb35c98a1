// The mask policy of a planned mask; see band_mask.cuh.
//
// The lists of tile_lists.hpp say which tiles an item visits, and a partial cell has a bit for each score.
// The band's element tests apply too, so one kernel serves every mask, with or without a band.
#pragma once

#include "variants/selected_mask.cuh"
#include "variants/tile_lists.hpp"

namespace foveal {

/// It steps through its list as a band steps through the keys, `kKeys` for each entry.
template <int kKeys>
struct ListedKeyWalk : BandKeyWalk<kKeys> {
  static_assert(kCellKeys % kKeys == 0);

  const ListedKeys* entries;

  static __device__ int tile_of_rank(const auto& params, int batch, int head, int rank, int /*tiles*/) {
    return params.lists.item_of_rank(batch, head, rank);
  }

  __device__ void describe(const auto& params, const Sequence& sequence, int head, int first_row, int rows,
                           int item_rows) {
    BandKeyWalk<kKeys>::describe(params, sequence, head, first_row, rows, item_rows);
    const TileLists& all = params.lists;
    const TileList& list = all.of(sequence.batch, head, first_row / item_rows);
    entries = static_cast<const ListedKeys*>(all.entries) + list.first;
    this->key_begin = 0;
    this->key_end = larger(list.count, 1) * kKeys;
  }

  /// The lists end in a spare entry, so a kernel may ask about the step after the last.
  __device__ const ListedKeys* entry_at(u32 step) const { return entries + step / kKeys; }
  __device__ int key_at(int step) const { return __ldg(&entry_at(step)->key); }
};

/// What a thread needs to mask one tile of scores. Each of the three stages waits for the loads of the one
/// before.
template <int kKeys>
class ListedScores {
 public:
  __device__ void find(const ListedKeyWalk<kKeys>& walk, int step, int row) {
    key_ = walk.key_at(step);
    cell_ = __ldg(&walk.entry_at(step)->cells[row / kCellQueries]);
  }

  __device__ void read(const auto& params, const auto& /*item*/, int /*step*/, int /*half*/, int row) {
    bits_ = {};
    if (cell_ >= 0) bits_.read(&params.lists.visible.mask.bits[cell_].forward, row);
  }

  __device__ void mask(Accumulator<kKeys>& scores) const {
    if (uniform(cell_) == kFullCell) return;
    const u32 skipped = kKeys < kCellKeys ? static_cast<u32>(key_) % kCellKeys / 4 : 0;
    SelectedScores{{bits_.words[0] >> skipped, bits_.words[1] >> skipped}}.mask(scores);
  }

  __device__ int key(int /*step*/) const { return uniform(key_); }

 private:
  int key_;
  int cell_;
  SelectedScores bits_;
};

/// A tile of fewer keys than a cell has makes all the visits of its column of cells.
template <int kKeys>
struct ListedQueryWalk {
  static constexpr int kParts = kCellKeys / kKeys;

  int visits;
  int handed_on;
  int top_row;

  __device__ void describe(const auto& params, const Sequence& sequence, int head, int rank, int heads) {
    const TileLists& all = params.lists;
    const TileList& list = all.of(sequence.batch, head, rank / kParts);
    entries_ = static_cast<const ListedQueries*>(all.entries) + list.first;
    last_ = larger(list.count, 1) - 1;
    heads_ = heads;
    part_ = rank % kParts;
    visits = list.count * heads;
    handed_on = list.handed_on * heads;
    top_row = entries_->tile * kQueryTileRows;
  }

  static __device__ bool has_order(const auto& params) { return params.lists.order == nullptr; }

  /// An item that waits for no other may start at any time, so the longest do so first.
  static __device__ int tile_of_rank(const auto& params, int batch, int head, int rank) {
    return kParts > 1 || has_order(params) ? rank : params.lists.item_of_rank(batch, head, rank);
  }

  /// It is negative for a tile above the first.
  __device__ int tiles_down(int tile) const { return top_row / kQueryTileRows - __ldg(&entry(tile).tile); }

  __device__ bool begins_sum(u32 visit) const { return earlier_sums(visit / heads_) == 0; }
  __device__ int earlier_sums(int tile) const { return __ldg(&entry(tile).earlier_sums) * kParts + part_; }

  __device__ bool is_full(u32 visit) const { return !__ldg(&entry(visit / heads_).is_cut); }

  /// The bits of the `tile`-th query tile's cell, or null if it is full.
  __device__ const SelectionTile* bits(const auto& params, int tile) const {
    const int cell = __ldg(&entry(tile).cell);
    if (cell == kFullCell) return nullptr;
    return cell >= 0 ? &params.lists.visible.mask.bits[cell].backward : params.lists.no_bits;
  }
  /// Where this tile's threads begin among those of a SelectionTile.
  __device__ int first_thread() const { return part_ * 2 * kKeys; }

  template <int kQueries>
  static __device__ void hide(Accumulator<kQueries>& scores, const Band& band, int aligned, int key,
                              const int& real_keys) {
    BandQueryWalk<kKeys>::hide(scores, band, aligned, key, real_keys);
  }

 private:
  __device__ const ListedQueries& entry(int tile) const { return entries_[smaller(tile, last_)]; }

  const ListedQueries* entries_;
  int last_;
  u32 heads_;
  int part_;
};

struct ListedMask {
  template <int kKeys>
  using KeyWalk = ListedKeyWalk<kKeys>;
  template <int kKeys>
  using QueryWalk = ListedQueryWalk<kKeys>;
  template <int kKeys>
  using TileBits = ListedScores<kKeys>;
  static constexpr bool kHasBits = true;
  static constexpr bool kIsListed = true;
};

}  // namespace foveal
