// A graph of cuDNN's elementary operations, and the plan that runs it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "foveal/context.hpp"
#include "runtime/cudnn.hpp"

namespace foveal::cudnn {

using runtime::cudnn::Descriptor;
using runtime::cudnn::Pointwise;
using runtime::cudnn::Reduction;
using runtime::cudnn::Type;

Type type_of(DType dtype);

/// A tensor of a graph. It has four axes.
struct Value {
  Descriptor descriptor;
  Dims shape;
  Dims strides;
};

class Plan;

class Graph {
 public:
  /// A tensor in memory. A plan takes their addresses in the order of these calls.
  Value argument(const TensorView& layout);
  Value constant(float value);
  Value constant(int value);
  /// One that is never stored. Without strides it is contiguous.
  Value temporary(const Dims& shape, Type type = Type::kFloat32, const std::optional<Dims>& strides = {});

  /// Each returns its `result`.
  Value multiply(const Value& left, const Value& right, const Value& result);
  Value reduce(Reduction mode, const Value& input, const Value& result);
  Value apply(Pointwise mode, std::initializer_list<Value> inputs, const Value& result,
              Type arithmetic = Type::kFloat32);
  /// In fp32, with a result like the first input.
  Value apply(Pointwise mode, std::initializer_list<Value> inputs);
  /// Swaps the last two axes.
  Value transpose(const Value& input, Type type);
  /// Each element's position along `axis`.
  Value index(const Value& like, std::int64_t axis);

 private:
  friend class Plan;

  Value tensor(Type type, const Dims& shape, const Dims& strides, bool is_virtual, bool is_by_value);
  Value constant(Type type, std::uint32_t bits);
  Value record(const Descriptor& pointwise, std::initializer_list<Value> inputs, const Value& result);
  Descriptor& keep(const Descriptor& part) { return parts_.emplace_back(part); }

  std::vector<Descriptor> parts_;
  std::vector<Descriptor> operations_;
  std::int64_t last_id_ = 0;
  std::vector<std::int64_t> argument_ids_;
  std::vector<std::int64_t> constant_ids_;
  struct alignas(16) Constant {
    std::uint32_t bits;
  };
  std::vector<Constant> constants_;
};

/// Both methods need the CUDA context in which it is to run.
class Plan {
 public:
  /// Takes the first engine that cuDNN recommends, can build, and that needs at most `most_workspace_bytes`.
  Plan(Graph graph, std::int64_t most_workspace_bytes);

  /// If there is no such engine, why not.
  const std::optional<std::string>& refusal() const { return refusal_; }

  void run(const Context& context, std::span<const TensorView> arguments) const;

 private:
  Graph graph_;
  std::optional<Descriptor> plan_;
  std::int64_t workspace_bytes_ = 0;
  std::optional<std::string> refusal_;
};

}  // namespace foveal::cudnn
