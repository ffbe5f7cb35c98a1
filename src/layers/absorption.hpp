// Folding K's up-projection into the queries. They grow threefold, so only one chunk of them exists at a
// time.
#pragma once

#include <optional>
#include <vector>

#include "foveal/layers/mla_core.hpp"
#include "layers/mla_fields.hpp"
#include "ops/matmul.hpp"
#include "problem/chunk.hpp"

namespace foveal::layers {

/// [T,H,W] as a batch of matrices [H,T,W], and as their transposes [H,W,T].
inline TensorView by_head(const TensorView& rows) { return rows.transpose(0, 1); }
inline TensorView by_head_transposed(const TensorView& rows) { return by_head(rows).transpose(1, 2); }

/// The queries in each of as few even chunks as hold at most `wanted` or, if that is 0, fit in modest
/// scratch.
std::int64_t chunk_size(std::int64_t queries, std::int64_t query_bytes, Device device, std::int64_t wanted,
                        std::int64_t most_queries = ops::kMaxTokens);

class Absorption {
 public:
  /// A chunk has at most `most_queries`, and fewer if the options or the memory call for it.
  Absorption(const Context& context, const MlaScoreInputs& inputs, const MlaShape& shape,
             const MlaCoreOptions& options, std::int64_t most_queries = ops::kMaxTokens);

  /// The queries in the largest chunk.
  std::int64_t size() const { return queries_.size(0); }
  std::vector<ops::Chunk> chunks() const { return ops::chunks(shape_.queries, size()); }

  /// The chunk's absorbed queries [t,H,C+R], which last until the next call.
  TensorView forward(ops::Chunk chunk, const ops::LiveFlags& live = {}) const;

  /// Given their gradient, overwrites `dq`, which has the chunk's rows, and adds to `dk_up`.
  void backward(ops::Chunk chunk, const TensorView& dabsorbed, const TensorView& dq,
                const std::optional<TensorView>& dk_up, const ops::LiveFlags& live) const;

 private:
  void rotate(ops::Chunk chunk, const TensorView& from, const TensorView& to, bool inverse) const;

  const Context& context_;
  const MlaScoreInputs& inputs_;
  MlaShape shape_;
  bool interleaved_;
  bool q_is_rotated_;
  Tensor queries_;
};

}  // namespace foveal::layers
