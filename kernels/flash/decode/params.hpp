// The arguments and sizes of the kernels for few queries. Shared by host and device.
#pragma once

#include "arch/sm80/limits.hpp"
#include "variants/key_cache.hpp"
#include "variants/score_policy.hpp"
#include "variants/sequences.hpp"

namespace foveal::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMostStages = 3;
inline constexpr int kMergeThreads = 256;
inline constexpr int kWidestHead = 256;

struct Plan {
  int head_dim;  // both rounded up to 32, and at least 64
  int value_dim;
  int tile_keys;  // as in the training forward, whose sums it must repeat
  int rows;       // 16, which all warps share, or 16 for each warp

  constexpr bool shares_rows() const { return rows == portable::kWarpRows; }

  constexpr int shared_bytes(int stages) const {
    return portable::tile_bytes(rows, head_dim) + (shares_rows() ? 4 * rows * tile_keys : 0) +
           stages * portable::tile_bytes(tile_keys, head_dim + value_dim);
  }
};

/// The softmax of one row on the keys of one split.
struct alignas(8) Part {
  float reference;  // the unscaled score whose weight is 1
  float sum;        // of the weights; negative for a row of padding
};

struct Results {
  HeadTensor out;
  float* lse;
  const float* sink;  // may be null
  int query_tokens;
  int heads;
  int value_dim;
  int splits;
  // With more than one split:
  Part* parts;         // [batch, token, head, split]
  float* part_values;  // [batch, token, head, split, channel], each a weighted sum

  constexpr u16* out_of(int batch, int token, int head) const {
    return static_cast<u16*>(out.data) + out.offset(batch, token, head);
  }
  constexpr float& lse_of(int batch, int token, int head) const {
    return lse[(i64{batch} * heads + head) * query_tokens + token];
  }
};

struct Params {
  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  Results results;
  Sequences sequences;  // an item has one tile of queries
  KeyCacheTables cache;
  bool is_cached;  // otherwise `sequences` has the keys
  Band band;
  ScoreScales scales;
  HeadValues head_values;
  int heads_per_kv;
  int heads_per_item;
  int items_per_kv;
  int head_dim;
  int stages;
};

struct MergeParams {
  Results results;
  float scale;
};

}  // namespace foveal::decode
