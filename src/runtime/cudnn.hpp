// cuDNN's graph interface, opened on first use. The part of it that foveal calls is declared here, so that
// the build needs no cuDNN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include "foveal/tensor.hpp"

namespace foveal::runtime::cudnn {

enum class Kind : int {
  kPointwise = 0,
  kEngineConfig = 3,
  kHeuristic = 4,
  kPlan = 5,
  kPointwiseOperation = 13,
  kGraph = 15,
  kArguments = 16,
  kTensor = 17,
  kMatmul = 18,
  kMatmulOperation = 19,
  kReduction = 21,
  kReductionOperation = 22,
  kReshapeOperation = 31,
};

enum class Key : int {
  kPointwiseMode = 0,
  kPointwiseType = 1,
  kPointwiseAxis = 9,
  kHeuristicMode = 200,
  kHeuristicGraph = 201,
  kHeuristicResults = 202,
  kPlanHandle = 400,
  kPlanConfig = 401,
  kPlanWorkspaceBytes = 402,
  kPointwise = 750,
  kPointwiseFirst = 751,
  kPointwiseSecond = 752,
  kPointwiseResult = 753,
  kPointwiseCondition = 758,
  kGraphHandle = 800,
  kGraphOperations = 801,
  kTensorAlignment = 900,
  kTensorType = 901,
  kTensorShape = 902,
  kTensorStrides = 903,
  kTensorId = 906,
  kTensorIsVirtual = 907,
  kTensorIsByValue = 908,
  kArgumentIds = 1000,
  kArgumentData = 1001,
  kArgumentWorkspace = 1003,
  kMatmulType = 1500,
  kMatmulLeft = 1520,
  kMatmulRight = 1521,
  kMatmulResult = 1522,
  kMatmul = 1523,
  kReductionMode = 1600,
  kReductionType = 1601,
  kReductionInput = 1610,
  kReductionResult = 1611,
  kReduction = 1612,
  kReshapeInput = 2200,
  kReshapeResult = 2201,
};

enum class Type : int { kFloat32 = 0, kFloat16 = 2, kInt32 = 4, kBFloat16 = 9, kBool = 11 };
enum class Reduction : int { kSum = 0, kMax = 3 };
enum class HeuristicMode : int { kFastest = 3 };
enum class Pointwise : int {
  kAdd = 0,
  kMultiply = 1,
  kDivide = 6,
  kSubtract = 9,
  kExp = 13,
  kLog = 15,
  kIdentity = 21,
  kGreater = 302,
  kGreaterOrEqual = 303,
  kIndex = 501,
  kSelect = 601,
};

struct Handle;
struct Object;

/// One of cuDNN's descriptions. Its attributes are set, and then it is finished. Copies share it.
class Descriptor {
 public:
  explicit Descriptor(Kind kind);

  Object* get() const { return object_.get(); }

  template <class Value>
  Descriptor& set(Key key, const Value& value) {
    return set_all(key, std::span<const Value>(&value, 1));
  }
  Descriptor& set(Key key, const Descriptor& other) { return set(key, other.get()); }
  template <class Value>
  Descriptor& set_all(Key key, std::span<const Value> values) {
    write(key, code_of<Value>(), std::ssize(values), static_cast<const void*>(values.data()));
    return *this;
  }

  /// Fills `values`, or the descriptors that they point to. Returns how many there are.
  template <class Value>
  std::int64_t get_all(Key key, std::span<Value> values) const {
    return read(key, code_of<Value>(), std::ssize(values), static_cast<void*>(values.data()));
  }

  /// Throws RuntimeError if cuDNN refuses it.
  Descriptor& finish();
  /// Returns cuDNN's reason instead.
  std::optional<std::string> try_to_finish();

 private:
  template <class Value>
  static constexpr int code_of() {
    if (std::is_same_v<Value, Handle*>) return 0;
    if (std::is_same_v<Value, Type>) return 1;
    if (std::is_same_v<Value, bool>) return 2;
    if (std::is_same_v<Value, std::int64_t>) return 3;
    if (std::is_same_v<Value, void*>) return 6;
    if (std::is_same_v<Value, HeuristicMode>) return 8;
    if (std::is_same_v<Value, Pointwise>) return 14;
    if (std::is_same_v<Value, Object*>) return 15;
    return std::is_same_v<Value, Reduction> ? 18 : -1;
  }

  void write(Key key, int code, std::int64_t count, const void* values);
  std::int64_t read(Key key, int code, std::int64_t count, void* values) const;

  std::shared_ptr<Object> object_;
};

/// Why cuDNN cannot be used, if it is missing or too old. This needs no GPU.
const std::optional<std::string>& unavailability();

/// The use of cuDNN in one CUDA context. A handle serves one thread at a time, so hold `mutex`.
struct Session {
  Handle* handle;
  std::unique_ptr<std::mutex> mutex = std::make_unique<std::mutex>();
};

/// That of the current context.
const Session& session();

/// Queues a plan on `stream`.
void execute(Handle* handle, void* stream, const Descriptor& plan, const Descriptor& arguments);

}  // namespace foveal::runtime::cudnn
