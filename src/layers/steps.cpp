#include "layers/steps.hpp"

#include <utility>

#include "layers/tensors.hpp"

namespace foveal::layers {
namespace {

std::optional<TensorView> value_of(const std::optional<Parameter>& parameter) {
  return parameter ? std::optional(parameter->value) : std::nullopt;
}

std::optional<TensorView> grad_of(const std::optional<Parameter>& parameter) {
  return parameter ? parameter->grad : std::nullopt;
}

}  // namespace

void Upstream::from(const Context& context, const Parameter& weight, const Tensor& x,
                    const Tensor& dy) const {
  const Linear linear(weight);
  linear.defer_weight_grad(x, dy, deferred);
  if (dx) linear.backward(context, dy, *dx, write);
}

NormedProjection::NormedProjection(const Context& context, const Plan& plan, const Tokens& tokens, Tensor x,
                                   const TensorView& y)
    : plan_(plan), tokens_(tokens), x_(std::move(x)), projected_(Linear(plan.linear).forward(context, x_)) {
  norm_rope_forward(context, inputs(), plan_.options, by_heads(y));
}

void NormedProjection::backward(const Context& context, const TensorView& dy,
                                const Upstream& upstream) const {
  const Tensor dprojected = new_like(context, projected_);
  norm_rope_backward(context, inputs(), plan_.options, by_heads(dy),
                     {by_heads(dprojected), grad_of(plan_.scale), grad_of(plan_.bias)});
  upstream.from(context, plan_.linear, x_, dprojected);
}

TensorView NormedProjection::by_heads(const TensorView& rows) const {
  return rows.view({rows.size(0), plan_.heads, projected_.size(1) / plan_.heads});
}

NormRopeInputs NormedProjection::inputs() const {
  return {by_heads(projected_), value_of(plan_.scale), value_of(plan_.bias),
          plan_.rotates ? std::optional<TensorView>(tokens_.rotation) : std::nullopt, tokens_.ends};
}

Compression::Compression(const Context& context, const CompressorWeights& weights, double epsilon,
                         const Tokens& tokens, Tensor hidden, const TensorView& entries)
    : weights_(weights),
      epsilon_(epsilon),
      tokens_(tokens),
      hidden_(std::move(hidden)),
      values_(Linear(weights.wkv).forward(context, hidden_)),
      gates_(Linear(weights.wgate).forward(context, hidden_)) {
  compressor_forward(context, inputs(), {epsilon_}, entries);
}

void Compression::backward(const Context& context, const TensorView& dentries,
                           const std::optional<TensorView>& dhidden, WeightGrads& deferred) const {
  const Tensor dvalues = new_like(context, values_);
  const Tensor dgates = new_like(context, gates_);
  compressor_backward(context, inputs(), {epsilon_}, dentries,
                      {dvalues, dgates, weights_.bias.grad, weights_.norm.grad});
  const Upstream upstream{dhidden, Write::kAdd, deferred};
  upstream.from(context, weights_.wkv, hidden_, dvalues);
  upstream.from(context, weights_.wgate, hidden_, dgates);
}

CompressorInputs Compression::inputs() const {
  return {values_,
          gates_,
          weights_.bias.value,
          weights_.norm.value,
          tokens_.rotation,
          {tokens_.starts, tokens_.ends}};
}

}  // namespace foveal::layers
