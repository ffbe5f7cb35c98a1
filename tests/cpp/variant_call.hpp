// A dense call of variant attention on any device, and its formula in double.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "device_allocator.hpp"
#include "foveal/variant_attention.hpp"
#include "reference_attention.hpp"
#include "variants/dropout.hpp"
#include "variants/expression.hpp"

namespace foveal::testing {

struct VariantSizes {
  int batch = 2;
  int queries = 70;
  int keys = 90;
  int heads = 2;
  int kv_heads = 1;
  int dim = 8;
  int value_dim = 8;
};

/// A score function in two spellings. `formula` takes the score and then the floats that the function reads:
/// the second feature of the head, the query and the key, and the table's entry `entry(pair)`.
struct ScoreMod {
  std::string text;
  std::function<double(const std::array<double, 5>&, const Pair&)> formula;
  std::function<int(const Pair&)> entry = [](const Pair&) { return 0; };
};

/// Its tensors are on the CPU, by name. A gradient's name is its input's, after a "d".
class VariantCall {
 public:
  using Results = std::map<std::string, Values>;

  VariantCall(Device device, DType dtype, const VariantSizes& sizes)
      : device(device), dtype(dtype), sizes(sizes) {
    const auto [batch, queries, keys, heads, kv_heads, dim, value_dim] = sizes;
    add("q", {batch, queries, heads, dim}, dtype);
    add("k", {batch, keys, kv_heads, dim}, dtype);
    add("v", {batch, keys, kv_heads, value_dim}, dtype);
    add("dout", {batch, queries, heads, value_dim}, dtype);
    add("dlse", {batch, heads, queries});
  }

  const Tensor& add(const std::string& name, const Dims& shape, DType type = DType::kFloat32) {
    return tensors[name] = random.normal(shape, type);
  }

  void set_mask(int batch, int heads, const std::function<bool(const Pair&)>& sees) {
    Values visible;
    for (Pair at{}; at.batch < batch; ++at.batch) {
      for (at.head = 0; at.head < heads; ++at.head) {
        for (at.query = 0; at.query < sizes.queries; ++at.query) {
          for (at.key = 0; at.key < sizes.keys; ++at.key) visible.push_back(sees(at) ? 1 : 0);
        }
      }
    }
    tensors["visible"] = tensor_of(visible, {batch, heads, sizes.queries, sizes.keys}, DType::kUInt8);
    mask = plan_mask(
        dirty_context(),
        {.query_length = sizes.queries, .key_length = sizes.keys, .blocks = MaskBlocks{tensors["visible"]}});
  }

  void set_dropout(double p, double seed = 5) {
    dropout_p = p;
    tensors["seed"] = tensor_of({seed}, {1}, DType::kInt64);
  }

  /// Runs both directions, and gives every result.
  Results run(int threads = 3) const {
    static DeviceAllocator allocator;
    const Context context = device.is_cuda() ? Context{.allocator = &allocator} : dirty_context(threads);
    const auto place = [&](const Tensor& tensor) {
      return device.is_cuda()
                 ? allocator.copy_of(tensor_of(values_of(tensor), tensor.shape(), tensor.dtype()), device)
                 : tensor;
    };
    std::map<std::string, Tensor> placed;
    const auto input = [&](const std::string& name) -> std::optional<TensorView> {
      if (!tensors.contains(name)) return std::nullopt;
      return placed.try_emplace(name, place(tensors.at(name))).first->second;
    };
    std::map<std::string, Tensor> results;
    const auto result = [&](const std::string& name, const Tensor& like) {
      return results[name] = place(dirty_like(like));
    };
    const auto grad = [&](const std::string& name) -> std::optional<TensorView> {
      if (!tensors.contains(name)) return std::nullopt;
      return result("d" + name, tensors.at(name));
    };

    FlashAttentionInputs inputs{*input("q"), *input("k"), *input("v"), input("sink")};
    inputs.alibi_slopes = input("slopes");
    AttentionVariant variant{.bias = input("bias"),
                             .score_mod = {score_mod.text,
                                           {.floats = input("head")},
                                           {.floats = input("query")},
                                           {input("key_ints"), input("key")},
                                           {input("table_ints"), input("table")}},
                             .dropout_p = dropout_p,
                             .dropout_seed = input("seed")};
    if (mask) {
      variant.mask = *mask;
      variant.mask->cells = placed["cells"] = place(mask->cell_memory);
      variant.mask->bits = placed["bits"] = place(mask->bit_memory);
    }
    const FlashAttentionOutputs outputs{result("out", tensors.at("dout")), result("lse", tensors.at("dlse"))};
    variant_attention_forward(context, inputs, options, variant, outputs,
                              {result("max", dirty({sizes.heads}))});
    variant_attention_backward(context, inputs, options, variant, outputs, {*input("dout"), input("dlse")},
                               {*grad("q"), *grad("k"), *grad("v"), grad("sink")},
                               {grad("bias"), grad("head"), grad("query"), grad("key"), grad("table")});
    Results values;
    for (const auto& [name, tensor] : results)
      values[name] = values_of(allocator.copy_of(tensor, Device::cpu()));
    return values;
  }

