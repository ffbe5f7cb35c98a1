// The launches of flash attention, which both GPU back ends share. Each brings its own plans.
#pragma once

#include <optional>
#include <vector>

#include "backends/gpu/flash_variant.hpp"
#include "backends/gpu/score_grads.hpp"
#include "flash/params.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::gpu {

/// The mean length of the sequences in Q or K.
std::int64_t mean_length(const ops::FlashAttentionProblem& problem, const TensorView& tensor);
std::int64_t window_of(const ops::FlashAttentionProblem& problem);

// A thread needs one register for every 2 columns of its sums, and every 4 of a left operand.
constexpr int sum_registers(int columns) { return columns / 2; }
constexpr int operand_registers(int columns) { return columns / 4; }

struct FlashKernel {
  runtime::KernelSpec spec;
  int threads;
  int shared_bytes;
  int query_rows;  // that it loads at once
  bool stages_bias = false;
};

template <class Input>
struct FlashForwardLaunches {
  FlashKernel kernel;
  int tile_keys;
  bool is_persistent;  // one CTA on each SM draws the items; otherwise each item has its own
  MakeInput<Input> make_input;
  int item_parts = 1;      // An item has so many times the kernel's `query_rows`.
  int cluster_blocks = 1;  // So many CTAs share it.
  int batch_run = 1;       // the schedule's `run`, if items are drawn in batches
};

template <class Input>
struct FlashBackwardLaunches {
  std::vector<FlashKernel> passes;
  int tile_keys;
  int sum_columns;  // of a row of dQ in its fp32 accumulation buffer
  bool is_persistent;
  MakeInput<Input> make_input;
  /// Rounds the sums of dQ, which must then be zero at first. Without it, the passes begin and end them.
  std::optional<FlashKernel> finish;
  /// Whether the passes are fast enough that misses in L2 cost more than summing dK and dV in parts.
  bool is_bound_by_l2 = false;
  /// Whether the passes heed `aligns_visits`.
  bool can_align = false;
  /// Whether they heed `parts`, and so can themselves sum dK and dV over several items.
  bool can_join = false;
  /// Makes dQ by tiles of queries, if the other passes do not. There is then no accumulation buffer.
  std::optional<FlashKernel> query_pass;
  ScoreSumKernel score_sums = kPortableScoreSums;
};

/// `Input` is TensorMap or HeadTensor.
template <class Input>
void flash_forward(const Context& context, const Target& target, const ops::FlashAttentionProblem& problem,
                   const FlashForwardLaunches<Input>& plan);
template <class Input>
void flash_backward(const Context& context, const Target& target,
                    const ops::FlashAttentionGradProblem& problem, const FlashBackwardLaunches<Input>& plan);

}  // namespace foveal::gpu
