// The policies of the flash kernels that serve a problem, and the arguments of those policies.
#pragma once

#include <string>

#include "backends/gpu/launch.hpp"
#include "flash/params.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::gpu {

struct FlashVariant {
  /// The head sizes are rounded up to `multiple`, for the tensor cores. Loads fill the rest with zeros.
  FlashVariant(const ops::FlashAttentionProblem& problem, int multiple);
  FlashVariant(const ops::FlashAttentionGradProblem& problem, int multiple);

  /// The instance of a kernel for this variant, given its plan as source text.
  std::string kernel(const char* name, const std::string& plan) const;

  /// The score policy as source text.
  std::string score_policy(bool with_score_mod = true) const;

  const ops::FlashAttentionProblem& problem;
  DType dtype;
  int head_dim;
  int value_dim;
  ops::ScoreFunction scores;
  bool is_listed;            // its mask policy is ListedMask, whose tiles must divide a cell
  bool has_bits;             // its mask policy does
  bool has_slope;            // its score policy does
  bool stages_bias = false;  // a plan sets it if its kernel loads the bias through TMA
  /// What the score policy takes of a thread's registers, beside the scores and their slopes.
  int score_registers = 0;
};

/// Whether the kernels get the score itself, and not a product that still lacks its outer scale.
bool is_unscaled(const ops::FlashAttentionProblem& problem);
/// Whether the score policy has steps of variant_steps.cuh.
bool reads_pairs(const ops::FlashAttentionProblem& problem);
/// Whether it has a bias of 16 bits whose rows TMA can read.
bool can_stage_bias(const ops::FlashAttentionProblem& problem);
/// Whether the derivative of its score function by the score can be other than 1.
bool has_traced_slope(const ops::FlashAttentionProblem& problem);

/// The source text of its ScoreMod, which is the identity if it has none.
std::string score_mod_of(const ops::FlashAttentionProblem& problem);
/// The source text of its bias's element type.
std::string bias_type_of(const ops::FlashAttentionProblem& problem);

ScoreScales scales_of(const ops::FlashAttentionProblem& problem);
VariantInputs variant_inputs_of(const ops::FlashAttentionProblem& problem);
VisibleCells visible_cells_of(const ops::FlashAttentionProblem& problem);

HeadTensor head_tensor(const TensorView& tensor);

/// Makes the `Input` through which a kernel reads a [batch, token, head, channel] tensor in tiles of `rows`.
template <class Input>
using MakeInput = Input (*)(const TensorView& tensor, bool is_packed, int rows);

/// That of a staged bias, whose channels are the keys.
template <class Input>
Input bias_input(const ops::FlashAttentionProblem& problem, MakeInput<Input> make_input, int rows) {
  return make_input(problem.bias->transpose(1, 2), false, rows);
}

}  // namespace foveal::gpu
