// What both schedules of block-sparse attention stand on: the selections, their inverse, and the chunks.
#pragma once

#include <algorithm>

#include "backends/gpu/launch.hpp"
#include "problem/sparse_attention.hpp"
#include "sparse/params.hpp"

namespace foveal::gpu {

/// The most distinct blocks that a query can select.
int selected_slots(const ops::SparseAttentionProblem& problem);

/// Sorts the indices when it is made, and holds the lists that `params()` point to.
class SparseForward {
 public:
  SparseForward(const Context& context, const ops::SparseAttentionProblem& problem);

  /// Their chunk is the whole call.
  const sparse::ForwardParams& params() const { return params_; }

 private:
  Tensor totals_;
  Tensor first_keys_;
  sparse::ForwardParams params_;
};

/// The same for a backward. It also finds delta, the scales of fp16 and dsink.
class SparseBackward {
 public:
  SparseBackward(const Context& context, const ops::SparseAttentionGradProblem& problem);

  const sparse::BackwardParams& params() const { return params_; }

 private:
  SparseForward forward_;
  Tensor delta_;
  Tensor bounds_;
  sparse::BackwardParams params_;
};

/// Cuts a call into chunks whose scratch is bounded by the size of q, or else by a constant.
class SparseChunks {
 public:
  /// One query takes `bytes` of scratch for one key head. A chunk has `most_queries` at most.
  SparseChunks(const ops::SparseAttentionProblem& problem, std::int64_t bytes, std::int64_t most_queries);

  /// The largest chunk.
  int queries() const { return largest_.queries; }
  int kv_heads() const { return largest_.kv_heads; }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int head = 0; head < whole_.kv_heads; head += kv_heads()) {
      for (int query = 0; query < whole_.queries; query += queries()) {
        visit(sparse::Chunk{query, std::min(queries(), whole_.queries - query), head,
                            std::min(kv_heads(), whole_.kv_heads - head)});
      }
    }
  }

 private:
  sparse::Chunk whole_;
  sparse::Chunk largest_;
};

struct InversionPlan {
  bool block_is_tile = false;
  int item_visits = sparse::kMostItemVisits;
  int passes_per_head = 1;
  /// Whether each tile's visits are summed, and the items added, in a fixed order.
  bool is_ordered = false;

  /// The most tiles that one selection visits.
  std::int64_t visits(const ops::SparseAttentionProblem& problem) const;
  /// The scratch that this takes for each query and key head.
  std::int64_t bytes(const ops::SparseAttentionProblem& problem) const;
};

/// Makes the inverted index of one chunk after another, in the same scratch.
class Inversion {
 public:
  Inversion(const Context& context, const Target& target, const ops::SparseAttentionProblem& problem,
            const SparseChunks& chunks, const InversionPlan& plan);

  sparse::InvertedIndex invert(const sparse::ForwardParams& call) const;

 private:
  const Context& context_;
  const Target& target_;
  InversionPlan plan_;
  Tensor cursors_;
  Tensor visits_;  // [unordered, ordered], and so are the masks
  Tensor masks_;
  Tensor items_;
  Tensor counters_;
  Tensor finished_;
};

}  // namespace foveal::gpu
