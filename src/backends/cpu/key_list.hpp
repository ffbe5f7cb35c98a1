// The keys that a query sees, in ascending order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "backends/cpu/workspace.hpp"
#include "problem/visible_keys.hpp"

namespace foveal::cpu {

/// The keys that a thread takes at a time.
inline constexpr int kKeysPerTile = 64;

struct KeyRange {
  int begin = 0;
  int end = 0;  // not below begin

  /// The part of [begin, end) that lies within `bounds`.
  static KeyRange clamped(std::int64_t begin, std::int64_t end, KeyRange bounds) {
    begin = std::clamp<std::int64_t>(begin, bounds.begin, bounds.end);
    return {static_cast<int>(begin), static_cast<int>(std::clamp<std::int64_t>(end, begin, bounds.end))};
  }

  int size() const { return end - begin; }
  bool meets(KeyRange other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

/// The range of a query among `total_keys`. With indices it is all of them.
inline KeyRange range_of(const ops::VisibleKeys& keys, std::int64_t query, std::int64_t total_keys) {
  const KeyRange all{0, static_cast<int>(total_keys)};
  if (keys.indices) return all;
  return KeyRange::clamped(keys.starts ? keys.starts->data_as<std::int32_t>()[query] : 0,
                           keys.ends ? keys.ends->data_as<std::int32_t>()[query] : query + keys.first_end,
                           all);
}

class KeyList {
 public:
  /// `indices` is contiguous int32 [T,K], or absent. With a `block_size` it is [T, 1 or Hk, K], and names
  /// blocks, which are counted from the start of a query's range and are taken once however often they are
  /// named.
  KeyList(Arena& arena, const std::optional<TensorView>& indices, int block_size = 0)
      : indices_(indices ? indices->data_as<std::int32_t>() : nullptr),
        slot_count_(indices ? static_cast<int>(indices->size(-1)) : 0),
        selections_(block_size != 0 ? indices->size(1) : 1),
        block_size_(block_size),
        slots_(arena.array<Slot>(slot_count_)) {}

  /// Becomes `range`, or with indices those of the query's that lie in `range`.
  void select(std::int64_t query, KeyRange range, std::int64_t kv_head = 0) {
    first_key_ = range.begin;
    size_ = range.size();
    if (indices_ == nullptr) return;
    const std::int32_t* row = indices_ + (query * selections_ + kv_head % selections_) * slot_count_;
    if (block_size_ != 0) return select_blocks(row, range);
    size_ = 0;
    for (int column = 0; column < slot_count_; ++column) {
      if (range.begin <= row[column] && row[column] < range.end) slots_[size_++] = {row[column], column};
    }
    if (!std::is_sorted(slots_, slots_ + size_)) std::sort(slots_, slots_ + size_);
  }

  int size() const { return size_; }
  int key(int position) const {
    if (block_size_ != 0) return slots_[position / block_size_].key + position % block_size_;
    return indices_ != nullptr ? slots_[position].key : first_key_ + position;
  }
  /// The slot that named the key, or without indices the key itself. It is not for blocks.
  int column(int position) const { return indices_ != nullptr ? slots_[position].column : key(position); }

  /// Calls `visit(position, count)` for one tile of the list after another. The first lacks `skipped` keys.
  template <class Visit>
  void for_each_tile(const Visit& visit, int skipped = 0) const {
    for (int first = 0, end = kKeysPerTile - skipped; first < size_; first = end, end += kKeysPerTile)
      visit(first, std::min(end, size_) - first);
  }

 private:
  struct Slot {
    int key;
    int column;
    bool operator<(const Slot& other) const {
      return key != other.key ? key < other.key : column < other.column;
    }
  };

  // Leaves the first key of each block in `slots_`. Only the last block can be cut short.
  void select_blocks(const std::int32_t* row, KeyRange range) {
    const int blocks = ceil_div(range.size(), block_size_);
    Slot* end = slots_;
    for (int column = 0; column < slot_count_; ++column) {
      if (0 <= row[column] && row[column] < blocks)
        *end++ = {range.begin + row[column] * block_size_, column};
    }
    std::sort(slots_, end);
    end = std::unique(slots_, end, [](Slot a, Slot b) { return a.key == b.key; });
    const auto count = static_cast<int>(end - slots_);
    size_ = count == 0 ? 0 : (count - 1) * block_size_ + std::min(block_size_, range.end - end[-1].key);
  }

  const std::int32_t* indices_;
  int slot_count_;
  std::int64_t selections_;
  int block_size_;
  Slot* slots_;
  int first_key_ = 0;
  int size_ = 0;
};

}  // namespace foveal::cpu
