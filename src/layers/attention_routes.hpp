// The absorbed and the expanded attention for arguments that have been checked, as the mixed one calls them.
#pragma once

#include <optional>

#include "foveal/layers/mla_core.hpp"
#include "foveal/matmul.hpp"
#include "layers/routed_tokens.hpp"

namespace foveal::layers {

/// These throw if the attention that a route runs would refuse its widths or its options.
void check_absorbed_limits(const MlaCoreInputs& inputs, const MlaCoreOptions& options);
void check_expanded_limits(const MlaCoreInputs& inputs, const MlaCoreOptions& options);

struct AbsorbedKeys {
  KeySelection keys;
  /// Only these tokens attend. The others' rows of `heads`, `lse`, `target` and `dq` stay as they are.
  std::optional<RouteTokens> tokens;
};

void attend_absorbed(const Context& context, const MlaCoreInputs& inputs, const AbsorbedKeys& keys,
                     const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                     const TensorView& latent_out, const std::optional<TensorView>& target);

/// The target of tokens that took the other route. It writes zeros for those that `keys.tokens` leaves out.
void write_absorbed_target(const Context& context, const MlaScoreInputs& inputs, const TensorView& lse,
                           const AbsorbedKeys& keys, const MlaCoreOptions& options, const TensorView& target);

/// With kAdd, `dkv` is a contiguous fp32 table.
void attend_absorbed_backward(const Context& context, const MlaCoreInputs& inputs, const AbsorbedKeys& keys,
                              const MlaCoreOptions& options, const TensorView& latent_out,
                              const TensorView& lse, const TensorView& dheads,
                              const MlaCoreInputGrads& input_grads, Write dkv_write);

struct ExpandedKeys {
  PackedSequences sequences;
  std::optional<SelectedKeys> selected;
  /// The tiles of tokens in which `sequences` has any that count. With them, `dkv` must be added to.
  ops::LiveFlags live;
};

/// Where to add the target of the selected keys, if `backends::has_expanded_target`.
struct ExpandedTarget {
  RouteTokens early;
  TensorView head_sum;  // contiguous
};

void attend_expanded(const Context& context, const MlaCoreInputs& inputs, const ExpandedKeys& keys,
                     const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                     const std::optional<ExpandedTarget>& target = std::nullopt);

void attend_expanded_backward(const Context& context, const MlaCoreInputs& inputs, const ExpandedKeys& keys,
                              const MlaCoreOptions& options, const MlaCoreOutputs& outputs,
                              const TensorView& dheads, const MlaCoreInputGrads& input_grads,
                              Write dkv_write);

}  // namespace foveal::layers
