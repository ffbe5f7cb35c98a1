// Dense attention on cuDNN's fused kernels, for GPUs whose own instructions foveal's kernels do not use.
#pragma once

#include <string>

#include "backends/target.hpp"
#include "foveal/context.hpp"
#include "problem/flash_attention.hpp"

namespace foveal::cudnn {

/// Whether the target wants cuDNN, and cuDNN can keep the contract on this call. To know that, it plans the
/// call. If only the first holds, it gives notice.
bool takes_forward(const Target& target, const ops::FlashAttentionProblem& problem);
bool takes_backward(const Target& target, const ops::FlashAttentionGradProblem& problem);

void flash_forward(const Context& context, const ops::FlashAttentionProblem& problem);
void flash_backward(const Context& context, const ops::FlashAttentionGradProblem& problem);

/// Where the portable kernels are far from a GPU's speed, says on stderr that `what` runs on them, once.
void give_notice(const Target& target, const std::string& what, const std::string& detail = "");

/// Unsplit keys promise a step of decoding the bits of training. Where cuDNN trains, says once that it has
/// not.
void give_notice_of_decoding(const Target& target, const ops::FlashAttentionProblem& problem);

}  // namespace foveal::cudnn