  void expect_the_formula() const {
    const Results exact = Formula(*this).results;
    for (const auto& [name, values] : run()) {
      const bool is_exact_in_fp32 = (name == "lse" || name == "max") && !device.is_cuda();
      EXPECT_TRUE(is_close(tensor_of(values, {std::ssize(values)}), exact.at(name),
                           is_exact_in_fp32 ? DType::kFloat32 : dtype))
          << name;
    }
  }

  Device device;
  DType dtype;
  VariantSizes sizes;
  Random random;
  std::map<std::string, Tensor> tensors;
  FlashAttentionOptions options;
  std::optional<OwnedMaskPlan> mask;
  ScoreMod score_mod;
  double dropout_p = 0;

 private:
  // An input and its gradient. An absent one is a single 0, and an axis of size 1 is broadcast.
  struct Input {
    std::int64_t at(std::initializer_list<std::int64_t> index) const {
      std::int64_t offset = 0;
      const std::int64_t* size = shape.begin();
      for (const std::int64_t* i = index.begin(); size != shape.end(); ++i, ++size)
        offset = offset * *size + (*size == 1 ? 0 : *i);
      return offset;
    }

    Dims shape;
    Values values = {0};
    Values grads = {0};
  };

  struct Formula {
    // One visible pair. The first of its places is in the bias, and the first of its slopes is by the score.
    struct Term {
      std::int64_t key_row;
      double score;
      double dot_slope;
      double kept;
      std::array<std::int64_t, 5> places;
      std::array<double, 5> slopes;
    };

    explicit Formula(const VariantCall& call) : call(call) {
      for (const auto& [name, tensor] : call.tensors)
        inputs[name] = {tensor.shape(), values_of(tensor), Values(tensor.numel())};
      results = {{"out", Values(dout.values.size())}, {"lse", {}}, {"max", Values(sizes.heads, -kInfinity)}};
      for (Pair at{}; at.batch < sizes.batch; ++at.batch) {
        for (at.head = 0; at.head < sizes.heads; ++at.head) {
          for (at.query = 0; at.query < sizes.queries; ++at.query) attend(at);
        }
      }
      for (const auto& [name, input] : inputs) results["d" + name] = input.grads;
      results["dq"] = q.grads;
      results["dk"] = k.grads;
      results["dv"] = v.grads;
    }

    bool is_visible(const Pair& at, int ahead) const {
      const FlashAttentionOptions& options = call.options;
      if ((options.causal && ahead > 0) || (options.window_left >= 0 && -ahead > options.window_left) ||
          (options.window_right >= 0 && ahead > options.window_right))
        return false;
      return !call.mask || visible.values[visible.at({at.batch, at.head, at.query, at.key})] != 0;
    }

