// The tiles that each work item visits under a planned mask. Shared by host and device.
//
// A call lists them anew, since they also depend on its band and on its kernel's tiles.
#pragma once

#include "variants/mask_cells.hpp"

namespace foveal {

struct IndexRange {
  int begin;
  int end;

  constexpr bool meets(int first, int count) const {
    return larger(begin, first) < smaller(end, first + count);
  }
};

/// What a dense call sees: the cells of its mask that its band reaches.
struct VisibleCells {
  MaskCells mask;  // without `words`, every cell is full
  Band band;
  int queries;
  int keys;

  /// The keys that the band lets some query of a row of cells see.
  constexpr IndexRange band_keys(int row) const {
    const int first = row * kCellQueries;
    if (first >= queries) return {0, 0};
    const IndexRange range = band_of(first, smaller(kCellQueries, queries - first), false);
    return range.begin < range.end ? range : IndexRange{0, 0};
  }

  /// What the band lets `count` queries from `first` see, or the queries that see so many keys.
  constexpr IndexRange band_of(int first, int count, bool are_keys) const {
    const int aligned = are_keys ? first + (queries - keys) : first + (keys - queries);
    return {larger(aligned - (are_keys ? band.right : band.left), 0),
            smaller(aligned + count + (are_keys ? band.left : band.right), are_keys ? queries : keys)};
  }

  /// Whether the band or the end of the keys hides a part of a cell.
  constexpr bool is_cut(int row, int column) const {
    const int aligned = row * kCellQueries + keys - queries;
    const int key = column * kCellKeys;
    return keys - key < kCellKeys || key < aligned + kCellQueries - 1 - band.left ||
           key + kCellKeys - 1 > aligned + band.right;
  }

  /// As `MaskCells::cell`, for `count` keys from `key` that lie in one cell.
  constexpr int cell(int which, int row, int key, int count) const {
    if (!band_keys(row).meets(key, count)) return kEmptyCell;
    return mask.words != nullptr ? mask.cell(which, row, key / kCellKeys) : kFullCell;
  }

  /// How many cells of a row, up to and including `column`, the backward visits.
  constexpr int visited_up_to(int which, int row, int column) const {
    const auto [begin, end] = band_keys(row);
    const int first = begin / kCellKeys;
    const int last = smaller(column, ceil_div(end, kCellKeys) - 1);
    return last < first ? 0 : mask.seen_up_to(which, row, last) - mask.seen_up_to(which, row, first - 1);
  }
  constexpr int visited(int which, int row) const { return visited_up_to(which, row, keys / kCellKeys); }
};

/// A tile of keys that a forward item visits. They ascend.
struct alignas(16) ListedKeys {
  int key;
  int cells[2];  // for each of the item's rows of cells, as from `MaskCells::cell`
};

/// A tile of queries that a column of cells visits in the backward. They descend, first those whose sum of dQ
/// a later column continues, and then those whose sum this one ends.
struct alignas(16) ListedQueries {
  int tile;
  int earlier_sums;  // from the columns before this, or -1 if the sums have no order
  int cell;
  int is_cut;
};

/// An empty list still has one entry, which hides everything.
struct TileList {
  i64 first;
  int count;
  int handed_on;  // in the backward, how many sums a later column continues
};

struct TileLists {
  VisibleCells visible;
  TileList* lists;  // [mask, item]
  void* entries;
  /// [mask, rank]: the items from the longest. It is null in a backward whose sums follow the order of the
  /// keys.
  int* order;
  int items;
  const SelectionTile* no_bits;  // zeros, for the backward's visit to a partial cell that got no bits

  constexpr i64 first_of(int batch, int head) const { return i64{visible.mask.mask_of(batch, head)} * items; }
  constexpr const TileList& of(int batch, int head, int item) const {
    return lists[first_of(batch, head) + item];
  }
  constexpr int item_of_rank(int batch, int head, int rank) const {
    return order[first_of(batch, head) + rank];
  }
};

inline constexpr int kListThreads = 128;

struct ListTilesParams {
  TileLists lists;
  u64* used;  // how many entries the lists have taken; 0 at first
  i64 capacity;
  int list_count;
  int tile_keys;
  int item_rows;  // the rows of cells of a forward item: 1 or 2
};

}  // namespace foveal
