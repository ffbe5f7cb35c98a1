// Sums a weight's gradient over rows, in an order that the shapes alone decide.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/memory.hpp"

namespace foveal::ops {

/// Rows are divided into at most so many parts.
inline constexpr std::int64_t kMostParts = 2048;

/// Each part adds to its own row of a table, whose last row is what the gradient held before.
class PartSums {
 public:
  /// The gradient is a vector or a matrix.
  PartSums(const Context& context, const std::optional<TensorView>& grad, std::int64_t parts)
      : context_(context) {
    if (!grad) return;
    grad_ = grad->rank() == 1 ? grad->unsqueeze(0) : *grad;
    table_ = runtime::allocate_scratch(context, {parts + 1, grad_->size(0), grad_->size(1)}, DType::kFloat32,
                                       grad->device());
    runtime::fill(context, table_.slice(0, 0, parts), 0);
    runtime::copy(context, *grad_, table_.select(0, parts));
  }

  /// Null without a gradient.
  float* table() const { return table_.data_as<float>(); }

  void finish() const {
    if (grad_) runtime::sum_last_axis(context_, table_.transpose(0, 1).transpose(1, 2), *grad_);
  }

 private:
  const Context& context_;
  std::optional<TensorView> grad_;
  Tensor table_;
};

}  // namespace foveal::ops