    Term term_of(const Pair& at, std::int64_t row, int ahead) const {
      const auto [batch, head, query, key] = at;
      Term term{.key_row = (batch * sizes.keys + key) * sizes.kv_heads + head * sizes.kv_heads / sizes.heads,
                .dot_slope = call.options.softmax_scale.value_or(1 / std::sqrt(sizes.dim)),
                .kept = 1,
                .places = {floats[0]->at({batch, head, query, key}), floats[1]->at({batch, head, 1}),
                           floats[2]->at({batch, head, 1, query}), floats[3]->at({batch, head, 1, key}),
                           call.score_mod.entry(at)},
                .slopes = {1}};
      term.score = term.dot_slope * dot(q.row(row), k.row(term.key_row), q.width);
      if (const double cap = call.options.softcap; cap != 0) {
        term.score = cap * std::tanh(term.score / cap);
        term.dot_slope *= 1 - std::pow(term.score / cap, 2);
      }
      term.score += floats[0]->values[term.places[0]] - slopes.values[slopes.at({head})] * std::abs(ahead);
      if (call.score_mod.formula) modify(term, at);
      if (call.dropout_p > 0) {
        const auto stream = DropoutStream::of(std::llround(seed.values[0]), batch, sizes.heads, head);
        const bool is_kept =
            stream.draw_around(DropoutRate::of(call.dropout_p), query, key).keeps(query, key);
        term.kept = is_kept ? 1 / (1 - call.dropout_p) : 0;
      }
      return term;
    }

    void modify(Term& term, const Pair& at) const {
      constexpr double kStep = 1e-6;
      std::array<double, 5> arguments{term.score};
      for (int i = 1; i < 5; ++i) arguments[i] = floats[i]->values[term.places[i]];
      term.score = call.score_mod.formula(arguments, at);
      for (int i = 0; i < 5; ++i) {
        std::array<double, 5> above = arguments;
        std::array<double, 5> below = arguments;
        above[i] += kStep;
        below[i] -= kStep;
        term.slopes[i] =
            (call.score_mod.formula(above, at) - call.score_mod.formula(below, at)) / (2 * kStep);
      }
    }

    void attend(Pair at) {
      const std::int64_t row = (at.batch * sizes.queries + at.query) * sizes.heads + at.head;
      std::vector<Term> terms;
      Values scores;
      for (at.key = 0; at.key < sizes.keys; ++at.key) {
        const int ahead = at.key - (at.query + sizes.keys - sizes.queries);
        if (!is_visible(at, ahead)) continue;
        const Term term = term_of(at, row, ahead);
        if (term.score == -kInfinity) continue;
        terms.push_back(term);
        scores.push_back(term.score);
      }
      const bool has_sink = call.tensors.contains("sink");
      const double logit = has_sink ? sink.values[at.head] : -kInfinity;
      const double lse = log_sum_exp(scores, logit);
      const double dlse = inputs["dlse"].values[results["lse"].size()];
      results["lse"].push_back(lse);
      if (!scores.empty())
        results["max"][at.head] = std::max(results["max"][at.head], std::ranges::max(scores));

      double* out = results["out"].data() + row * v.width;
      for (const Term& term : terms) {
        const double weight = std::exp(term.score - lse) * term.kept;
        for (int i = 0; i < v.width; ++i) out[i] += weight * v.row(term.key_row)[i];
        v.add_grad(term.key_row, weight, dout.row(row), v.width);
      }
      const double delta = dot(dout.row(row), out, v.width) - dlse;
      if (has_sink) sink.grads[at.head] -= std::exp(logit - lse) * delta;
      for (const Term& term : terms) {
        const double dp = term.kept * dot(dout.row(row), v.row(term.key_row), v.width);
        const double dscore = std::exp(term.score - lse) * (dp - delta);
        for (int i = 0; i < 5; ++i) floats[i]->grads[term.places[i]] += dscore * term.slopes[i];
        const double ddot = dscore * term.slopes[0] * term.dot_slope;
        q.add_grad(row, ddot, k.row(term.key_row), q.width);
        k.add_grad(term.key_row, ddot, q.row(row), q.width);
      }
    }

    const VariantCall& call;
    VariantSizes sizes = call.sizes;
    Variable q{call.tensors.at("q")};
    Variable k{call.tensors.at("k")};
    Variable v{call.tensors.at("v")};
    Variable dout{call.tensors.at("dout")};
    std::map<std::string, Input> inputs;
    std::array<Input*, 5> floats = {&inputs["bias"], &inputs["head"], &inputs["query"], &inputs["key"],
                                    &inputs["table"]};
    Input& sink = inputs["sink"];
    const Input& slopes = inputs["slopes"];
    const Input& visible = inputs["visible"];
    const Input& seed = inputs["seed"];
    Results results;
  };
};

}  // namespace foveal::testing
