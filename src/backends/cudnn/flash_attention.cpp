// cuDNN recognises attention by the shape of its graph, so the order of the operations below is not free.
#include "backends/cudnn/flash_attention.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>
#include <vector>

#include "backends/cudnn/graph.hpp"
#include "runtime/driver.hpp"
#include "runtime/dry_run.hpp"
#include "runtime/log.hpp"
#include "runtime/memo.hpp"
#include "runtime/memory.hpp"

namespace foveal::cudnn {
namespace {

using enum Pointwise;
using ops::FlashAttentionGradProblem;
using ops::FlashAttentionProblem;
using Arguments = std::vector<TensorView>;

constexpr std::int64_t kMostElements = std::numeric_limits<int>::max();
constexpr std::int64_t kMostHeads = 65535;     // or sequences: each is an axis of cuDNN's grids
constexpr std::int64_t kMostTokens = 1 << 23;  // a window is compared in fp32

/// [B,S,H,D] as [B,H,S,D]. An axis of size 1 gets the stride that it would have if it were longer.
TensorView by_heads(const TensorView& tensor) {
  Dims strides = tensor.strides();
  if (tensor.size(0) == 1) strides[0] = std::max(tensor.size(1) * strides[1], tensor.size(2) * strides[2]);
  return TensorView(tensor.data(), tensor.dtype(), tensor.device(), tensor.shape(), strides).transpose(1, 2);
}

Dims with_columns(Dims shape, std::int64_t columns) {
  shape[3] = columns;
  return shape;
}

/// The LSE as [B,H,Sq,1].
TensorView column_of(const TensorView& lse) {
  return {lse.data(), lse.dtype(), lse.device(), {lse.size(0), lse.size(1), lse.size(2), 1}};
}

/// The sides of the band that hide any key.
struct Band {
  explicit Band(const FlashAttentionProblem& problem)
      : queries(static_cast<int>(problem.q.size(1))), keys(static_cast<int>(problem.k.size(1))) {
    if (problem.window_left < keys - 1) left = static_cast<int>(problem.window_left);
    if (problem.window_right < queries - 1) right = static_cast<int>(problem.window_right);
  }

