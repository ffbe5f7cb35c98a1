// The forward for few queries, which both GPU back ends share. Each brings its size of a tile of keys.
#pragma once

#include "backends/gpu/launch.hpp"
#include "flash/decode/params.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::gpu {

struct DecodeLaunches {
  decode::Plan plan;
  runtime::KernelSpec kernel;
  int heads_per_item;
  int items_per_kv;
  int item_tokens;
  int splits;
  int stages;
};

/// Whether these kernels should take a call from those of training. Only they can read a cache.
bool suits_decode(const Target& target, const ops::FlashAttentionProblem& problem);

/// `tile_keys` is that of the back end's training forward on the same problem.
DecodeLaunches plan_decode(const Target& target, const ops::FlashAttentionProblem& problem, int tile_keys);

void flash_decode(const Context& context, const Target& target, const ops::FlashAttentionProblem& problem,
                  const DecodeLaunches& launches);

}  // namespace foveal::gpu
