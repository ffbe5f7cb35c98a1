// The launches for the gradients of a bias and of a score function's inputs, on both GPU back ends.
#pragma once

#include <optional>
#include <string>

#include "backends/gpu/flash_variant.hpp"
#include "flash/score_grads.hpp"
#include "foveal/context.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::gpu {

/// A back end's kernel for the policies of flash/score_sums.cuh.
struct ScoreSumKernel {
  const char* header;
  const char* name;
  int threads;
  int shared_bytes;
  bool is_persistent;
  bool has_tma;  // It can then stage a bias, and take tiles of two blocks.
};

inline constexpr ScoreSumKernel kPortableScoreSums = {.header = "flash/portable/score_grads.cuh",
                                                      .name = "foveal::portable::score_sums",
                                                      .threads = kScoreGradThreads,
                                                      .shared_bytes = kScoreGradSharedBytes};

class ScoreGrads {
 public:
  /// Takes the scratch.
  ScoreGrads(const Context& context, const ops::FlashAttentionGradProblem& problem,
             const ScoreSumKernel& kernel);

  /// The backward's, which are complete after `find_lse_remainders`.
  VariantInputs variant_inputs() const;

  /// These two need the statistics of `flash_prepare`. The second makes the problem's `score_inputs`.
  void find_lse_remainders(const QueryTileStats* stats, int persistent_blocks) const;
  template <class Input>
  void run(const QueryTileStats* stats, MakeInput<Input> make_input, int persistent_blocks) const;

 private:
  ScoreGradParams params_of(const QueryTileStats* stats) const;

  const Context& context_;
  const ops::FlashAttentionGradProblem& problem_;
  const ScoreSumKernel& kernel_;
  Tensor lse_remainders_;
  Tensor tickets_;  // for a persistent kernel
  std::optional<Tensor> bias_parts_;
  Tensor table_bounds_;
  Tensor table_units_;
};

}  // namespace foveal::gpu
