// What the two directions of the key-major schedule share. A tile is one block of keys, and the heads of its
// visits, one after another, are the rows of the products.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "base/async_copy.cuh"
#include "sparse/items.cuh"

namespace foveal::sparse {

/// One row of an item.
struct VisitRow {
  __device__ VisitRow(const ForwardParams& params, const HeldItem& item, u32 row)
      : exists(row < item.count * params.group),
        index(smaller<u32>(row / params.group, item.count - 1)),
        member(row % params.group),
        visit(item.visits[index]),
        query(params.chunk.first_query + visit.query),
        head(item.kv_head * params.group + member) {}

  __device__ i64 partial(const ForwardParams& params, const HeldItem& item) const {
    const u32 slot = static_cast<u32>(visit.position) / params.selections.block_size;
    return Partials::row(params, item.kv_head, visit.query, slot, member);
  }

  /// It sees this many leading keys of the block.
  __device__ int keys(const HeldItem& item) const { return count_keys(item.masks[index]); }

  bool exists;
  u32 index;   // of its visit
  u32 member;  // of its group of heads
  Visit visit;
  int query;
  int head;
};

/// Eight neighbouring lanes start to copy a row. What does not exist, or lies past `columns`, becomes zeros.
template <int kRows, int kColumns>
__device__ void copy_row(hopper::Tile<kRows, kColumns>& tile, int row, const u16* from, bool exists,
                         int columns) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    const int column = panel * hopper::kPanelColumns + 8 * chunk;
    copy_chunk(tile.chunk_address(row, chunk) + panel * tile.kPanelBytes, from + column,
               exists && column < columns);
  }
}

/// Writes one of the thread's two rows to `Partials`, from `element` on, in the order that it holds them.
template <class Element, bool kKeepsFloats, int kColumns>
__device__ void store_partial(const Accumulator<kColumns>& sums, int half, float factor,
                              const Partials& partials, i64 element) {
  element += lane_index() % 4 * 8;
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    const auto value = [&](int i) { return sums[column / 2 + i / 2 * 4 + 2 * half + i % 2] * factor; };
    if constexpr (kKeepsFloats) {
      float4* to = reinterpret_cast<float4*>(static_cast<float*>(partials.rows) + element + column);
      __stcs(to, {value(0), value(1), value(2), value(3)});
      __stcs(to + 1, {value(4), value(5), value(6), value(7)});
    } else {
      const auto word = [&](int i) { return Element::pack(value(2 * i), value(2 * i + 1)); };
      __stcs(reinterpret_cast<uint4*>(static_cast<u16*>(partials.rows) + element + column),
             {word(0), word(1), word(2), word(3)});
    }
  }
}

template <BlockPlan kPlan>
struct BlockTiles {
  hopper::Tile<kTileKeys, kPlan.key_dim> keys;
  hopper::Tile<kTileKeys, kPlan.value_dim> values;

  /// The keys that no visit sees may be another document's, and become zeros.
  __device__ void load(const ForwardParams& params, const HeldItem& item) {
    const int seen = count_keys(item.seen);
#pragma unroll
    for (int first = 0; first < kTileKeys; first += kItemThreads / 8) {
      const int row = first + threadIdx.x / 8;
      copy_row(keys, row, params.k.row(item.first_key + row, item.kv_head), row < seen, params.key_dim);
      copy_row(values, row, params.v.row(item.first_key + row, item.kv_head), row < seen, params.value_dim);
    }
  }
};

}  // namespace foveal::sparse