  int queries;
  int keys;
  std::optional<int> left;
  std::optional<int> right;
};

Value hide(Graph& graph, Value scores, const Band& band) {
  const auto keep_if = [&](Pointwise comparison, const Value& first, const Value& second) {
    const Value is_seen =
        graph.apply(comparison, {first, second}, graph.temporary(scores.shape, Type::kBool), Type::kBool);
    return graph.apply(kSelect, {scores, graph.constant(-std::numeric_limits<float>::infinity()), is_seen});
  };
  if (band.right) {
    Value last = graph.index(scores, 2);
    const Value key = graph.index(scores, 3);
    const auto move = [&](Pointwise mode, int distance) {
      last = graph.apply(mode, {last, graph.constant(distance)}, graph.temporary(scores.shape, Type::kInt32),
                         Type::kInt32);
    };
    if (band.keys != band.queries) {
      move(kAdd, band.keys);
      move(kSubtract, band.queries);
    }
    if (*band.right != 0) move(kAdd, *band.right);
    scores = keep_if(kGreaterOrEqual, last, key);
  }
  if (band.left) {
    const Value query = graph.index(scores, 2);
    const Value key = graph.index(scores, 3);
    const auto reach = static_cast<float>(*band.left + 1 - band.keys + band.queries);
    scores = keep_if(kGreater, graph.apply(kAdd, {key, graph.constant(reach)}), query);
  }
  return scores;
}

Arguments arguments_of(const FlashAttentionProblem& problem) {
  return {by_heads(problem.q), by_heads(problem.k).transpose(2, 3), by_heads(problem.v),
          by_heads(problem.out), column_of(problem.lse)};
}

/// The last two are fp32 scratch for dO·O and for dQ. A plan needs no memory behind them.
Arguments arguments_of(const FlashAttentionGradProblem& problem, void* deltas = nullptr,
                       void* sums = nullptr) {
  Arguments all = arguments_of(problem.forward);
  all[2] = all[2].transpose(2, 3);
  for (const TensorView& grad : {problem.dout, problem.dq, problem.dk, problem.dv})
    all.push_back(by_heads(grad));
  const Device device = problem.dq.device();
  all.emplace_back(deltas, DType::kFloat32, device, Dims(all[4].shape()));
  all.emplace_back(sums, DType::kFloat32, device, Dims(all[0].shape()));
  return all;
}

std::vector<Value> declare(Graph& graph, const Arguments& arguments) {
  std::vector<Value> values;
  for (const TensorView& each : arguments) values.push_back(graph.argument(each));
  return values;
}

Graph graph_of(const FlashAttentionProblem& problem) {
  Graph graph;
  const std::vector<Value> all = declare(graph, arguments_of(problem));
  const auto& [q, keys, v, out, lse] = std::tie(all[0], all[1], all[2], all[3], all[4]);
  const Dims pairs = with_columns(q.shape, keys.shape[3]);

  const Value products = graph.multiply(q, keys, graph.temporary(pairs));
  const Value scores =
      hide(graph, graph.apply(kMultiply, {products, graph.constant(problem.scores.scale())}), Band(problem));
  const Value top = graph.reduce(Reduction::kMax, scores, graph.temporary(lse.shape));
  const Value weights = graph.apply(kExp, {graph.apply(kSubtract, {scores, top})});
  const Value sum = graph.reduce(Reduction::kSum, weights, graph.temporary(lse.shape));
  graph.apply(kAdd, {top, graph.apply(kLog, {sum})}, lse);
  graph.multiply(graph.apply(kDivide, {weights, sum}, graph.temporary(pairs, type_of(problem.q.dtype()))), v,
                 out);
  return graph;
}

Graph graph_of(const FlashAttentionGradProblem& problem) {
  Graph graph;
  const std::vector<Value> all = declare(graph, arguments_of(problem));
  const auto& [q, keys, values, out, lse] = std::tie(all[0], all[1], all[2], all[3], all[4]);
  const auto& [dout, dq, dk, dv, deltas, sums] = std::tie(all[5], all[6], all[7], all[8], all[9], all[10]);
  const Dims pairs = with_columns(q.shape, keys.shape[3]);
  const Type element = type_of(problem.dq.dtype());
  const Value scale = graph.constant(problem.forward.scores.scale());
  const auto sum_over_queries = [&](const Value& factors, const Value& rows, const Value& grad) {
    const Value by_key = graph.transpose(factors, element);
    Dims by_head = grad.shape;
    by_head[1] = q.shape[1];
    if (by_head == grad.shape) return graph.multiply(by_key, rows, grad);
    return graph.reduce(Reduction::kSum, graph.multiply(by_key, rows, graph.temporary(by_head, element)),
                        grad);
  };

  const Value dots =
      graph.reduce(Reduction::kSum, graph.apply(kMultiply, {dout, out}), graph.temporary(lse.shape));
  graph.apply(kMultiply, {dots, graph.constant(1.F)}, deltas);

  const Value scores = graph.apply(kMultiply, {graph.multiply(q, keys, graph.temporary(pairs)), scale});
  const Value weights =
      graph.apply(kExp, {hide(graph, graph.apply(kSubtract, {scores, lse}), Band(problem.forward))});
  sum_over_queries(weights, dout, dv);

  const Value weight_grads = graph.multiply(dout, values, graph.temporary(pairs));
  const Value score_grads = graph.apply(kMultiply, {graph.apply(kSubtract, {weight_grads, deltas}), weights});
  const Value product_grads = graph.apply(kMultiply, {score_grads, scale});
  sum_over_queries(product_grads, q, dk);
  graph.apply(kIdentity, {graph.multiply(product_grads, graph.transpose(keys, Type::kFloat32), sums)}, dq);
  return graph;
}

const FlashAttentionProblem* inputs_of(const FlashAttentionProblem& problem) { return &problem; }
const FlashAttentionProblem* inputs_of(const FlashAttentionGradProblem& problem) { return &problem.forward; }

/// For the current CUDA context. Plans are kept for good, since a CUDA graph may hold their kernels.
template <class Problem>
const Plan& plan_of(const Problem& problem) {
  using Key = std::vector<std::int64_t>;
  static auto& plans = *new runtime::Memo<Key, Plan>;

  const FlashAttentionProblem& inputs = *inputs_of(problem);
  const Band band(inputs);
  Key key = {reinterpret_cast<std::intptr_t>(runtime::cudnn::session().handle), band.left.value_or(-1),
             band.right.value_or(-1), std::bit_cast<std::int32_t>(inputs.scores.scale())};
  for (const TensorView& each : arguments_of(problem)) {
    key.insert(key.end(), each.shape().begin(), each.shape().end());
    key.insert(key.end(), each.strides().begin(), each.strides().end());
  }
  return plans.get(key, [&] {
    // Ample for fp32 sums of every gradient, head by head, with padding.
    const std::int64_t rows = inputs.q.size(0) * inputs.q.size(2) * (band.queries + band.keys + 512);
    const std::int64_t most_bytes = (32 << 20) + 8 * rows * (inputs.q.size(3) + inputs.v.size(3));
    return Plan(graph_of(problem), most_bytes);
  });
}

/// The kind of call that this is, if it is one that cuDNN must not take.
const char* obstacle_in(const FlashAttentionProblem& problem) {
  if (problem.packed) return "a packed batch";
  if (problem.mask || problem.bias || problem.score_mod || problem.dropout || problem.max_logits)
    return "a mask, a bias, a score_mod, dropout or return_max_logits";
  if (problem.scores.steps() != 0) return "a softcap, ALiBi or a scale that is not positive";
  if (problem.sink) return "a sink";
  // cuDNN does not scale P and dS into the range of fp16.
  if (problem.q.dtype() != DType::kBFloat16) return "float16";
  const std::int64_t head_dim = problem.q.size(3);
  const std::int64_t value_dim = problem.v.size(3);
  if (std::max(head_dim, value_dim) > 128 && (head_dim != 192 || value_dim != 128))
    return "heads above 128, other than 192/128";
  if (std::max(problem.q.size(1), problem.k.size(1)) > kMostTokens ||
      std::max(problem.q.size(0), problem.q.size(2)) > kMostHeads ||
      problem.lse.numel() / problem.q.size(1) * problem.k.size(1) * std::max(head_dim, value_dim) >
          kMostElements) {
    return "sizes beyond cuDNN's limits";
  }
  const Band band(problem);
  if (std::min(band.queries, band.keys) == 1) return "a single query or key";
  if ((band.left || band.right) && band.queries > band.keys) return "more queries than keys under a mask";
  return nullptr;
}

const char* obstacle_in(const FlashAttentionGradProblem& problem) {
  if (const char* found = obstacle_in(problem.forward)) return found;
  if (problem.deterministic) return "a deterministic backward";
  return problem.dlse ? "a gradient of the LSE" : nullptr;
}

bool has_plain_layout(const TensorView& tensor) {
  std::int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.stride(axis) <= 0) return false;
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return last < kMostElements && reinterpret_cast<std::uintptr_t>(tensor.data()) % 16 == 0;
}

template <class Problem>
bool takes(const Target& target, const Problem& problem) {
  if (target.gpu == nullptr || runtime::DryRun::active() != nullptr) return false;
  if (target.family != "cudnn") {
    if (target.lacks_cudnn) give_notice(target, "attention", runtime::cudnn::unavailability().value_or(""));
    return false;
  }
  const char* obstacle = obstacle_in(problem);
  if (obstacle == nullptr && !std::ranges::all_of(arguments_of(problem), has_plain_layout))
    obstacle = "an expanded, misaligned or huge tensor";
  if (obstacle != nullptr) {
    give_notice(target, std::string("attention with ") + obstacle);
    return false;
  }
  const runtime::DeviceScope scope(target.device);
  const std::optional<std::string>& refusal = plan_of(problem).refusal();
  if (refusal) give_notice(target, "attention that cuDNN refuses", *refusal);
  return !refusal;
}

}  // namespace

