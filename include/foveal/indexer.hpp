// The indexer of DeepSeek's sparse attention: it selects keys, and learns to imitate the attention.
//
// Its score of key s for query t is I[t,s] = Σ_j weights[t,j] · relu(index_q[t,j] · index_k[s]), in fp32.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/key_selection.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct IndexerOptions {
  bool relu = true;
  /// Asks for the same bits from every run of the backward.
  bool deterministic = false;
};

struct IndexerInputs {
  TensorView index_q;  ///< [T,J,E]
  TensorView index_k;  ///< [S,E]
  TensorView weights;  ///< [T,J], fp32, already scaled
};

/// The latent attention that the indexer imitates. It gets no gradient.
struct IndexerTarget {
  TensorView q;    ///< [T,H,D]
  TensorView kv;   ///< [S,D]
  TensorView lse;  ///< [T,H], fp32, from the attention's forward
  double softmax_scale;
};

/// Each has the shape of its input.
struct IndexerInputGrads {
  TensorView dindex_q;
  TensorView dindex_k;
  TensorView dweights;
};

/// Writes to `indices` (int32 [T,topk]) the best keys of each query's range in ascending order, then -1.
/// Of equal scores (-0 equals 0) the lower index wins, and NaN ranks above every number.
void indexer_topk(const Context& context, const IndexerInputs& inputs, const KeyRanges& ranges,
                  const IndexerOptions& options, const TensorView& indices);

/// The same for blocks of `block_size` keys, each of which scores the maximum of its keys. Blocks count from
/// the start of the query's range, whose end may cut the last one short.
///
/// With `keys.indices`, they are blocks of slots, up to the last slot that holds a key. That selects among
/// candidates. A block without a key ranks below all others.
void indexer_block_topk(const Context& context, const IndexerInputs& inputs, const KeySelection& keys,
                        const IndexerOptions& options, std::int64_t block_size, const TensorView& blocks);

/// Writes to `loss` (fp32 [T]) the KL divergence Σ_s p·(ln p - ln softmax(I)) over each query's keys, where p
/// is the target (see below) divided by its total. A query without keys, or whose total is below the
/// smallest normal fp32 number, has no loss and no gradient.
void indexer_loss_forward(const Context& context, const IndexerInputs& inputs, const IndexerTarget& attention,
                          const KeySelection& keys, const IndexerOptions& options, const TensorView& loss);

/// Overwrites the gradients, which have the types of their inputs. `dloss` is fp32 [T].
void indexer_loss_backward(const Context& context, const IndexerInputs& inputs,
                           const IndexerTarget& attention, const KeySelection& keys,
                           const IndexerOptions& options, const TensorView& dloss,
                           const IndexerInputGrads& input_grads);

// The two calls above run the steps below on one chunk of queries after another. Call the steps yourself to
// add the heads of other ranks to the target, or to keep what a sparse forward leaves for its backward.
//
// The target is the attention's probabilities, summed over the heads: fp32 [T,W]. With indices, W = K and a
// column is a slot; without, W = S and it is a key.

/// How many queries to take at once so that a target and all scratch stay under 1 GiB or, given the
/// number of all `queries`, under 4 KiB for each of them if that is more.
std::int64_t indexer_chunk_queries(std::int64_t target_width, std::int64_t queries = 0);

/// Writes Σ_h exp(softmax_scale · q[t,h]·kv[s] - lse[t,h]) for the keys that a query sees, and zero in the
/// other columns. A head whose LSE is -∞ adds nothing.
void indexer_target(const Context& context, const IndexerTarget& attention, const KeySelection& keys,
                    const TensorView& target);

/// Writes `loss`, and replaces the target of each key by the gradient of the query's loss in its score,
/// softmax(I) - p. That is all that the backward needs of the target.
void indexer_loss_forward_chunk(const Context& context, const IndexerInputs& inputs, const TensorView& target,
                                const KeySelection& keys, const IndexerOptions& options,
                                const TensorView& loss);

/// Overwrites `dindex_q` and `dweights`, and adds to `dindex_k`, a contiguous fp32 table aligned to 16 bytes
/// that the caller zeroes before the first chunk. `dscores` is what the forward left of the target.
void indexer_loss_backward_chunk(const Context& context, const IndexerInputs& inputs,
                                 const TensorView& dscores, const KeySelection& keys,
                                 const IndexerOptions& options, const TensorView& dloss,
                                 const IndexerInputGrads& input_grads);

// A released name, which stays as an alias.

inline void indexer_head_sum(const Context& context, const IndexerTarget& attention, const KeySelection& keys,
                             const TensorView& target) {
  indexer_target(context, attention, keys, target);
}

}  // namespace foveal
