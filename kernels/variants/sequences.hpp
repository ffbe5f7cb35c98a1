// Where the sequences of a dense or packed batch lie, and how they are cut into tiles.
// Shared by host and device.
#pragma once

#include "base/integer.hpp"

namespace foveal {

/// The backward visits the queries in tiles of this many.
inline constexpr int kQueryTileRows = 64;

/// The queries or the keys of one sequence.
struct Span {
  int start;       // the first token
  int extent;      // the tokens whose results belong to it
  int length;      // the leading tokens that count; the rest are padding
  int first_tile;  // the number of its first tile in the whole batch
};

/// The tokens before and after a packed batch's offsets are two more sequences, of padding only, so that the
/// tiles of all sequences cover every token.
struct alignas(16) Sequence {
  Span queries;
  Span keys;
  int batch;
  /// Like `queries.first_tile`, but counting only the sequences that have more than one tile of keys.
  int first_shared_tile;
  int number;  // in the caller's batch, dense or packed; that of a real sequence even for padding
};

struct Sequences {
  /// For a packed batch, the sequence that each tile belongs to. The spare entries at the end are zero.
  const Sequence* of_query_tile;
  const Sequence* of_key_tile;
  int query_tiles;  // exact for a dense batch, the tables' sizes for a packed one
  int key_tiles;
  int query_tile_rows;
  int key_tile_rows;
  int batch;  // 1 for a packed batch
  int query_tokens;
  int key_tokens;
  bool packed;
};

/// How work items are handed out; see schedule.cuh.
struct Schedule {
  int* ticket;
  int heads;
  int group_tiles;       // about how many tiles a group of heads should hold
  int last_group_tiles;  // the same for the last group, which decides the balance
  int group_multiple;    // both are multiplied by this number of neighbouring heads, which stay together
  int run;               // how many tiles of one head follow one another
  int batch = 1;         // how many tickets a kernel that can draws at once: a power of two
};

inline constexpr int kLargestBatch = 4;

/// Query i sees key j if -left <= j - (i + key length - query length) <= right.
struct Band {
  int left;
  int right;
};

/// A [batch, token, head, channel] tensor with contiguous channels. Strides count elements.
struct HeadTensor {
  void* data;
  i64 batch_stride;
  i64 token_stride;
  i64 head_stride;

  constexpr i64 offset(int batch, int token, int head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

inline constexpr int kPlanThreads = 1024;

struct PlanSequencesParams {
  Sequences sequences;  // a null table is left out
  const int* query_offsets;
  const int* key_offsets;
  const int* queries_used;  // may be null
  const int* keys_used;
  int count;
  int* ticket;  // a counter to zero, or null
};

}  // namespace foveal
