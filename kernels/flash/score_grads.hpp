// The arguments of the kernels that make the gradients of a bias and of a score function's inputs. Shared by
// host and device.
#pragma once

#include "flash/prepare.hpp"
#include "variants/variant_inputs.hpp"

namespace foveal {

/// A work item has so many queries, or keys. A tile has one or two blocks of the other side.
inline constexpr int kScoreGradRows = 128;
inline constexpr int kScoreGradColumns = 64;
inline constexpr int kScoreGradThreads = 2 * kScoreGradRows;
/// The channels of a head that are multiplied in one step.
inline constexpr int kScoreGradDepth = 64;

/// The portable kernel's. It has tiles of one block.
inline constexpr int kScoreGradStages = 2;
inline constexpr int kScoreGradSharedBytes =
    kScoreGradStages * (kScoreGradRows + kScoreGradColumns) * kScoreGradDepth * 2;

/// A table's gradient is summed in fixed point, so that the order of the additions does not matter. A first
/// pass finds the largest addend of each entry, and a second adds.
struct TableSums {
  int* bounds;  // the bits of floats
  i64* units;
  float* grads;
  int size;
  int count_bits;  // no entry has more than 2 to this power addends
  bool finds_bounds;
};

struct ScoreGradParams {
  const QueryTileStats* stats;
  VisibleCells visible;
  ScoreScales scales;
  VariantInputs variant;
  int batch;
  int heads_per_kv;
  int head_dim;
  int value_dim;

  // The results, as in ScoreInputGrads; each may be null.
  void* bias;
  int bias_batches;
  int bias_heads;
  float* head_floats;
  float* token_floats;  // of the queries or of the keys
  int head_features;
  int token_features;
  TableSums table;
};

template <class Input>
struct ScoreSumParams : ScoreGradParams {
  /// The operands of S and of dP: Q and dO on one side, and K and V on the other.
  Input rows[2];
  Input columns[2];
  Input staged_bias;
  int* ticket;  // for a persistent kernel
  int items;
};

}  // namespace foveal
