// The arguments of the Hopper latent attention kernels. Shared by host and device.
#pragma once

#include "common/tensor_map.hpp"
#include "common/visible_keys.hpp"
#include "hopper/limits.hpp"

namespace foveal::hopper {

/// A work item is one query's group of this many heads, which meet this many keys at a time.
inline constexpr int kMlaHeads = kWarpgroupRows;
inline constexpr int kMlaKeys = 64;
/// The keys of a tile that one warp loads, and so the height of the TMA box of `kv`.
inline constexpr int kMlaWarpKeys = 16;

inline constexpr int kMlaThreads = 3 * kWarpgroupThreads;
/// `mla_convert_table` gives each key a warp.
inline constexpr int kMlaHelperWarps = 4;

struct MlaParams {
  TensorMap q;
  TensorMap kv_map;
  RowTable kv;
  HeadRows out;
  float* lse;         // [query, head]
  const float* sink;  // may be null
  const UsedKeys* used;
  float scale;
  int queries;
  int heads;
  int head_groups;
};

/// What a backward kernel does with its share of dKV.
enum class MlaPass {
  kAddFloats,
  kBound,          // adds only the magnitude of each row to `bounds`, and writes nothing else
  kAddFixedPoint,  // to a table that `mla_convert_table` has prepared
};

/// A key's bound is an exact sum: each bin counts the terms of 16 neighbouring exponents.
inline constexpr int kMlaBoundBins = 16;

struct MlaTable {
  float* sums;   // [key, channel]
  u64* bounds;   // [key, bin]; this and the next only in the deterministic backward
  float* units;  // [key]: the fixed-point number that stands for one
  int keys;
  int channels;
};

struct MlaBackwardParams {
  MlaParams forward;
  TensorMap dout;
  HeadRows dq;
  MlaTable dkv;
  const float* dlse;  // may be null
  float* dsink;       // [head, query]; may be null
  i64 dsink_stride;
  int first_query;  // of this launch
};

}  // namespace foveal::hopper
