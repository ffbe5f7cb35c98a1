// Where the keys of each sequence lie in a key-value cache. Shared by host and device.
//
// The tables' values are not trusted: each is clamped to what the cache has.
#pragma once

#include "base/integer.hpp"

namespace foveal {

/// The keys of one sequence are those from `start` of a row, which is one page or a list of them.
struct CachedKeys {
  int row;
  int start;
  int length;
};

/// The cache is [page, token, head, channel]. Any table may be null.
struct KeyCacheTables {
  const int* ends;    // [sequence]
  const int* starts;  // [sequence]
  const int* rows;    // [sequence]
  const int* pages;   // [row, row_pages]; without it, row i is page i
  int row_count;
  int row_pages;
  int page_count;
  int page_tokens;

  constexpr int capacity() const { return row_pages * page_tokens; }

  constexpr CachedKeys keys_of(int sequence) const {
    const int end = ends != nullptr ? clamped(ends[sequence], 0, capacity()) : capacity();
    const int start = starts != nullptr ? clamped(starts[sequence], 0, end) : 0;
    return {rows != nullptr ? clamped(rows[sequence], 0, row_count - 1) : sequence, start, end - start};
  }

  /// The entry for a row's `index`-th page, and the page that an entry stands for.
  constexpr int entry(int row, int index) const { return pages[i64{row} * row_pages + index]; }
  constexpr int page_of(int entry) const { return clamped(entry, 0, page_count - 1); }
};

}  // namespace foveal
