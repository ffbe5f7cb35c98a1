// The arguments of the small kernels around the flash attention backward. Shared by host and device.
#pragma once

#include "variants/score_policy.hpp"
#include "variants/tile_lists.hpp"

namespace foveal {

/// What the backward needs to know of one head of one tile of queries.
struct alignas(16) QueryTileStats {
  /// In base 2 unless `has_large_lse`. It is +inf, so that every weight is 0, in rows without keys.
  float lse[kQueryTileRows];
  /// dS = P (dP - delta), where delta = dO·O - dlse. The GEMM for dP begins its sums with this.
  float minus_delta[kQueryTileRows];
  int has_large_lse;
  int first_row;     // within its sequence
  float head_value;  // for a score policy that has one
  int arrivals;      // how many tiles of keys have added to its dQ
};

/// In fp16, what bounds dS for one key head of one sequence: the largest finite values, as the bits of
/// floats.
struct ScoreGradBound {
  int dout_norm;  // of a row, squared
  int value_norm;
  int delta;
};

/// They are zero at first, and null in bf16.
struct ScoreGradBounds {
  ScoreGradBound* bounds;  // [tile of keys, key head]; a sequence uses those of its first tile
  int key_heads;
  int heads_per_kv;

  constexpr ScoreGradBound& of(const Sequence& sequence, int key_head) const {
    return bounds[i64{sequence.keys.first_tile} * key_heads + key_head];
  }
};

inline constexpr int kPrepareThreads = 256;

struct FlashPrepareParams {
  HeadTensor out;
  HeadTensor dout;
  HeadTensor dq;
  HeadTensor v;  // for the bounds
  const float* lse;
  const float* dlse;     // may be null
  const float* sink;     // null unless dsink is wanted
  float* dsink_by_tile;  // [head, query tile]
  QueryTileStats* stats;
  ScoreGradBounds bounds;
  int* tickets;  // and other counters to zero
  int ticket_count;
  int query_blocks;  // the others bound V
  Sequences sequences;
  Band band;
  int heads;
  int head_dim;
  int value_dim;
  HeadValues head_values;

  // For a variant.
  VisibleCells visible;
  float delta_factor;   // the inverse of dropout's factor
  float largest_slope;  // of the score policy
};

inline constexpr int kSumPartialsThreads = 256;

struct SumPartialsParams {
  const float* partials;  // [batch, token, head, part, channel]
  HeadTensor total;
  i64 chunks;  // of eight channels, in the total
  int tokens;
  int heads;
  int parts;
  int channels;
};

}  // namespace foveal