bool takes_forward(const Target& target, const FlashAttentionProblem& problem) {
  return takes(target, problem);
}

bool takes_backward(const Target& target, const FlashAttentionGradProblem& problem) {
  return takes(target, problem);
}

void flash_forward(const Context& context, const FlashAttentionProblem& problem) {
  const runtime::DeviceScope scope(problem.q.device());
  plan_of(problem).run(context, arguments_of(problem));
}

void flash_backward(const Context& context, const FlashAttentionGradProblem& problem) {
  const Device device = problem.dq.device();
  const Tensor deltas =
      runtime::allocate_scratch(context, problem.forward.lse.shape(), DType::kFloat32, device);
  const Tensor sums = runtime::allocate_scratch(context, problem.dq.shape(), DType::kFloat32, device);
  const runtime::DeviceScope scope(device);
  plan_of(problem).run(context, arguments_of(problem, deltas.data(), sums.data()));
}

void give_notice(const Target& target, const std::string& what, const std::string& detail) {
  if ((target.family != "cudnn" && !target.lacks_cudnn) || runtime::DryRun::active() != nullptr) return;
  static runtime::Memo<std::string, bool> given;
  given.get(what, [&] {
    runtime::log(what + " runs on the portable kernels, which are slower than cuDNN's and round differently" +
                 (detail.empty() ? "" : " (" + detail + ")") +
                 ". FOVEAL_GPU_BACKEND=portable runs all calls on them, without this notice.");
    return true;
  });
}

void give_notice_of_decoding(const Target& target, const FlashAttentionProblem& problem) {
  if (target.family != "cudnn" || problem.num_splits != 1 || runtime::DryRun::active() != nullptr) return;
  static std::once_flag given;
  std::call_once(given, [] {
    runtime::log(
        "decoding runs on foveal's own kernels, so even with num_splits=1 its bits are not those of a "
        "forward that cuDNN takes. FOVEAL_GPU_BACKEND=portable makes them equal, without this notice.");
  });
}

}  // namespace foveal::cudnn
