// What the kernels of block-sparse attention receive. Shared by host and device.
// docs/internals/sparse-kernels.md describes their two schedules.
#pragma once

#include "base/tensor_map.hpp"
#include "variants/visible_keys.hpp"

namespace foveal::sparse {

/// What one query selects for one key head, or for all.
struct alignas(16) Selection {
  int blocks;
  int keys;    // only the last block can be cut short
  int anchor;  // the key from which its tiles of keys are counted
};

struct Selections {
  Selection* totals;  // [query, per_query]
  int* first_keys;    // [query, per_query, slot]: of each block, ascending and distinct
  int per_query;      // 1, or the key heads
  int slots;
  int block_size;

  constexpr i64 index(int query, int kv_head) const {
    return i64{query} * per_query + (per_query > 1 ? kv_head : 0);
  }
};

struct SelectParams {
  VisibleKeys visible;  // its indices are [query, per_query, slot], and its ranges apply too
  Selections selections;
  int queries;
};

/// The kernels that give a warp to each selection, or to each row, have this many.
inline constexpr int kRowWarps = 4;

/// The part of a call that one round of launches takes.
struct Chunk {
  int first_query;
  int queries;
  int first_head;  // among the key heads
  int kv_heads;
};

inline constexpr int kTileKeys = 128;

/// A bit for each key of a tile.
struct alignas(16) KeyMask {
  u32 words[kTileKeys / 32];
};

/// A query that sees some keys of a tile.
struct alignas(8) Visit {
  int query;     // in the chunk
  int position;  // of the first of those keys, among all that the query sees
};

/// Some of the visits to one tile. Items are listed by selection, and then by first key.
struct alignas(16) Item {
  int selection;  // of the chunk's
  int first_key;
  int first_visit;
  int visits;
  int tile_visits;  // those of all the tile's items in the first of them, and 0 in the others
};

inline constexpr int kMostItemVisits = 512;
inline constexpr int kItemSharedBytes = kMostItemVisits * (sizeof(KeyMask) + sizeof(Visit)) + 128;

struct ItemCounters {
  int items;
  int tickets;
};

/// The inverted index of a chunk: for each tile of keys, the queries that visit it.
struct InvertedIndex {
  Visit* visits;
  KeyMask* masks;  // of each visit
  Item* items;
  ItemCounters* counters;
  int* finished;       // [pass, item]: zero at first; null unless the items must add in order
  bool block_is_tile;  // or else tiles have kTileKeys, and are counted from each selection's anchor
};

struct InvertParams {
  Selections selections;
  Chunk chunk;
  InvertedIndex index;
  int* cursors;  // [selection, cursor_stride], by a tile's first key: zero at first
  Visit* ordered_visits;
  KeyMask* ordered_masks;
  int cursor_stride;  // a multiple of 4
  int chunk_selections;
  int item_visits;  // at most kMostItemVisits
};

inline constexpr int kScanThreads = 1024;
/// Putting visits in order takes a bit of shared memory for each query.
inline constexpr int kMostChunkQueries = 128 * 1024;

struct ForwardParams {
  HeadRows q;
  HeadRows k;
  HeadRows v;
  HeadRows out;
  float* lse;         // [query, head]
  const float* sink;  // may be null
  Selections selections;
  Chunk chunk;
  float scale;
  int kv_heads;
  int group;  // the query heads of a key head
  int key_dim;
  int value_dim;

  /// In `lse`, and in what is laid out like it.
  constexpr i64 row(int query, int head) const { return i64{query} * kv_heads * group + head; }
};

struct BackwardParams {
  ForwardParams forward;
  HeadRows dout;
  HeadRows dq;
  float* dk;     // [key, key head, channel]
  float* dv;     // likewise
  float* delta;  // [query, head]: dO·O - dLSE
  int* bounds;   // [key head]: the bits of a bound on |dS|; only in fp16
};

struct PrepareParams {
  BackwardParams backward;
  const float* dlse;   // [query, head]; may be null
  float* dsink;        // [head, query]; may be null
  float* value_norms;  // [key, key head]; only in fp16
  int keys;
};

// The query-major schedule.

/// A warp takes this many heads of a query.
inline constexpr int kWarpHeads = 16;

/// Its widths are multiples of 64.
struct GatherPlan {
  int key_dim;
  int value_dim;
  int step_keys;
  int stages;

  constexpr int forward_bytes() const { return 2 * stages * step_keys * (key_dim + value_dim); }
  constexpr int backward_bytes() const { return forward_bytes() + 2 * kWarpHeads * value_dim; }
};

/// dS and P, in 16 bits, on their way from the kernel of dQ to that of dK and dV. Each is [key head, group of
/// heads, query, position, kWarpHeads] for a chunk.
struct Weights {
  u32* score_grads;
  u32* probabilities;
  int positions;  // a multiple of every `step_keys`

  constexpr i64 first_word(const Chunk& chunk, int head_group, int query) const {
    return (i64{head_group} * chunk.queries + query) * positions * (kWarpHeads / 2);
  }
};

struct GatherBackwardParams {
  BackwardParams backward;
  Weights weights;
  InvertedIndex index;
};

struct KeySumsParams {
  GatherBackwardParams call;
  TensorMap sources[2];  // Q and dO as [query, key head, head, channel]; only on Hopper
};

/// The first pass over a key head's items makes dK, and the second dV.
inline constexpr int kKeySumPasses = 2;
inline constexpr int kLoaderWarps = 4;

struct KeySumsPlan {
  int width;  // a multiple of 64 that holds both the keys and the values
  int step_visits;
  int stages;

  constexpr int shared_bytes() const {
    return 2 * stages * step_visits * kWarpHeads * (width + kTileKeys) + kItemSharedBytes + 512;
  }
};

/// The kernels that take items have a warp for each 16 keys of a tile.
inline constexpr int kItemThreads = kTileKeys / 16 * 32;

// The key-major schedule.

/// The softmax of one block.
struct BlockTotal {
  float top;
  float sum;
  float unit;  // of its partial output
};

/// What each block gives to the output, or to dQ: [key head, query, slot, head] rows, for a chunk. Of each 32
/// columns, the eight that one thread of an accumulator holds lie together.
struct Partials {
  void* rows;
  BlockTotal* totals;  // only in the forward
  int columns;         // the plan's

  static constexpr i64 row(const ForwardParams& params, int kv_head, int query, int slot, int head) {
    const i64 selection = i64{kv_head - params.chunk.first_head} * params.chunk.queries + query;
    return (selection * params.selections.slots + slot) * params.group + head;
  }
};

template <class Params>
struct BlockParams {
  Params call;
  Partials partials;
  InvertedIndex index;
};

/// Its widths are 64 or 128.
struct BlockPlan {
  static constexpr int kStepRows = 64;
  static constexpr int kStages = 3;

  int key_dim;
  int value_dim;

  constexpr int forward_bytes() const {
    return round_up(2 * kTileKeys * (2 * key_dim + value_dim) + kItemSharedBytes, 1024);
  }
  constexpr int backward_bytes() const {
    const int tiles = (kTileKeys + kStages * kStepRows) * (key_dim + value_dim) + 2 * kTileKeys * kStepRows;
    return round_up(2 * tiles + (kStages + 1) * kStepRows * 16 + kItemSharedBytes, 1024);
  }
};

inline constexpr int kMergeThreads = 256;

}  // namespace foveal::sparse
