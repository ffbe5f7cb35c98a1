// The one loop behind every form of the indexer's loss. All arguments here have been checked.
//
// For one chunk of queries after another, the loop writes the target, turns it into the loss and the
// gradient of the scores, and carries that gradient to the indexer's inputs. A caller asks for some of these.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "foveal/indexer.hpp"
#include "foveal/matmul.hpp"
#include "problem/chunk.hpp"

namespace foveal::ops {

/// The attention from which the target is computed: an `IndexerTarget` whose queries come from a callback, so
/// that a layer can absorb them one chunk at a time.
struct TargetSource {
  TensorView kv;
  TensorView lse;
  double softmax_scale;
  /// A chunk's queries [t,H,D], which need last only until the next call. It is not called for empty work.
  std::function<TensorView(Chunk)> queries;
  /// The size of the chunks, at most `indexer_chunk_queries`; 0 stands for that.
  std::int64_t chunk_queries = 0;
};

/// Writes the whole target, with zeros in the columns that a query does not see.
void write_target(const Context& context, const TargetSource& source, const KeySelection& keys,
                  const TensorView& target);

struct LossBackward {
  TensorView dloss;
  IndexerInputGrads grads;
  /// With kAdd, `dindex_k` is an fp32 accumulation buffer. The other gradients are always overwritten.
  Write write_dindex_k = Write::kOverwrite;
};

/// What the loop is to do. It has either a `source` or `columns`.
struct LossTasks {
  /// The target is computed from this into scratch, of which only the visible columns are touched: in a batch
  /// of short documents, zeroing the others would cost more than the target does.
  std::optional<TargetSource> source;
  /// With a `loss`, the target, which is replaced by the gradient of the scores. Without one, that gradient.
  std::optional<TensorView> columns;
  std::optional<TensorView> loss;
  std::optional<LossBackward> backward;
  /// The indexer's scores in the shape of the target, if the selection has kept them.
  std::optional<TensorView> scores;
};

void run_indexer_loss(const Context& context, const IndexerInputs& inputs, const KeySelection& keys,
                      const IndexerOptions& options, const LossTasks& tasks);

}  // namespace foveal::ops
