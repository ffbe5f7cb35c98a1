// Tensors for the tests of the operations.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>
#include <random>
#include <vector>

#include "foveal/context.hpp"
#include "foveal/runtime.hpp"
#include "runtime/memory.hpp"

namespace foveal::testing {

using Values = std::vector<double>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Its memory is full of NaN, and of -1 as integers.
class DirtyAllocator : public Allocator {
 public:
  Tensor allocate(const Dims& shape, DType dtype, Device device) override {
    Tensor tensor = host_allocator().allocate(shape, dtype, device);
    if (tensor.numel() != 0) std::memset(tensor.data(), 0xff, tensor.numel() * size_of(dtype));
    return tensor;
  }
};

inline Context dirty_context(int threads = 3) {
  static DirtyAllocator allocator;
  return {.allocator = &allocator, .num_threads = threads};
}

/// Calls `function(context)`, and fails its allocation after so many. Returns whether it needed that one.
template <class Function>
bool runs_out_of_memory(int allowed, const Function& function) {
  struct Rationed final : DirtyAllocator {
    Tensor allocate(const Dims& shape, DType dtype, Device device) override {
      if (left-- == 0) throw std::bad_alloc();
      return DirtyAllocator::allocate(shape, dtype, device);
    }
    int left = 0;
  } allocator;
  allocator.left = allowed;
  try {
    function(Context{.allocator = &allocator, .num_threads = 3});
  } catch (const std::bad_alloc&) {
    return true;
  }
  EXPECT_GE(allocator.left, 0) << "the failure was swallowed";
  return false;
}

inline Tensor dirty(const Dims& shape, DType dtype = DType::kFloat32) {
  return dirty_context().allocator->allocate(shape, dtype, Device::cpu());
}

inline Tensor dirty_like(const TensorView& tensor) { return dirty(tensor.shape(), tensor.dtype()); }

inline Tensor tensor_of(Values values, const Dims& shape, DType dtype = DType::kFloat32) {
  Tensor tensor = dirty(shape, dtype);
  runtime::copy({}, {values.data(), DType::kFloat64, Device::cpu(), shape}, tensor);
  return tensor;
}

inline Tensor ints(const Values& values) { return tensor_of(values, {std::ssize(values)}, DType::kInt32); }

inline Values values_of(const TensorView& tensor) {
  Values values(tensor.numel());
  runtime::copy({}, tensor, {values.data(), DType::kFloat64, Device::cpu(), tensor.shape()});
  return values;
}

inline void fill(const TensorView& tensor, double value) { runtime::fill({}, tensor, value); }

/// The same values with a last stride of 2, from a pointer that is off by one element.
inline Tensor scattered(const TensorView& tensor) {
  const Tensor pairs = dirty({tensor.numel(), 2}, tensor.dtype());
  Tensor odd(pairs.select(1, 1).view(tensor.shape()), pairs.owner());
  runtime::copy({}, tensor, odd);
  return odd;
}

class Random {
 public:
  Tensor normal(const Dims& shape, DType dtype = DType::kFloat32) {
    return draw(shape, dtype, std::normal_distribution<double>());
  }

  Tensor integers(const Dims& shape, int least, int most, DType dtype = DType::kInt32) {
    return draw(shape, dtype, std::uniform_int_distribution<int>(least, most));
  }

 private:
  template <class Distribution>
  Tensor draw(const Dims& shape, DType dtype, Distribution distribution) {
    Values values(TensorView(nullptr, dtype, Device::cpu(), shape).numel());
    for (double& value : values) value = distribution(engine_);
    return tensor_of(values, shape, dtype);
  }

  std::mt19937 engine_{1};
};

/// Within a few roundings, in `precision`, of the largest expected value. Infinities must match exactly.
inline ::testing::AssertionResult is_close(const TensorView& tensor, const Values& expected,
                                           DType precision) {
  const double tolerance = precision == DType::kFloat32 ? 3e-6 : precision == DType::kFloat16 ? 2e-3 : 16e-3;
  double largest = 1;
  for (const double value : expected)
    largest = std::isinf(value) ? largest : std::max(largest, std::abs(value));
  const Values actual = values_of(tensor);
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "the sizes differ";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

template <class Error>
auto throws(const char* words) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words));
}

/// Expects that no counter of kernel_stats() moves while it lives.
class ExpectNoWork {
 public:
  ExpectNoWork() = default;
  ExpectNoWork(const ExpectNoWork&) = delete;
  ExpectNoWork& operator=(const ExpectNoWork&) = delete;
  ~ExpectNoWork() {
    EXPECT_EQ(kernel_stats().launched, before_.launched);
    EXPECT_EQ(kernel_stats().scratch_bytes, before_.scratch_bytes);
  }

 private:
  KernelStats before_ = kernel_stats();
};

}  // namespace foveal::testing
