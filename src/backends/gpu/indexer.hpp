// The launches of the indexer, which both GPU back ends share. Each brings the plans of its tensor-core
// kernels.
#pragma once

#include <functional>

#include "backends/gpu/launch.hpp"
#include "indexer/params.hpp"
#include "problem/indexer.hpp"

namespace foveal::gpu {

/// What decides the kernel of a sum over heads: the scores, or the target. Each problem needs one of them.
struct HeadSumVariant {
  // NOLINTBEGIN(google-explicit-constructor): a plan takes any of them
  HeadSumVariant(const ops::IndexerTopkProblem& problem) : HeadSumVariant(problem.scores) {
    is_fp8 = problem.is_fp8;
  }
  HeadSumVariant(const ops::IndexerBlockTopkProblem& problem) : HeadSumVariant(problem.scores) {}
  HeadSumVariant(const ops::IndexerLossProblem& problem) : HeadSumVariant(problem.scores) {}
  HeadSumVariant(const ops::IndexerTargetProblem& problem)
      : term("foveal::HeadTerm::kProbability"), q(problem.q), gathers(problem.keys.indices.has_value()) {}
  // NOLINTEND(google-explicit-constructor)

  const char* term;     // as device code spells it
  const TensorView& q;  // [T,H,D]
  bool gathers;
  bool is_fp8 = false;

 private:
  explicit HeadSumVariant(const ops::IndexerScores& scores)
      : term("foveal::HeadTerm::kWeightedRelu"),
        q(scores.index_q),
        gathers(scores.keys.indices.has_value()) {}
};

struct HeadSumPlan {
  runtime::Launch launch;  // without its number of CTAs
  int heads;               // of each query in one launch
  int block_queries;
  int blocks_per_sm;
  /// Launches it, with whatever the back end adds to `params`. `q` and `k` are the tensors behind their rows.
  std::function<void(const Context&, const runtime::Launch&, const SumHeadsParams& params,
                     const TensorView& q, const TensorView& k)>
      start;
  /// It takes `q` and `k` as FP8, in 16-bit tensors of half the width, with their scales apart.
  bool takes_fp8 = false;
};

struct IndexerBackwardPlan {
  runtime::Launch launch;
  std::function<void(const Context&, const runtime::Launch&, const IndexerBackwardParams& params,
                     const TensorView& q)>
      start;
};

void indexer_topk(const Context& context, const Target& target, const ops::IndexerTopkProblem& problem,
                  const HeadSumPlan& plan);
void indexer_block_topk(const Context& context, const Target& target,
                        const ops::IndexerBlockTopkProblem& problem, const HeadSumPlan& plan);
void indexer_target(const Context& context, const Target& target, const ops::IndexerTargetProblem& problem,
                    const HeadSumPlan& plan);
void indexer_loss_forward(const Context& context, const Target& target,
                          const ops::IndexerLossProblem& problem, const HeadSumPlan& plan);
void indexer_loss_backward(const Context& context, const Target& target,
                           const ops::IndexerLossGradProblem& problem, const IndexerBackwardPlan& plan);

}  // namespace foveal::gpu
