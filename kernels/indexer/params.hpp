// The arguments of the indexer's kernels. Shared by host and device.
#pragma once

#include "base/row_sums.hpp"
#include "variants/visible_keys.hpp"

namespace foveal {

/// A float for each query and each column of its `VisibleKeys`. Only the columns with a key mean anything.
struct ScoreMatrix {
  float* data;
  i64 stride;

  constexpr float* row(int query) const { return data + query * stride; }
};

/// What a head adds to the sum of a query and a key, given their dot product x.
enum class HeadTerm {
  kWeightedRelu,  // weight · max(x, floor): the indexer's score
  kProbability,   // exp(scale · x - lse): its target
};

inline constexpr int kTargetMaxDepth = 576;

struct SumHeadsParams {
  HeadRows q;
  RowTable keys;
  VisibleKeys visible;
  ScoreMatrix sums;
  const float* factors;  // [query, head]: the weights or the LSE
  float operand;         // the floor or the scale
  int queries;
  int heads;
  int first_head;           // a launch for later heads adds to the sums
  int splits;               // how many blocks share the keys of one block of queries
  int most_unsummed;        // ranges with up to this many keys are left out
  const float* key_scales;  // of keys in FP8; those of the queries are in their weights
};

struct SelectParams {
  ScoreMatrix scores;  // rows are aligned to 16 bytes; those of ranges with at most `topk` keys are not read
  VisibleKeys visible;
  int* indices;  // [query, topk]
  int topk;
  float* chosen_scores;  // [query, topk]; may be null, and if not, every row of `scores` is read
};

inline constexpr int kSelectThreads = 512;
inline constexpr int kSelectDigitBits = 12;
/// How many scores, with their keys, a block can hold in shared memory.
inline constexpr int kSelectFinalists = 6656;
inline constexpr int kSelectSharedBytes = (4 << kSelectDigitBits) + 8 * kSelectFinalists + 512;

struct BlockMaximaParams {
  ScoreMatrix scores;  // those of a query with at most `topk` blocks are not read
  VisibleKeys visible;
  ScoreMatrix maxima;  // [query, block]
  int* counts;         // of each query's blocks
  int block_size;
  int topk;
};

inline constexpr int kBlockMaximaThreads = 256;

struct DivergenceParams {
  ScoreMatrix scores;
  ScoreMatrix target;  // replaced by the gradient of the loss in the scores
  VisibleKeys visible;
  float* loss;
};

inline constexpr int kDivergenceThreads = 256;

/// The heads that `indexer_backward` takes; fewer are padded. It meets this many keys at a time.
inline constexpr int kIndexerHeads = 64;
inline constexpr int kIndexerKeys = 64;
inline constexpr int kIndexerMaxDepth = 256;
inline constexpr int kIndexerBackwardThreads = 128;

struct IndexerBackwardParams {
  HeadRows q;
  RowTable keys;
  VisibleKeys visible;
  ScoreMatrix dscores;  // of each query's own loss; the magnitudes in a row add up to at most 2
  const float* weights;
  const float* dloss;
  float floor;
  int heads;
  HeadRows dq;
  float* dweights;
  RowSums dk;
};

/// `indexer_bound` takes the same arguments, and a warp for each query.
inline constexpr int kIndexerBoundThreads = 256;

}  // namespace foveal
