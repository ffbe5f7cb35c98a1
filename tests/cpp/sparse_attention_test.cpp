#include "foveal/sparse_attention.hpp"

#include <algorithm>

#include "foveal/error.hpp"
#include "reference_attention.hpp"
#include "test_tensors.hpp"

namespace foveal::testing {
namespace {

constexpr std::int64_t kQueries = 40;
constexpr std::int64_t kKeys = 150;
constexpr std::int64_t kHeads = 6;
constexpr std::int64_t kKeyHeads = 2;

struct Call {
  explicit Call(std::int64_t block_size) : options{.block_size = block_size, .softmax_scale = 0.3} {}

  std::vector<Values> run(const Context& context = dirty_context()) const {
    const SparseAttentionInputs inputs{q, k, v, indices, {starts, ends}, sink};
    sparse_attention_forward(context, inputs, options, {out, lse});
    sparse_attention_backward(context, inputs, options, {out, lse}, {dout, dlse}, {dq, dk, dv, dsink});
    return {values_of(out), values_of(lse), values_of(dq), values_of(dk), values_of(dv), values_of(dsink)};
  }

  /// As rows of `k` and `v`.
  Keys keys_of(std::int64_t query, std::int64_t key_head) const {
    const Values blocks = values_of(indices.select(0, query).select(0, key_head));
    const Keys range = selected_keys({.ranges = {starts, ends}}, query, kQueries, kKeys);
    Keys rows;
    for (const std::int64_t key : range) {
      const std::int64_t block = (key - range.front()) / options.block_size;
      if (std::ranges::count(blocks, block) != 0) rows.push_back(key * kKeyHeads + key_head);
    }
    return rows;
  }

  SparseAttentionOptions options;
  Random random;
  Tensor q = random.normal({kQueries, kHeads, 13});
  Tensor k = random.normal({kKeys, kKeyHeads, 13});
  Tensor v = random.normal({kKeys, kKeyHeads, 10});
  Tensor indices =
      random.integers({kQueries, kKeyHeads, 9}, -1, static_cast<int>(kKeys / options.block_size));
  Tensor starts = random.integers({kQueries}, -10, 60);
  Tensor ends = random.integers({kQueries}, 40, 170);
  Tensor sink = random.normal({kHeads});
  Tensor dout = random.normal({kQueries, kHeads, 10});
  Tensor dlse = random.normal({kQueries, kHeads});
  Tensor out = dirty_like(dout);
  Tensor lse = dirty_like(dlse);
  Tensor dq = dirty_like(q);
  Tensor dk = dirty_like(k);
  Tensor dv = dirty_like(v);
  Tensor dsink = dirty_like(sink);
};

TEST(SparseAttention, FollowsTheFormula) {
  for (const int block_size : {1, 7, 128}) {
    const Call call(block_size);
    call.run();
    Variable q(call.q);
    Variable k(call.k);
    Variable v(call.v);
    ReferenceAttention exact{q, k, v, Variable(call.dout), 0.3};
    const Values sinks = values_of(call.sink);
    const Values dlses = values_of(call.dlse);
    Values lse;
    Values dsink(kHeads);
    for (std::int64_t at = 0; at < kQueries * kHeads; ++at) {
      const std::int64_t head = at % kHeads;
      const auto row =
          exact.attend(at, call.keys_of(at / kHeads, head * kKeyHeads / kHeads), sinks[head], dlses[at]);
      lse.push_back(row.lse);
      dsink[head] += row.dsink;
    }
    EXPECT_TRUE(is_close(call.out, exact.out, DType::kFloat32));
    EXPECT_TRUE(is_close(call.lse, lse, DType::kFloat32));
    EXPECT_TRUE(is_close(call.dq, q.grads, DType::kFloat32));
    EXPECT_TRUE(is_close(call.dk, k.grads, DType::kFloat32));
    EXPECT_TRUE(is_close(call.dv, v.grads, DType::kFloat32));
    EXPECT_TRUE(is_close(call.dsink, dsink, DType::kFloat32));
  }
}

TEST(SparseAttention, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Call call(16);
  EXPECT_EQ(call.run(dirty_context(1)), call.run(dirty_context(5)));
}

TEST(SparseAttention, RefusesAGradientThatOverlapsAnInput) {
  Call call(4);
  call.dk = call.k;
  EXPECT_THAT([&] { call.run(); }, throws<ValueError>("dk"));
}

}  // namespace
}  // namespace foveal::testing
