// The arguments of the flash attention kernels. Shared by host and device.
//
// `Input` is how a back end reaches a tensor that it reads: a TensorMap or a HeadTensor.
#pragma once

#include "flash/prepare.hpp"
#include "variants/score_policy.hpp"
#include "variants/selection_bits.hpp"
#include "variants/sequences.hpp"
#include "variants/tile_lists.hpp"
#include "variants/variant_inputs.hpp"

namespace foveal {

template <class Input>
struct FlashForwardParams {
  Input q;
  Input k;
  Input v;
  HeadTensor out;
  float* lse;
  const float* sink;  // may be null
  Sequences sequences;
  Schedule schedule;  // without a ticket counter, each block has one item
  Band band;
  SelectionBits selection;  // for the kernels that take one
  ScoreScales scales;
  int heads_per_kv;
  int head_dim;
  int value_dim;
  HeadValues head_values;
  TileLists lists;  // for ListedMask
  VariantInputs variant;
  Input bias;  // for StagedBias, with the keys as its channels
};

/// The keys whose dK and dV one warp holds.
inline constexpr int kWarpKeys = 16;

/// For a backward kernel that itself sums dK and dV over the items that share a tile of keys.
struct KeyGradParts {
  float* sums;    // [shared tile, warp, part, its keys' dK and dV]
  int* arrivals;  // [shared tile, warp], zero at first
  /// Each item from this one on is cut into `cuts` runs of visits, which have a ticket each.
  int first_cut_item;
  int cuts;
};

template <class Input>
struct FlashBackwardParams {
  Input q;
  Input k;
  Input v;
  Input dout;
  HeadTensor dq;
  HeadTensor dk;  // with `writes_partials`, fp32 and with one head for each of the schedule's
  HeadTensor dv;
  QueryTileStats* stats;  // [query tile, head]
  ScoreGradBounds bounds;
  float* sums;  // the unfinished dQ of every shared tile and head
  Sequences sequences;
  Schedule schedule;  // each of its heads stands for `heads_per_item` query heads
  Band band;
  SelectionBits selection;  // for the kernels that take one
  ScoreScales scales;
  float softmax_scale;  // times dropout's factor, which dS leaves out
  int heads_per_item;
  int items_per_kv;
  int head_dim;
  int value_dim;
  bool writes_partials;  // of dK and dV, in fp32, for another kernel to sum
  KeyGradParts parts;
  /// How many earlier partial sums of a tile of dQ a later one may overtake; 0 fixes the order.
  int order_slack;
  bool aligns_visits;  // see BandQueryWalk::first_visit
  TileLists lists;     // for ListedMask
  VariantInputs variant;
  Input bias;  // as in the forward
};

}  // namespace foveal
