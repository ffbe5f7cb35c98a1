#include "backends/cudnn/graph.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "runtime/driver.hpp"
#include "runtime/memory.hpp"
#include "runtime/stats.hpp"

namespace foveal::cudnn {
namespace {

using runtime::cudnn::HeuristicMode;
using runtime::cudnn::Key;
using runtime::cudnn::Kind;
using runtime::cudnn::Object;

constexpr std::int64_t kAlignment = 16;
constexpr int kMostEngines = 16;

std::vector<Object*> objects_of(const std::vector<Descriptor>& descriptors) {
  std::vector<Object*> objects(descriptors.size());
  std::ranges::transform(descriptors, objects.begin(), &Descriptor::get);
  return objects;
}

std::vector<Descriptor> configs_from(const Descriptor& heuristic) {
  std::vector<Descriptor> configs;
  while (configs.size() < kMostEngines) configs.emplace_back(Kind::kEngineConfig);
  std::vector<Object*> objects = objects_of(configs);
  const std::int64_t found = heuristic.get_all<Object*>(Key::kHeuristicResults, objects);
  configs.erase(configs.begin() + std::min<std::int64_t>(found, kMostEngines), configs.end());
  return configs;
}

}  // namespace

Type type_of(DType dtype) {
  if (dtype == DType::kFloat32) return Type::kFloat32;
  return dtype == DType::kFloat16 ? Type::kFloat16 : Type::kBFloat16;
}

Value Graph::tensor(Type type, const Dims& shape, const Dims& strides, bool is_virtual, bool is_by_value) {
  const Descriptor& made = keep(Descriptor(Kind::kTensor))
                               .set(Key::kTensorType, type)
                               .set_all<std::int64_t>(Key::kTensorShape, shape)
                               .set_all<std::int64_t>(Key::kTensorStrides, strides)
                               .set(Key::kTensorId, ++last_id_)
                               .set(Key::kTensorAlignment, kAlignment)
                               .set(Key::kTensorIsVirtual, is_virtual)
                               .set(Key::kTensorIsByValue, is_by_value)
                               .finish();
  return {made, shape, strides};
}

Value Graph::argument(const TensorView& layout) {
  argument_ids_.push_back(last_id_ + 1);
  return tensor(type_of(layout.dtype()), layout.shape(), layout.strides(), false, false);
}

Value Graph::constant(Type type, std::uint32_t bits) {
  constant_ids_.push_back(last_id_ + 1);
  constants_.push_back({bits});
  return tensor(type, {1, 1, 1, 1}, {1, 1, 1, 1}, false, true);
}

Value Graph::constant(float value) { return constant(Type::kFloat32, std::bit_cast<std::uint32_t>(value)); }
Value Graph::constant(int value) { return constant(Type::kInt32, value); }

Value Graph::temporary(const Dims& shape, Type type, const std::optional<Dims>& strides) {
  const Dims contiguous = TensorView(nullptr, DType::kFloat32, {}, shape).strides();
  return tensor(type, shape, strides.value_or(contiguous), true, false);
}

Value Graph::multiply(const Value& left, const Value& right, const Value& result) {
  const Descriptor& matmul = keep(Descriptor(Kind::kMatmul)).set(Key::kMatmulType, Type::kFloat32).finish();
  operations_.emplace_back(Kind::kMatmulOperation)
      .set(Key::kMatmulLeft, left.descriptor)
      .set(Key::kMatmulRight, right.descriptor)
      .set(Key::kMatmulResult, result.descriptor)
      .set(Key::kMatmul, matmul)
      .finish();
  return result;
}

Value Graph::reduce(Reduction mode, const Value& input, const Value& result) {
  const Descriptor& reduction = keep(Descriptor(Kind::kReduction))
                                    .set(Key::kReductionType, Type::kFloat32)
                                    .set(Key::kReductionMode, mode)
                                    .finish();
  operations_.emplace_back(Kind::kReductionOperation)
      .set(Key::kReduction, reduction)
      .set(Key::kReductionInput, input.descriptor)
      .set(Key::kReductionResult, result.descriptor)
      .finish();
  return result;
}

Value Graph::apply(Pointwise mode, std::initializer_list<Value> inputs, const Value& result,
                   Type arithmetic) {
  return record(
      Descriptor(Kind::kPointwise).set(Key::kPointwiseMode, mode).set(Key::kPointwiseType, arithmetic),
      inputs, result);
}

Value Graph::apply(Pointwise mode, std::initializer_list<Value> inputs) {
  return apply(mode, inputs, temporary(inputs.begin()->shape));
}

Value Graph::index(const Value& like, std::int64_t axis) {
  return record(Descriptor(Kind::kPointwise)
                    .set(Key::kPointwiseMode, Pointwise::kIndex)
                    .set(Key::kPointwiseType, Type::kFloat32)
                    .set(Key::kPointwiseAxis, axis),
                {like}, temporary(like.shape, Type::kInt32));
}

Value Graph::record(const Descriptor& pointwise, std::initializer_list<Value> inputs, const Value& result) {
  constexpr std::array kPorts = {Key::kPointwiseFirst, Key::kPointwiseSecond, Key::kPointwiseCondition};
  Descriptor& operation = operations_.emplace_back(Kind::kPointwiseOperation);
  operation.set(Key::kPointwise, keep(pointwise).finish());
  for (std::size_t port = 0; const Value& input : inputs) operation.set(kPorts.at(port++), input.descriptor);
  operation.set(Key::kPointwiseResult, result.descriptor).finish();
  return result;
}

Value Graph::transpose(const Value& input, Type type) {
  const TensorView swapped =
      TensorView(nullptr, DType::kFloat32, {}, input.shape, input.strides).transpose(2, 3);
  Value result = temporary(swapped.shape(), type, swapped.strides());
  operations_.emplace_back(Kind::kReshapeOperation)
      .set(Key::kReshapeInput, input.descriptor)
      .set(Key::kReshapeResult, result.descriptor)
      .finish();
  return result;
}

Plan::Plan(Graph graph, std::int64_t most_workspace_bytes) : graph_(std::move(graph)) {
  const runtime::cudnn::Session& session = runtime::cudnn::session();
  const std::lock_guard lock(*session.mutex);
  const runtime::RelaxedCaptureScope relaxed;
  Descriptor whole = graph_.keep(Descriptor(Kind::kGraph))
                         .set(Key::kGraphHandle, session.handle)
                         .set_all<Object*>(Key::kGraphOperations, objects_of(graph_.operations_));
  refusal_ = whole.try_to_finish();
  if (refusal_) return;
  Descriptor heuristic(Kind::kHeuristic);
  heuristic.set(Key::kHeuristicGraph, whole).set(Key::kHeuristicMode, HeuristicMode::kFastest);
  refusal_ = heuristic.try_to_finish();
  if (refusal_) return;

  refusal_ = "it has no engine";
  for (const Descriptor& config : configs_from(heuristic)) {
    Descriptor plan(Kind::kPlan);
    plan.set(Key::kPlanHandle, session.handle).set(Key::kPlanConfig, config);
    refusal_ = plan.try_to_finish();
    if (refusal_) continue;
    plan.get_all<std::int64_t>(Key::kPlanWorkspaceBytes, {&workspace_bytes_, 1});
    if (workspace_bytes_ <= most_workspace_bytes) {
      graph_.keep(config);
      plan_ = plan;
      return;
    }
    refusal_ = "its scratch would grow faster than the sequence";
  }
}

void Plan::run(const Context& context, std::span<const TensorView> arguments) const {
  const Tensor workspace =
      runtime::allocate_scratch(context, {workspace_bytes_}, DType::kUInt8, arguments.front().device());
  std::vector<std::int64_t> ids = graph_.argument_ids_;
  ids.insert(ids.end(), graph_.constant_ids_.begin(), graph_.constant_ids_.end());
  std::vector<void*> data(arguments.size());
  std::ranges::transform(arguments, data.begin(), &TensorView::data);
  std::vector<Graph::Constant> constants = graph_.constants_;
  for (Graph::Constant& constant : constants) data.push_back(&constant);

  Descriptor given(Kind::kArguments);
  given.set_all<void*>(Key::kArgumentData, data)
      .set_all<std::int64_t>(Key::kArgumentIds, ids)
      .set(Key::kArgumentWorkspace, workspace.data())
      .finish();
  const runtime::cudnn::Session& session = runtime::cudnn::session();
  const std::lock_guard lock(*session.mutex);
  runtime::cudnn::execute(session.handle, context.stream, plan_.value(), given);
  runtime::count_launch();
}

}  // namespace foveal::cudnn
