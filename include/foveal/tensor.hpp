// Strided views of the caller's memory, and handles that keep such memory alive.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace foveal {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64, kUInt8 };

std::int64_t size_of(DType dtype);
std::string to_string(DType dtype);

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda };

  Type type = Type::kCpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Type::kCuda, index}; }
  bool is_cuda() const { return type == Type::kCuda; }
  bool operator==(const Device&) const = default;
};

std::string to_string(Device device);

/// The sizes or the strides of a tensor, held without allocation.
class Dims {
 public:
  static constexpr int kMaxRank = 5;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), static_cast<int>(values.size())) {}
  Dims(const std::int64_t* values, int rank);

  int rank() const { return rank_; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

std::string to_string(const Dims& dims);

/// A view in the manner of DLPack: it owns nothing, and its strides count elements.
class TensorView {
 public:
  TensorView() = default;
  /// A view of contiguous, row-major memory.
  TensorView(void* data, DType dtype, Device device, const Dims& shape);
  TensorView(void* data, DType dtype, Device device, const Dims& shape, const Dims& strides);

  void* data() const { return data_; }
  template <class T>
  T* data_as() const {
    return static_cast<T*>(data_);
  }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int rank() const { return shape_.rank(); }
  std::int64_t size(int axis) const { return shape_[axis]; }
  std::int64_t stride(int axis) const { return strides_[axis]; }
  std::int64_t numel() const;
  bool is_contiguous() const;

  /// The elements `begin <= i < end` of one axis.
  TensorView slice(int axis, std::int64_t begin, std::int64_t end) const;
  /// One element of an axis, which is dropped.
  TensorView select(int axis, std::int64_t index) const;
  TensorView transpose(int first, int second) const;
  /// A new axis of size 1 before `axis`.
  TensorView unsqueeze(int axis) const;
  /// Repeats axes of size 1 through a stride of 0.
  TensorView expand(const Dims& shape) const;
  /// The same elements under another shape. Throws ValueError if the strides do not allow it.
  TensorView view(const Dims& shape) const;

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Device device_;
  Dims shape_;
  Dims strides_;
};

/// A view with a share in the ownership of its memory, for what outlives a call.
class Tensor : public TensorView {
 public:
  Tensor() = default;
  Tensor(const TensorView& view, std::shared_ptr<void> owner) : TensorView(view), owner_(std::move(owner)) {}

  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
};

/// The data of a tensor that may be absent.
template <class T>
T* data_or_null(const std::optional<TensorView>& tensor) {
  return tensor ? tensor->data_as<T>() : nullptr;
}

}  // namespace foveal
