// The checks of a whole layer's weights and calls.
#pragma once

#include "foveal/layers/absorbed_mla.hpp"
#include "foveal/layers/compressed_sparse_attention.hpp"

namespace foveal::layers {

/// That the weights agree on the layer's sizes, type and device.
void check_weights(const MlaWeights& weights);
void check_weights(const CsaWeights& weights, const CsaOptions& options);

/// `input` is a weight [out,D] of the layer.
void check_forward(const Context& context, const TensorView& hidden, const Parameter& input);

/// What a forward leaves for `check_backward`.
struct Origin {
  const void* weight;  // the data of `input`
  std::int64_t tokens;
};

void check_backward(const Context& context, Origin saved, const TensorView& dout,
                    const std::optional<TensorView>& dhidden, double loss_factor, const Parameter& input);

}  // namespace foveal::layers
