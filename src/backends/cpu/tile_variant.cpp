#include "backends/cpu/tile_variant.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

namespace foveal::cpu {
namespace {

static_assert(kKeysPerTile == 64 && kCellKeys % kKeysPerTile == 0);

std::uint64_t low_bits(int count) { return count < 64 ? (std::uint64_t{1} << count) - 1 : ~std::uint64_t{0}; }

template <class Element>
void gather(const std::byte* from, std::int64_t stride, int count, void* to) {
  constexpr std::int64_t kBytes = sizeof(Element);
  for (int i = 0; i < count; ++i)
    std::memcpy(static_cast<std::byte*>(to) + i * kBytes, from + i * stride * kBytes, kBytes);
}

}  // namespace

TileVariant::TileVariant(Arena& arena, const Attention& attention, int most_rows,
                         const ops::ScoreInputGrads* grads)
    : attention_(attention),
      variant_(attention.variant),
      queries_(arena.array<Pair>(most_rows)),
      visible_(arena.array<std::uint64_t>(most_rows)),
      streams_(arena.array<DropoutStream>(most_rows)),
      is_backward_(grads != nullptr) {
  if (variant_.dropout) factors_ = arena.tile(kKeysPerTile, most_rows);
  if (!variant_.score_mod) return;
  if (is_backward_) unmodified_ = arena.tile(kKeysPerTile, most_rows);
  interpreter_.emplace(arena, *variant_.score_mod, most_rows, [&](Op leaf) {
    return grads != nullptr && (leaf == Op::kScore || gradient_of(*grads, leaf) != nullptr);
  });
}

void TileVariant::start(const AttentionTask& task) {
  task_ = task;
  for (int i = 0; i < task.block->rows(); ++i) {
    const RowIndex row = task.row(i);
    const TokenKeys& token = attention_.tokens[row.token];
    const int sequence = static_cast<int>(row.batch) + token.sequence;
    queries_[i] = {sequence, static_cast<int>(row.head), token.position, 0};
    if (variant_.dropout) {
      streams_[i] = DropoutStream::of(*variant_.dropout->seed, sequence, static_cast<int>(attention_.heads),
                                      queries_[i].head);
    }
  }
}

std::uint64_t TileVariant::visible_in_cell(const Pair& query, int mask, KeyRange keys) const {
  const MaskCells& cells = *variant_.mask;
  const int cell = cells.cell(mask, query.query / kCellQueries, keys.begin / kCellKeys);
  if (cell < 0) return cell == kFullCell ? low_bits(keys.size()) : 0;
  std::uint64_t bits = 0;
  for (int i = 0; i < keys.size(); ++i) {
    const bool is_seen = cells.bits[cell].sees(query.query % kCellQueries, keys.begin % kCellKeys + i);
    bits |= static_cast<std::uint64_t>(is_seen) << i;
  }
  return bits;
}

void TileVariant::look_up(KeyRange keys) {
  const MaskCells& cells = *variant_.mask;
  for (int i = 0; i < task_.block->rows(); ++i) {
    const Pair& query = queries_[i];
    if (i != 0 && cells.heads == 1 && query.query == queries_[i - 1].query) {
      visible_[i] = visible_[i - 1];
      continue;
    }
    const KeyRange range = attention_.tokens[query.query].range;
    const KeyRange band = KeyRange::clamped(range.begin, range.end, keys);
    visible_[i] = low_bits(band.end - keys.begin) & ~low_bits(band.begin - keys.begin);
    if (sees(i)) visible_[i] &= visible_in_cell(query, cells.mask_of(query.batch, query.head), keys);
  }
}

void TileVariant::hide(Tile scores, KeyRange keys, RowSpan span) const {
  for (int lane = 0; lane < span.count; ++lane) {
    for (std::uint64_t left = ~visible_[span.first + lane] & low_bits(keys.size()); left != 0;
         left &= left - 1)
      row_of(scores, std::countr_zero(left))[lane] = -std::numeric_limits<float>::infinity();
  }
}

bool TileVariant::leaves_a_row_few_keys(int few) {
  const KeyRange all = task_.block->keys;
  std::array<int, kMostBlockRows> storage{};
  const std::span<int> counts(storage.data(), task_.block->rows());
  for (int first = all.begin / kKeysPerTile * kKeysPerTile; first < all.end; first += kKeysPerTile) {
    look_up(KeyRange::clamped(first, first + kKeysPerTile, all));
    for (std::size_t i = 0; i < counts.size(); ++i) counts[i] += std::popcount(visible_[i]);
    if (std::ranges::min(counts) > few) return false;
  }
  return std::ranges::any_of(counts, [&](int count) { return 0 < count && count <= few; });
}

void TileVariant::add_bias(Tile scores, KeyRange keys, RowSpan span) const {
  const TensorView& bias = *variant_.bias;
  const TileMath& math = tile_math();
  const std::int64_t bytes = size_of(bias.dtype());
  std::array<float, kKeysPerTile> gathered{};
  std::array<float, kKeysPerTile> values{};
  for (int lane = 0; lane < span.count; ++lane) {
    const Pair& query = queries_[span.first + lane];
    const std::int64_t offset = query.batch * bias.stride(0) + query.head * bias.stride(1) +
                                query.query * bias.stride(2) + keys.begin * bias.stride(3);
    const std::byte* row = bias.data_as<std::byte>() + offset * bytes;
    if (bias.stride(3) != 1) {
      (bytes == 4 ? gather<float> : gather<std::uint16_t>)(row, bias.stride(3), keys.size(), gathered.data());
      row = reinterpret_cast<const std::byte*>(gathered.data());
    }
    math.load_row(row, bias.dtype(), keys.size(), values.data());
    for (int i = 0; i < keys.size(); ++i) row_of(scores, i)[lane] += values[i];
  }
}

void TileVariant::modify(Tile scores, KeyRange keys, RowSpan span) {
  if (variant_.bias) add_bias(scores, keys, span);
  if (!interpreter_) return;
  interpreter_->set_queries(queries_of(span));
  for (int i = 0; i < keys.size(); ++i) {
    float* row = row_of(scores, i);
    if (is_backward_) std::copy_n(row, span.count, row_of(unmodified_, i));
    std::copy_n(interpreter_->evaluate(keys.begin + i, row), span.count, row);
  }
}

void TileVariant::differentiate(Tile grads, Tile slopes, KeyRange keys, RowSpan span, ScoreInputSums& sums) {
  for (int i = 0; i < keys.size(); ++i) {
    float* row = row_of(grads, i);
    if (interpreter_) {
      interpreter_->evaluate(keys.begin + i, row_of(unmodified_, i));
      interpreter_->differentiate(row);
    }
    sums.add(keys.begin + i, span, row, interpreter_ ? &*interpreter_ : nullptr);
    if (slopes.data != nullptr) std::transform(row, row + span.count, row_of(slopes, i), row, chain);
  }
}

// A draw serves the keys j, j + 1, j + 8 and j + 9, some of which may lie outside the tile.
void TileVariant::draw(KeyRange keys, RowSpan span) {
  const Dropout dropout = *variant_.dropout;
  const int origin = attention_.tokens[task_.block->first_token].origin;
  const int begin = keys.begin - origin;
  const int end = keys.end - origin;
  const Pair* queries = queries_ + span.first;
  const DropoutStream* streams = streams_ + span.first;
  std::array<DropoutDraws, kMostBlockRows> draws{};
  for (int first = begin & ~15; first < end; first += (first & 7) == 6 ? 10 : 2) {
    for (int lane = 0; lane < span.count; ++lane)
      draws[lane] = streams[lane].draw_around(dropout.rate, queries[lane].query, first);
    for (const int key : {first, first + 1, first + 8, first + 9}) {
      if (key < begin || key >= end) continue;
      float* factors = row_of(factors_, key - begin);
      for (int lane = 0; lane < span.count; ++lane)
        factors[lane] = draws[lane].keeps(queries[lane].query, key) ? dropout.factor : 0;
    }
  }
}

void TileVariant::drop(Tile weights, KeyRange keys, RowSpan span) const {
  for (int i = 0; i < keys.size(); ++i) {
    float* row = row_of(weights, i);
    std::transform(row, row + span.count, row_of(factors_, i), row, std::multiplies());
  }
}

}  // namespace foveal::cpu
