// What the tests of the layers share.
#pragma once

#include <map>
#include <numeric>
#include <set>
#include <string>

#include "foveal/layers/layer.hpp"
#include "test_tensors.hpp"

namespace foveal::testing {

inline constexpr std::int64_t kHidden = 12;
inline constexpr std::int64_t kTokens = 20;

using Named = std::map<std::string, Values>;

/// A layer's weights and gradients, the same in every instance.
class Parameters {
 public:
  explicit Parameters(DType dtype) : dtype_(dtype) {}

  Named grad_values() const {
    Named all;
    for (const auto& [name, grad] : grads_) all[name] = values_of(grad);
    return all;
  }

  std::set<std::string> with_gradients() const {
    std::set<std::string> names;
    for (const auto& [name, grad] : grad_values()) {
      if (grad != Values(grad.size())) names.insert(name);
    }
    return names;
  }

  std::map<std::string, Tensor> values;

  Parameter add(const std::string& name, const Dims& shape) {
    Values drawn = values_of(random_.normal(shape));
    for (double& value : drawn) value = shape.rank() == 1 ? 1 + value / 4 : value / std::sqrt(shape[-1]);
    values[name] = tensor_of(drawn, shape, dtype_);
    fill(grads_[name] = dirty(shape), 0);
    return {values[name], grads_[name]};
  }

 private:
  DType dtype_;
  Random random_;
  std::map<std::string, Tensor> grads_;
};

/// Two documents, and padding after each.
struct Microbatch {
  explicit Microbatch(Random& random, DType dtype = DType::kFloat32, std::int64_t tokens = kTokens)
      : hidden(random.normal({tokens, kHidden}, dtype)),
        dout(random.normal(hidden.shape(), dtype)),
        dhidden(dirty_like(hidden)) {}

  MlaBatch batch() const { return {hidden, ints({0, 8, 18}), ints({7, 10})}; }

  template <class AnyLayer>
  auto run(AnyLayer& layer, double loss_scale = 1) const {
    auto forward = layer.forward(dirty_context(), batch());
    layer.backward(dirty_context(), *forward.saved, dout, dhidden, loss_scale);
    return forward;
  }

  Tensor hidden;
  Tensor dout;
  Tensor dhidden;
};

inline double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The slope of `objective` as `tensor` moves along `direction`.
template <class Objective>
double slope(const Tensor& tensor, const Values& direction, const Objective& objective) {
  constexpr double kStep = 2e-3;
  const Values start = values_of(tensor);
  const auto at = [&](double step) {
    Values moved = start;
    for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += step * direction[i];
    runtime::copy({}, tensor_of(moved, tensor.shape()), tensor);
    return objective();
  };
  const double result = (at(kStep) - at(-kStep)) / (2 * kStep);
  at(0);
  return result;
}

/// Holds the gradient of the hidden states and of every weight to a slope: that of the indexer's loss for the
/// weights `of_indexer`, and else that of the output.
template <class AnyLayer>
void expect_slopes(AnyLayer& layer, const Parameters& model, const std::set<std::string>& of_indexer) {
  Random random;
  const Microbatch data(random);
  MlaBatch batch = data.batch();
  batch.indices = data.run(layer, 30).indices;

  auto tensors = model.values;
  Named grads = model.grad_values();
  tensors["hidden"] = data.hidden;
  grads["hidden"] = values_of(data.dhidden);
  for (const auto& [name, tensor] : tensors) {
    const bool learns_from_loss = of_indexer.contains(name);
    const Values direction = values_of(random.normal(tensor.shape()));
    const double expected = slope(tensor, direction, [&] {
      const auto forward = layer.forward(dirty_context(), batch);
      return learns_from_loss ? 30 * values_of(forward.indexer_loss)[0]
                              : dot(values_of(forward.out), values_of(data.dout));
    });
    EXPECT_NEAR(dot(grads[name], direction), expected, 0.01 * (1 + std::abs(expected))) << name;
  }
}

/// The results of a step whose padding holds this value, in the hidden states and in the output's gradient.
template <class AnyLayer>
Named run_with_padding(AnyLayer& layer, const Parameters& model, double padding) {
  Random random;
  const Microbatch data(random);
  for (const int token : {7, 18, 19}) {
    fill(data.hidden.select(0, token), padding);
    fill(data.dout.select(0, token), padding);
  }
  const auto forward = data.run(layer);
  EXPECT_EQ(values_of(forward.out.select(0, 7)), Values(kHidden));
  EXPECT_EQ(values_of(data.dhidden.select(0, 19)), Values(kHidden));
  Named results = model.grad_values();
  results["out"] = values_of(forward.out);
  results["loss"] = values_of(forward.indexer_loss);
  return results;
}

}  // namespace foveal::testing
