// A work item of the forward for few queries: some queries, in the heads that share one key head, on one
// split of their keys.
#pragma once

#include "flash/decode/params.hpp"
#include "flash/schedule.cuh"

namespace foveal::decode {

/// What a row of the item's tile stands for.
struct Query {
  int position;  // in its sequence
  int head;
  bool is_written;
  bool is_real;  // and not padding
};

template <int kKeys>
struct Item {
  /// Neighbouring blocks take neighbouring key heads, whose rows lie side by side in memory.
  __device__ Item(const Params& params, u32 number) {
    const u32 head_items = params.results.heads / params.heads_per_kv * params.items_per_kv;
    kv_head = number % head_items / params.items_per_kv;
    first_head = number % params.items_per_kv * params.heads_per_item;
    split = number / head_items % params.results.splits;

    const Sequences& all = params.sequences;
    const int tile = number / head_items / params.results.splits;
    sequence = all.packed ? all.of_query_tile[tile]
                          : dense_sequence(all, tile / ceil_div(all.query_tokens, all.query_tile_rows));
    const Span& queries = sequence.queries;
    first_query = (tile - queries.first_tile) * all.query_tile_rows;
    tokens = queries.extent > 0 ? smaller(queries.extent - first_query, all.query_tile_rows) : 0;
    keys = params.is_cached ? params.cache.keys_of(sequence.number)
                            : CachedKeys{sequence.batch, sequence.keys.start, sequence.keys.length};

    const int real = tokens > 0 ? smaller(queries.length - first_query, tokens) : 0;
    first_seen = larger(own_key(first_query) - params.band.left, 0);
    const int seen_end = smaller(own_key(first_query) + real + params.band.right, keys.length);
    // Tiles are counted from the sequence's first key, as in the training forward.
    const int first_tile = first_seen / kKeys;
    const int tiles = real > 0 && first_seen < seen_end ? ceil_div(seen_end, kKeys) - first_tile : 0;
    const auto edge = [&](int splits_before) {
      const int splits = params.results.splits;
      return (first_tile + tiles / splits * splits_before + smaller(tiles % splits, splits_before)) * kKeys;
    };
    key_begin = edge(split);
    key_end = smaller(edge(split + 1), seen_end);
  }

  __device__ int own_key(int position) const { return position + keys.length - sequence.queries.length; }

  /// A spare row repeats another, so that all that is read for it exists.
  __device__ Query query(const Params& params, u32 row) const {
    const int token = row / params.heads_per_item;
    const int head = first_head + row % params.heads_per_item;
    const int position = first_query + smaller(token, tokens - 1);
    return {position, kv_head * params.heads_per_kv + smaller(head, params.heads_per_kv - 1),
            token < tokens && head < params.heads_per_kv, position < sequence.queries.length};
  }

  Sequence sequence;
  CachedKeys keys;
  int kv_head;
  int first_head;  // in its group
  int split;
  int first_query;
  int tokens;      // to write; none in a spare item
  int first_seen;  // no key before it is read
  int key_begin;   // the first of a tile
  int key_end;
};

}  // namespace foveal::decode
