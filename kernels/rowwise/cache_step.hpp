// What comes before attention in a step of decoding: checking a cache's tables, rotating, and appending.
// Shared by host and device.
#pragma once

#include "builtin/element.hpp"
#include "variants/key_cache.hpp"

namespace foveal {

inline constexpr int kCacheCheckThreads = 1024;
inline constexpr int kCacheAppendWarps = 8;

/// What is checked. The last stands for all of them.
enum CacheRule { kWholeOffsets, kKnownRows, kFittingLengths, kKnownPages, kKnownPositions, kAllRules };

/// A tensor of up to four axes, of any float type and strides.
struct AnyFloats {
  void* data;  // null if it is absent
  builtin::Element element;
  i64 strides[4];  // in bytes

  char* at(i64 first, i64 second, i64 third = 0, i64 fourth = 0) const {
    return static_cast<char*>(data) + first * strides[0] + second * strides[1] + third * strides[2] +
           fourth * strides[3];
  }
  float load(const char* address) const {
    return builtin::visit_element(element, [&]<class T>(T) {
      return static_cast<float>(static_cast<double>(*reinterpret_cast<const T*>(address)));
    });
  }
  void store(char* address, float value) const { builtin::store(element, address, value); }
};

/// New queries or keys: [sequence, token, head, channel], or with offsets [1, token, head, channel].
struct NewTokens {
  const int* offsets;
  int rows;
  int row_tokens;
  int heads;

  struct Place {
    int sequence;
    int index;
  };

  i64 all_heads() const { return i64{rows} * row_tokens * heads; }
  i64 count_of(int sequence) const {
    return offsets != nullptr ? i64{offsets[sequence + 1]} - offsets[sequence] : row_tokens;
  }

  /// A packed token outside every sequence stands for the first of the first.
  Place place_of(int row, int token, int sequences) const {
    if (offsets == nullptr) return {row, token};
    if (token < offsets[0] || token >= offsets[sequences]) return {0, 0};
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offsets[middle] <= token ? low : high) = middle;
    }
    return {low, token - larger(offsets[low], 0)};
  }
};

struct CacheCheck {
  KeyCacheTables cache;  // whose `ends` are those before this step
  int sequences;
  NewTokens keys;
  NewTokens queries;
  const int* positions;  // of each sequence's first new token in the rotation; null if there is none
  int position_count;
  bool moves_queries;  // otherwise all queries are at the first position
  int* new_ends;
  int* verdicts;  // 1 for each CacheRule that holds

  /// A bit for each rule that the sequence breaks, as far as one of `lanes` looks. It also writes its new
  /// end.
  unsigned check(int sequence, int lane, int lanes) const {
    const auto unless = [](bool holds, CacheRule rule) { return holds ? 0U : 1U << rule | 1U << kAllRules; };
    const i64 added = keys.count_of(sequence);
    const i64 end = cache.ends[sequence] + added;
    const int row = cache.rows != nullptr ? cache.rows[sequence] : sequence;
    if (lane == 0) new_ends[sequence] = static_cast<int>(end);

    const bool is_whole =
        keys.offsets == nullptr || (keys.offsets[0] == 0 && keys.offsets[sequences] == keys.row_tokens);
    unsigned broken = unless(is_whole && added >= 0, kWholeOffsets) |
                      unless(row >= 0 && row < cache.row_count, kKnownRows) |
                      unless(cache.ends[sequence] >= 0 && end <= cache.capacity(), kFittingLengths);
    if (broken == 0 && cache.pages != nullptr && end > 0) {
      const int pages = ceil_div(static_cast<int>(end), cache.page_tokens);
      for (int index = lane; index < pages; index += lanes) {
        const int page = cache.entry(row, index);
        broken |= unless(page >= 0 && page < cache.page_count, kKnownPages);
      }
    }
    if (positions != nullptr) {
      const i64 own_queries = queries.count_of(sequence);
      const i64 used = larger(added, moves_queries ? own_queries : smaller<i64>(own_queries, 1));
      broken |=
          unless(used <= 0 || (positions[sequence] >= 0 && positions[sequence] + used <= position_count),
                 kKnownPositions);
    }
    return broken;
  }
};

/// It follows the check, and writes nothing unless that has passed.
struct CacheAppend {
  CacheCheck step;
  AnyFloats k, v, k_cache, v_cache;
  AnyFloats q, rotated_q;
  AnyFloats cos, sin;  // [position, pair]
  int head_dim;
  int value_dim;
  int pairs;  // of channels that are rotated
  bool interleaved;

  /// Each is one head of one token: first the keys, then the queries.
  i64 rows() const { return step.keys.all_heads() + step.queries.all_heads(); }

  void write(i64 number, int lane, int lanes) const {
    if (step.verdicts[kAllRules] == 0) return;
    const bool is_key = number < step.keys.all_heads();
    const NewTokens& side = is_key ? step.keys : step.queries;
    if (!is_key) number -= step.keys.all_heads();
    const int head = number % side.heads;
    const int token = number / side.heads % side.row_tokens;
    const int row = number / side.heads / side.row_tokens;
    const auto [sequence, index] = side.place_of(row, token, step.sequences);
    // The queries' offsets are not checked, so their positions are clamped.
    const i64 first = step.positions != nullptr ? step.positions[sequence] : 0;
    const i64 position =
        clamped<i64>(first + (is_key || step.moves_queries ? index : 0), 0, step.position_count - 1);
    const auto move = [&](const AnyFloats& from, const AnyFloats& to, int page, int slot, int width,
                          int turned) {
      for (int channel = lane; channel < width; channel += lanes) {
        to.store(to.at(page, slot, head, channel),
                 rotated(from, from.at(row, token, head), channel, position, turned));
      }
    };
    if (!is_key) return move(q, rotated_q, row, token, head_dim, pairs);

    const KeyCacheTables& cache = step.cache;
    const CachedKeys old = cache.keys_of(sequence);
    int page = old.row;
    int slot = old.length + index;
    if (cache.pages != nullptr) {
      page = cache.entry(old.row, slot / cache.page_tokens);
      slot %= cache.page_tokens;
    }
    move(k, k_cache, page, slot, head_dim, pairs);
    move(v, v_cache, page, slot, value_dim, 0);
  }

  /// One channel of a head whose first `turned` pairs are rotated.
  float rotated(const AnyFloats& from, const char* head, int channel, i64 position, int turned) const {
    const auto read = [&](int which) { return from.load(head + which * from.strides[3]); };
    if (channel >= 2 * turned) return read(channel);
    const bool is_second = interleaved ? channel % 2 : channel >= turned;
    const int distance = interleaved ? 1 : turned;
    const int pair = interleaved ? channel / 2 : channel % turned;
    const float partner = is_second ? read(channel - distance) : -read(channel + distance);
    return read(channel) * cos.load(cos.at(position, pair)) + partner * sin.load(sin.at(position, pair));
  }
};

}  // namespace foveal
