// The arguments of the Hopper latent attention kernels. Shared by host and device.
#pragma once

#include "arch/sm90/limits.hpp"
#include "attention/hopper/records.hpp"
#include "base/tensor_map.hpp"
#include "mla/range.hpp"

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
  int* ticket;  // the forward's work items drawn so far
  float scale;
  int queries;
  int heads;
  int head_groups;
  const int* is_wanted;  // may be null; 0 ends the kernel at once
};

static_assert(MlaRecord::kHeads == kMlaHeads && MlaRecord::kKeys == kMlaKeys);

struct MlaForwardParams {
  MlaParams common;
  float* max_logits;   // [head]; only for the kernel that raises them
  MlaRecords records;  // only for the kernel that leaves them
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

/// How the backward's blocks keep in step; see pacing.cuh.
struct MlaPacing {
  int* counters;  // two, zero at first; null if the blocks run free
  int wave_blocks;
  int waves;  // the blocks are lined up again after so many
};

struct MlaBackwardParams {
  MlaParams forward;
  TensorMap dout;
  HeadRows dq;
  MlaTable dkv;
  const float* dlse;  // may be null
  float* dsink;       // [head, query]; may be null
  i64 dsink_stride;
  const GradScales* scales;  // [query]; null in bf16
  MlaPacing pacing;
};

}  // namespace foveal::hopper
