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

inline constexpr int kMlaThreads = 3 * kWarpgroupThreads;  // of the forward and the bounding pass
inline constexpr int kMlaBackwardThreads = 2 * kWarpgroupThreads;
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
  int* ticket;  // the work items that a persistent kernel has drawn so far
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

/// What the rows of a backward's work items are.
enum class MlaRows {
  kHeads,        // of one query
  kPairedHeads,  // the same, and the two blocks of a cluster add their dKV up before the table does
  kGroups,       // see `MlaGroups`
};

inline constexpr int kMlaMostGroupQueries = 8;

/// With few heads, consecutive queries form groups. A group is one work item over the union of its keys, or
/// else an item for each query.
struct MlaGroups {
  UsedKeys* united;        // [group]; no keys if its queries stay apart
  unsigned char* viewers;  // [group, slot]: for a united list, bit i says that query i sees the slot's key
  i64 slots;               // even
  int count;
  int rows_log2;  // of the rows that one query takes

  constexpr int size() const { return kMlaHeads >> rows_log2; }
};

inline constexpr int kMlaArrangeThreads = 256;

struct MlaSortParams {
  UsedKeys* used;
  int* sorted;  // [query, slot]
  int slots;
};

struct MlaUniteParams {
  const UsedKeys* used;
  MlaGroups groups;
  int* lists;  // [group, slot]
  int queries;
  /// The waves of blocks that the backward takes if all groups are united, and if none is.
  int united_waves;
  int separate_waves;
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
  MlaGroups groups;
  int items;
};

}  // namespace foveal::hopper
