#include "foveal/variant_attention.hpp"

#include <tuple>

#include "foveal/error.hpp"
#include "variant_call.hpp"

namespace foveal::testing {
namespace {

using ::testing::Each;
using Arguments = std::array<double, 5>;

// score · head + query · sin(key) + table[(q - k) mod 37]
const ScoreMod& reads_everything() {
  static const ScoreMod function{
      "score;head_float 1;fmul 0 1;query_float 1;key_float 1;sin 4;fmul 3 5;fadd 2 6;"
      "query;key;sub 8 9;int 37;mod 10 11;table_float 12;fadd 7 13",
      [](const Arguments& x, const Pair&) { return x[0] * x[1] + x[2] * std::sin(x[3]) + x[4]; },
      [](const Pair& at) { return ((at.query - at.key) % 37 + 37) % 37; }};
  return function;
}

void read_everything(VariantCall& call, int batch, int heads) {
  call.score_mod = reads_everything();
  call.add("head", {batch, heads, 2});
  call.add("query", {batch, heads, 2, call.sizes.queries});
  call.add("key", {batch, heads, 3, call.sizes.keys});
  call.add("table", {40});
}

// With empty, full and partial cells, and with rows and keys that see nothing.
bool with_holes(const Pair& at) {
  const int kind = (at.query / 64 + at.key / 128 + at.batch + 2 * at.head) % 3;
  if (kind != 2) return kind == 1;
  return at.query % 11 != 3 && at.key % 13 != 5 && (at.query * 7 + at.key * at.key) % 5 < 2;
}

class VariantAttention : public ::testing::TestWithParam<Device::Type> {
 protected:
  void SetUp() override {
    if (device.is_cuda() && cuda_devices().empty()) GTEST_SKIP() << "no GPU";
  }

  VariantCall call_of(const VariantSizes& sizes = {}) const {
    return {device, device.is_cuda() ? DType::kFloat16 : DType::kFloat32, sizes};
  }

  VariantCall call_with_everything(const VariantSizes& sizes, DType dtype) const {
    VariantCall call(device, dtype, sizes);
    call.options = {.window_left = 150, .window_right = 9, .softcap = 3, .deterministic = true};
    call.add("sink", {sizes.heads});
    call.tensors["slopes"] = tensor_of(Values(sizes.heads, 0x1p-6), {sizes.heads});
    call.add("bias", {1, 1, sizes.queries, sizes.keys}, dtype);
    call.set_mask(1, sizes.heads, with_holes);
    read_everything(call, 1, sizes.heads);
    call.set_dropout(0.25);
    return call;
  }

