// What the GPU back ends share of latent attention: chunks of queries, and the scratch around the main
// kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "backends/gpu/launch.hpp"
#include "mla/range.hpp"
#include "problem/chunk.hpp"
#include "problem/mla_attention.hpp"

namespace foveal::gpu {

/// The instance of a kernel's traits for a problem's type and widths.
template <class... More>
std::string mla_traits(const char* name, const ops::MlaAttentionProblem& problem, const More&... more) {
  return instantiate(name, problem.q.dtype(), Named{"key_dim", size(problem.q, 2)},
                     Named{"value_dim", size(problem.out, 2)}, more...);
}

/// Consecutive queries, whose keys are listed.
struct Chunk : ops::Chunk {
  UsedKeys* used;
  int* lists;     // [query, slot]: room for each query's list, where `used` may point
  int* counters;  // kListCounters, zero at first

  int queries() const { return static_cast<int>(end - begin); }
};

/// Cuts the queries into chunks, so that the scratch that grows with them is bounded.
class Chunks {
 public:
  Chunks(const Context& context, const ops::MlaAttentionProblem& problem)
      : Chunks(context, problem, 0, problem.q.size(0)) {}
  /// For a backward. A chunk has at most `most_queries`, for each of which the caller takes
  /// `own_query_bytes`.
  Chunks(const Context& context, const ops::MlaAttentionGradProblem& problem, std::int64_t most_queries,
         std::int64_t own_query_bytes = 0);

  /// The queries of the largest.
  std::int64_t size() const { return size_; }
  /// Queues the kernel that lists a chunk's keys before it visits the chunk.
  void for_each(const std::function<void(const Chunk&)>& visit) const;

 private:
  Chunks(const Context& context, const ops::MlaAttentionProblem& problem, std::int64_t more_query_bytes,
         std::int64_t most_queries);

  const Context& context_;
  const ops::MlaAttentionProblem& problem_;
  std::int64_t size_;
  Tensor used_;  // and then the counters
  Tensor compacted_;
};

/// The output gradient as the backward kernels take it: in fp16 a scaled copy, as mla/range.hpp explains.
class Upstream {
 public:
  Upstream(const Context& context, const ops::MlaAttentionGradProblem& problem, std::int64_t chunk_queries);

  /// Queues what makes a chunk's dO and its `scales()`. Chunks come in order.
  TensorView prepare(const Chunk& chunk) const;
  const GradScales* scales() const { return scales_.data_as<GradScales>(); }

 private:
  const Context& context_;
  const ops::MlaAttentionGradProblem& problem_;
  Tensor value_norms_;
  Tensor dout_;
  Tensor scales_;
};

/// Room for the shares of dsink of up to `queries` queries, if there is a dsink.
class SinkShares {
 public:
  SinkShares(const Context& context, const std::optional<TensorView>& dsink, std::int64_t queries);

  /// [head, query], or null.
  float* data() const { return dsink_ ? shares_.data_as<float>() + 1 : nullptr; }
  std::int64_t stride() const { return dsink_ ? shares_.stride(0) : 0; }
  /// Adds the shares of the first `queries` to dsink.
  void settle(std::int64_t queries) const;

 private:
  const Context& context_;
  const std::optional<TensorView>& dsink_;
  Tensor shares_;  // [head, 1 + query]: the sum so far comes first
};

}  // namespace foveal::gpu