  Device device{GetParam(), 0};
};

TEST_P(VariantAttention, MasksByBatchAndHead) {
  for (const auto& [batch, heads] : {std::pair(1, 1), {2, 1}, {1, 2}, {2, 2}}) {
    VariantCall call = call_of({.queries = 70, .keys = 270});
    call.set_mask(batch, heads, with_holes);
    if (batch == heads) call.add("sink", {2});
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, JoinsAMaskWithTheBand) {
  for (const auto& [queries, keys, left] : {std::tuple(140, 300, 37), {200, 130, -1}, {1, 4200, 200}}) {
    VariantCall call = call_of({1, queries, keys, 3, 1});
    call.options = {.causal = true, .window_left = left};
    call.set_mask(1, 1, with_holes);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, GivesZerosWhereAllIsHidden) {
  for (const bool by_bias : {false, true}) {
    VariantCall call = call_of();
    if (by_bias) {
      fill(call.add("bias", {1, 1, 70, 90}), -kInfinity);
    } else {
      call.set_mask(1, 1, [](const Pair&) { return false; });
    }
    for (const auto& [name, values] : call.run())
      EXPECT_THAT(values, Each(name == "lse" || name == "max" ? -kInfinity : 0)) << name;
  }
}

TEST_P(VariantAttention, BroadcastsABiasOnEveryAxis) {
  for (int axes = 0; axes < 16; ++axes) {
    SCOPED_TRACE(axes);
    VariantCall call = call_of({2, 35, 70, 4, 2});
    Dims shape{2, 4, 35, 70};
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (axes >> axis & 1) != 0 ? 1 : shape[axis];
    call.options.causal = axes % 3 == 0;
    call.add("sink", {4});
    call.add("bias", shape);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, TakesABiasOfAnyStridesInTheTypeOfQ) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    VariantCall call(device, dtype, {});
    const Tensor bias = call.add("bias", {1, 2, 70, 90}, dtype);
    fill(bias.slice(2, 3, 5), -kInfinity);
    fill(bias.slice(3, 1, 80).slice(2, 20, 70), -kInfinity);
    call.expect_the_formula();
    call.tensors["bias"] = scattered(bias);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, SumsOverMoreHeadsThanABlockHolds) {
  for (const int heads : {1, 130}) {
    VariantCall call = call_of({2, 3, 20, 130, 1});
    call.add("bias", {1, heads, 3, 20});
    read_everything(call, 2, heads);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, DifferentiatesWhatAScoreFunctionReads) {
  for (const auto& [batch, heads] : {std::pair(1, 1), {2, 4}}) {
    VariantCall call = call_of({2, 70, 90, 4, 2});
    call.options.causal = batch == 1;
    read_everything(call, batch, heads);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, IgnoresWhatAScoreFunctionMakesOfHiddenPairs) {
  VariantCall call = call_of({1, 70, 70});
  call.options = {.causal = true, .softcap = 5};
  call.add("head", {1, 2, 2});
  // The root is NaN above the diagonal.
  call.score_mod = {"query;key;sub 0 1;to_float 2;sqrt 3;tanh 4;head_float 1;fmul 5 6;score;fmul 7 8",
                    [](const Arguments& x, const Pair& at) {
                      return std::tanh(std::sqrt(at.query - at.key)) * x[1] * x[0];
                    }};
  call.expect_the_formula();
}

TEST_P(VariantAttention, LetsAScoreFunctionHideKeysOrIgnoreTheScore) {
  VariantCall call = call_of();
  call.tensors["key_ints"] = call.random.integers({1, 1, 1, 90}, 0, 9, DType::kInt64);
  call.tensors["table_ints"] = tensor_of({1, 0, 0, 1}, {4}, DType::kUInt8);
  const Values kinds = values_of(call.tensors["key_ints"]);
  call.score_mod = {"key_int 0;table_int 0;score;float -inf;fwhere 1 2 3",
                    [&](const Arguments& x, const Pair& at) {
                      return kinds[at.key] == 0 || kinds[at.key] == 3 ? x[0] : -kInfinity;
                    }};
  call.expect_the_formula();
  call.score_mod = {"float 0.5", [](const Arguments&, const Pair&) { return 0.5; }};
  call.expect_the_formula();
}

TEST_P(VariantAttention, PassesNoGradientThroughAClampBeforeARoot) {
  VariantCall call = call_of({1, 9, 9});
  fill(call.add("bias", {1, 1, 9, 9}).slice(3, 0, 4), -20);
  fill(call.tensors["bias"].slice(3, 4, 9), 20);
  call.score_mod = {"score;float 0;fmax 0 1;sqrt 2",
                    [](const Arguments& x, const Pair&) { return std::sqrt(std::max(x[0], 0.0)); }};
  call.expect_the_formula();
}

TEST_P(VariantAttention, DropsTheWeightsThatTheDrawsName) {
  for (const double p : {0.1, 0.9, 1.0}) {
    VariantCall call = call_of({2, 50, 150, 4, 2});
    call.options = {.window_left = p == 0.1 ? 77 : -1, .window_right = p == 0.1 ? 0 : -1};
    call.add("sink", {4});
    call.set_dropout(p);
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, DropsFromAPackedBatchAsFromADenseOne) {
  VariantCall call = call_of({3, 21, 75});
  call.set_dropout(0.5);
  const VariantCall::Results dense = call.run();

  DeviceAllocator allocator;
  const Context context{.allocator = &allocator};
  std::map<std::string, Tensor> flat;
  for (const char* name : {"q", "k", "v", "dout"}) {
    const Tensor& tensor = call.tensors[name];
    flat[name] = allocator.copy_of(tensor.view({3 * tensor.size(1), tensor.size(2), tensor.size(3)}), device);
    flat[name == std::string("dout") ? "out" : std::string("d") + name] =
        allocator.copy_of(flat[name], device);
  }
  const auto place = [&](const char* name, const Tensor& tensor) {
    return flat[name] = allocator.copy_of(tensor, device);
  };
  const FlashAttentionInputs inputs{
      flat["q"], flat["k"], flat["v"], std::nullopt,
      PackedSequences{place("cu_q", ints({0, 21, 42, 63})), place("cu_k", ints({0, 75, 150, 225}))}};
  const AttentionVariant variant{.dropout_p = 0.5, .dropout_seed = place("seed", call.tensors["seed"])};
  const FlashAttentionOutputs outputs{flat["out"], place("lse", dirty({2, 63}))};
  const Tensor dlse = place("dlse", tensor_of(values_of(call.tensors["dlse"].transpose(0, 1)), {2, 63}));
  variant_attention_forward(context, inputs, {}, variant, outputs, {});
  variant_attention_backward(context, inputs, {}, variant, outputs, {flat["dout"], dlse},
                             {flat["dq"], flat["dk"], flat["dv"]}, {});
  EXPECT_EQ(values_of(allocator.copy_of(flat["out"], Device::cpu())), dense.at("out"));
  for (const char* name : {"dq", "dk", "dv"})
    EXPECT_TRUE(is_close(allocator.copy_of(flat[name], Device::cpu()), dense.at(name), call.dtype)) << name;
}

TEST_P(VariantAttention, AppliesEverythingInOrder) {
  call_with_everything({2, 70, 260, 4, 2}, call_of().dtype).expect_the_formula();
  call_with_everything({1, 130, 70, 3, 3}, DType::kBFloat16).expect_the_formula();
}

TEST_P(VariantAttention, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const Dims& bias : {Dims{1, 1, 200, 200}, {2, 4, 200, 200}, {1, 1, 1, 200}}) {
    VariantCall call = call_with_everything({2, 200, 200, 4, 2, 64, 64}, call_of().dtype);
    call.add("bias", bias);
    const VariantCall::Results alone = call.run(1);
    for (const int threads : {2, 5}) EXPECT_TRUE(call.run(threads) == alone) << threads;
  }
}

TEST_P(VariantAttention, KeepsARowsBitsWithoutTheLaterOnes) {
  VariantCall call = call_with_everything({1, 200, 200}, call_of().dtype);
  call.options = {.causal = true, .window_left = 150};
  const Values whole = call.run().at("out");
  call.sizes.queries = call.sizes.keys = 141;
  for (auto& [name, tensor] : call.tensors) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.size(axis) == 200) tensor = {tensor.slice(axis, 0, 141), tensor.owner()};
    }
  }
  call.set_mask(1, 2, with_holes);
  const Values part = call.run().at("out");
  EXPECT_TRUE(std::equal(part.begin(), part.end(), whole.begin()));
}

TEST_P(VariantAttention, TakesAnyHeadSize) {
  for (const auto& [dim, value_dim] : {std::pair(1, 1), {3, 17}, {100, 5}, {257, 511}, {512, 512}}) {
    SCOPED_TRACE(dim);
    VariantCall call = call_of({1, 9, 70, 2, 1, dim, value_dim});
    call.options.causal = true;
    call.expect_the_formula();
  }
}

TEST_P(VariantAttention, DoesEmptyWork) {
  for (const VariantSizes& sizes : {VariantSizes{.batch = 0}, {.queries = 0}, {.keys = 0}}) {
    VariantCall call = call_of(sizes);
    call.add("bias", {1, 2, sizes.queries, sizes.keys});
    read_everything(call, 1, 2);
    call.set_dropout(0.5);
    const ExpectNoWork no_work;
    call.expect_the_formula();
  }
}

INSTANTIATE_TEST_SUITE_P(, VariantAttention, ::testing::Values(Device::Type::kCpu, Device::Type::kCuda),
                         [](const auto& test) { return test.param == Device::Type::kCpu ? "cpu" : "gpu"; });

VariantCall cpu_call(const VariantSizes& sizes = {2, 5, 7}) {
  return {Device::cpu(), DType::kFloat32, sizes};
}

// On a GPU the two may cut the keys into different tiles.
TEST(VariantAttentionOnCpu, HasTheBitsOfCausalAttentionUnderACausalMask) {
  VariantCall call = cpu_call({1, 200, 200});
  call.options.causal = true;
  const VariantCall::Results band = call.run();
  call.options.causal = false;
  call.set_mask(1, 1, [](const Pair& at) { return at.key <= at.query; });
  const VariantCall::Results masked = call.run();
  for (const char* name : {"out", "lse", "max"}) EXPECT_EQ(masked.at(name), band.at(name)) << name;
}

// Such a bias swallows the scores in fp32, and the LSE cannot hold the logarithm of the number of keys.
TEST(VariantAttentionOnCpu, SpreadsARowEvenlyUnderAHugeBias) {
  for (const double huge : {-1e9, double{std::numeric_limits<float>::lowest()}}) {
    VariantCall call = cpu_call();
    fill(call.add("bias", {1, 1, 5, 7}), huge);
    const VariantCall::Results results = call.run();
    fill(call.tensors["bias"], 0);
    fill(call.tensors["q"], 0);
    const VariantCall::Results even = call.run();
    for (const char* name : {"out", "dq", "dv", "dbias"}) {
      const Values& values = results.at(name);
      EXPECT_TRUE(is_close(tensor_of(values, {std::ssize(values)}), even.at(name), DType::kFloat32)) << name;
    }
  }
}

TEST(VariantAttentionOnCpu, RefusesBadExpressions) {
  std::string too_long = "score";
  for (int i = 0; i < kMostInstructions; ++i) too_long += ";exp 0";
  for (const auto& [text, reason] : {std::pair<std::string, const char*>("cube", "names no operation"),
                                     {"score;;exp 0", "names no operation"},
                                     {"score;fadd 0", "lacks a number"},
                                     {"float x", "lacks a number"},
                                     {"score;exp 0 0", "too many operands"},
                                     {"score;exp 1", "an earlier float"},
                                     {"score;exp -1", "an earlier float"},
                                     {"key;exp 0", "an earlier float"},
                                     {"score;to_float 0", "an earlier integer"},
                                     {"key", "must give a float"},
                                     {"key_float 0", "key_floats, which is absent"},
                                     {"head_float 2", "the number of a feature"},
                                     {"", "no text"},
                                     {too_long, "the limit is 256"}}) {
    VariantCall call = cpu_call();
    call.add("head", {1, 1, 2});
    call.score_mod.text = text;
    const ExpectNoWork no_work;
    EXPECT_THAT([&] { call.run(); }, throws<ValueError>(reason)) << text;
  }
}

TEST(VariantAttentionOnCpu, RefusesBadShapesAndTypes) {
  const auto run_with = [](const std::function<void(VariantCall&)>& change) {
    return [change] {
      VariantCall call = cpu_call();
      read_everything(call, 1, 1);
      change(call);
      call.run();
    };
  };
  const auto with = [&](const char* name, const Dims& shape, DType dtype = DType::kFloat32) {
    return run_with([=](VariantCall& call) { call.add(name, shape, dtype); });
  };
  EXPECT_THAT(with("bias", {1, 1, 5, 6}), throws<ValueError>("bias has shape"));
  EXPECT_THAT(with("bias", {5, 7}), throws<ValueError>("bias"));
  EXPECT_THAT(with("bias", {1, 1, 5, 7}, DType::kFloat16), throws<TypeError>("bias has dtype"));
  EXPECT_THAT(with("head", {3, 1, 2}), throws<ValueError>("head_floats has shape"));
  EXPECT_THAT(with("query", {1, 1, 2, 7}), throws<ValueError>("query_floats has shape"));
  EXPECT_THAT(with("key", {1, 1, 2, 7}, DType::kFloat16), throws<TypeError>("key_floats"));
  EXPECT_THAT(run_with([](VariantCall& call) { call.set_dropout(1.5); }), throws<ValueError>("from 0 to 1"));
  EXPECT_THAT(run_with([](VariantCall& call) { call.set_dropout(kNan); }), throws<ValueError>("from 0 to 1"));
  EXPECT_THAT(run_with([](VariantCall& call) { call.dropout_p = 0.5; }),
              throws<ValueError>("no dropout_seed"));
  EXPECT_THAT(run_with([](VariantCall& call) { call.set_mask(3, 1, with_holes); }),
              throws<ValueError>("mask has shape"));
  EXPECT_THAT(run_with([](VariantCall& call) {
                call.sizes.keys = 8;
                call.set_mask(1, 1, with_holes);
              }),
              throws<ValueError>("mask has shape"));
}

TEST(Expression, HasTheDerivativesOfItsValues) {
  constexpr float kStep = 0x1p-8F;
  int checked = 0;
  for (int number = 0; number < kOperationCount; ++number) {
    const Instruction form{static_cast<Op>(number), {}};
    if (operation_of(form.op).result != 'f') continue;
    for (const auto& operands : {std::array<Value, 3>{{{1, 0.7F}, {0, 1.3F}, {0, -0.4F}}},
                                 {{{0, 2.2F}, {0, -0.6F}, {0, 0.9F}}},
                                 {{{0, -1.4F}, {0, 3}, {0, 0.2F}}}}) {
      for (int which = 0; which < 3; ++which) {
        const auto value = [&](float step) {
          std::array<Value, 3> moved = operands;
          moved[which].f += step;
          return compute(form.op, moved[0], moved[1], moved[2]).f;
        };
        if (!form.takes(which, 'f') || std::isnan(value(kStep))) continue;
        const float slope = (value(kStep) - value(-kStep)) / (2 * kStep);
        EXPECT_NEAR(derivative(form.op, which, operands[0], operands[1], value(0)), slope,
                    1e-3 * (1 + std::abs(slope)))
            << operation_of(form.op).name << " by " << which;
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 60);
}

// The fates of 2^19 pairs, each against that of a neighbour.
class DropoutStatistics : public ::testing::TestWithParam<double> {
 protected:
  struct Site {
    i64 seed;
    int sequence;
    int head;
    int query;
    int key;
  };

  static constexpr int kDraws = 1 << 19;

  /// With a mean of 0 and a variance of 1.
  static double drop(int index, const Site& shift) {
    const double p = GetParam();
    const int query = (index >> 8 & 255) + shift.query;
    const int key = (index & 255) + shift.key;
    const auto stream =
        DropoutStream::of((index >> 18) * 2 + shift.seed, (index >> 17 & 1) * 2 + shift.sequence, 8,
                          (index >> 16 & 1) * 2 + shift.head);
    const bool is_kept = stream.draw_around(DropoutRate::of(p), query, key).keeps(query, key);
    return ((is_kept ? 0 : 1) - p) / std::sqrt(p * (1 - p));
  }

  static void expect_no_mean(const std::function<double(int)>& term) {
    double sum = 0;
    for (int i = 0; i < kDraws; ++i) sum += term(i);
    EXPECT_LT(std::abs(sum), 5 * std::sqrt(kDraws));
  }
};

TEST_P(DropoutStatistics, HaveTheirChance) {
  expect_no_mean([](int i) { return drop(i, {}); });
}

TEST_P(DropoutStatistics, AreIndependentOfTheirNeighbours) {
  for (const Site& shift : {Site{.seed = 1},
                            {.sequence = 1},
                            {.head = 1},
                            {.query = 1},
                            {.query = 8},
                            {.query = 128},
                            {.key = 1},
                            {.key = 2},
                            {.key = 8},
                            {.key = 128},
                            {.query = 1, .key = 1},
                            {.query = 8, .key = 9}}) {
    SCOPED_TRACE(::testing::Message()
                 << shift.seed << shift.sequence << shift.head << " " << shift.query << " " << shift.key);
    expect_no_mean([&](int i) { return drop(i, {}) * drop(i, shift); });
  }
}

// The first lies halfway between two multiples of 1/128.
INSTANTIATE_TEST_SUITE_P(Chances, DropoutStatistics, ::testing::Values(1.5 / 128, 0.1, 0.5, 0.97));

}  // namespace
}  // namespace foveal::testing
