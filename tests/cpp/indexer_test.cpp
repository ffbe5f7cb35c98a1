#include "foveal/indexer.hpp"

#include "foveal/error.hpp"
#include "reference_attention.hpp"
#include "test_tensors.hpp"

namespace foveal::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr std::int64_t kIndexHeads = 11;
constexpr std::int64_t kIndexWidth = 10;
constexpr std::int64_t kHeads = 3;
constexpr std::int64_t kWidth = 7;
constexpr double kScale = 0.4;

struct Call {
  Call(std::int64_t queries, std::int64_t total_keys, DType dtype = DType::kFloat32)
      : queries(queries), total_keys(total_keys), dtype(dtype) {}

  IndexerInputs inputs() const { return {index_q, index_k, weights}; }
  IndexerTarget target() const { return {q, kv, lse, kScale}; }
  KeySelection keys() const { return {indices, {starts, ends}}; }
  Keys keys_of(std::int64_t query) const { return selected_keys(keys(), query, queries, total_keys); }

  Values select(std::int64_t topk) const {
    const Tensor chosen = dirty({queries, topk}, DType::kInt32);
    fill(chosen, -7);
    indexer_topk(context, inputs(), keys().ranges, options, chosen);
    return values_of(chosen);
  }

  std::vector<Values> results() const {
    return {values_of(loss), values_of(dindex_q), values_of(dindex_k), values_of(dweights)};
  }

  void differentiate() const {
    indexer_loss_forward(context, inputs(), target(), keys(), options, loss);
    indexer_loss_backward(context, inputs(), target(), keys(), options, dloss,
                          {dindex_q, dindex_k, dweights});
  }

  std::vector<Values> run() const {
    differentiate();
    return results();
  }

  std::int64_t queries;
  std::int64_t total_keys;
  DType dtype;
  IndexerOptions options;
  Context context = dirty_context();
  Random random;
  // Small integers make the scores exact and often equal, and some dot products exactly zero.
  Tensor index_q = random.integers({queries, kIndexHeads, kIndexWidth}, -1, 1, dtype);
  Tensor index_k = random.integers({total_keys, kIndexWidth}, -1, 1, dtype);
  Tensor weights = random.integers({queries, kIndexHeads}, -1, 1, DType::kFloat32);
  Tensor q = random.normal({queries, kHeads, kWidth}, dtype);
  Tensor kv = random.normal({total_keys, kWidth}, dtype);
  Tensor lse = random.normal({queries, kHeads});
  Tensor dloss = random.normal({queries});
  Tensor loss = dirty_like(dloss);
  Tensor dindex_q = dirty_like(index_q);
  Tensor dindex_k = dirty_like(index_k);
  Tensor dweights = dirty_like(weights);
  std::optional<Tensor> indices;
  std::optional<Tensor> starts;
  std::optional<Tensor> ends;
};

// The indexer by its formulas, in double.
struct Reference {
  explicit Reference(const Call& call) : call(call) {}

  double activation(std::int64_t row, std::int64_t key) const {
    const double product = dot(index_q.row(row), index_k.row(key), kIndexWidth);
    return call.options.relu ? std::max(product, 0.0) : product;
  }

  double score(std::int64_t query, std::int64_t key) const {
    double sum = 0;
    for (std::int64_t row = query * kIndexHeads; row < (query + 1) * kIndexHeads; ++row) {
      sum += weights.values[row] * activation(row, key);
    }
    return sum;
  }

  double head_sum(std::int64_t query, std::int64_t key) const {
    double sum = 0;
    for (std::int64_t row = query * kHeads; row < (query + 1) * kHeads; ++row) {
      if (lse[row] != -kInfinity) sum += std::exp(kScale * dot(q.row(row), kv.row(key), kWidth) - lse[row]);
    }
    return sum;
  }

  Values select(std::int64_t topk) const {
    Values chosen;
    for (std::int64_t query = 0; query < call.queries; ++query) {
      std::vector<std::pair<double, std::int64_t>> ranking;
      for (const std::int64_t key : call.keys_of(query)) ranking.emplace_back(-score(query, key), key);
      std::ranges::sort(ranking);
      ranking.resize(std::min(topk, std::ssize(ranking)));
      std::ranges::sort(ranking, {}, [](const auto& entry) { return entry.second; });
      for (const auto& entry : ranking) chosen.push_back(static_cast<double>(entry.second));
      chosen.resize((query + 1) * topk, -1);
    }
    return chosen;
  }

  // Also adds to the gradients.
  double loss(std::int64_t query, double dloss) {
    const Keys keys = call.keys_of(query);
    Values scores;
    double total = 0;
    for (const std::int64_t key : keys) {
      scores.push_back(score(query, key));
      total += head_sum(query, key);
    }
    if (total == 0) return 0;
    const double normaliser = log_sum_exp(scores);
    double divergence = 0;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const double p = head_sum(query, keys[i]) / total;
      divergence += p * (std::log(p) - scores[i] + normaliser);
      const double dscore = dloss * (std::exp(scores[i] - normaliser) - p);
      for (std::int64_t row = query * kIndexHeads; row < (query + 1) * kIndexHeads; ++row) {
        weights.grads[row] += dscore * activation(row, keys[i]);
        if (call.options.relu && activation(row, keys[i]) == 0) continue;
        index_q.add_grad(row, dscore * weights.values[row], index_k.row(keys[i]), kIndexWidth);
        index_k.add_grad(keys[i], dscore * weights.values[row], index_q.row(row), kIndexWidth);
      }
    }
    return divergence;
  }

  const Call& call;
  Variable index_q{call.index_q};
  Variable index_k{call.index_k};
  Variable weights{call.weights};
  Variable q{call.q};
  Variable kv{call.kv};
  Values lse = values_of(call.lse);
};

void expect_results_to_follow_the_formula(const Call& call) {
  Reference exact(call);
  Values losses;
  for (const double dloss : values_of(call.dloss)) losses.push_back(exact.loss(std::ssize(losses), dloss));
  EXPECT_TRUE(is_close(call.loss, losses, DType::kFloat32));
  EXPECT_TRUE(is_close(call.dindex_q, exact.index_q.grads, call.dtype));
  EXPECT_TRUE(is_close(call.dindex_k, exact.index_k.grads, call.dtype));
  EXPECT_TRUE(is_close(call.dweights, exact.weights.grads, DType::kFloat32));
}

void expect_the_formula(const Call& call) {
  call.run();
  expect_results_to_follow_the_formula(call);
}

TEST(IndexerTopk, BreaksTiesTowardsTheLowerIndex) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    Call call(30, 150, dtype);
    call.options.relu = dtype == DType::kFloat32;
    for (const std::int64_t topk : {1, 70, 130}) EXPECT_EQ(call.select(topk), Reference(call).select(topk));
  }
}

TEST(IndexerTopk, TakesRangesOfAnyLength) {
  Call call(7, 40);
  call.starts = ints({5, 5, 5, 5, 5, -9, 30});
  call.ends = ints({5, 6, 12, 13, 14, 99, 2});
  EXPECT_EQ(call.select(8), Reference(call).select(8));
}

TEST(IndexerTopk, RanksBlocksByTheirBestKey) {
  Call call(1, 9);
  call.options.relu = false;
  call.starts = ints({1});
  fill(call.index_q, 1);
  fill(call.weights, 1);
  const Values scores{9, 0, 3, 1, 1, -2, 4, -1, 2};
  for (std::int64_t key = 0; key < 9; ++key) fill(call.index_k.select(0, key), scores[key]);
  const auto select = [&](std::int64_t block_size, std::int64_t topk) {
    const Tensor chosen = dirty({1, topk}, DType::kInt32);
    indexer_block_topk(call.context, call.inputs(), call.keys(), call.options, block_size, chosen);
    return values_of(chosen);
  };
  EXPECT_THAT(select(3, 2), ElementsAre(0, 1));
  EXPECT_THAT(select(2, 3), ElementsAre(0, 2, 3));
  EXPECT_THAT(select(5, 3), ElementsAre(0, 1, -1));

  call.indices = tensor_of({-1, 99, 5, 7, 6, 1, -1}, {1, 7}, DType::kInt32);
  EXPECT_THAT(select(2, 2), ElementsAre(1, 2));
  EXPECT_THAT(select(1, 2), ElementsAre(4, 5));
}

TEST(IndexerTopk, RanksNanFirst) {
  const Call call(1, 9);
  fill(call.weights, 0);
  fill(call.index_k.select(0, 6), -kNan);
  EXPECT_THAT(call.select(3), ElementsAre(0, 1, 6));
}

TEST(IndexerLoss, FollowsTheFormulaOverRanges) {
  expect_the_formula(Call(20, 140));
  expect_the_formula(Call(20, 9, DType::kFloat16));
  Call call(3, 9);
  call.options.relu = false;
  call.starts = ints({0, 4, 6});
  call.ends = ints({3, 4, 20});
  for (const TensorView& unseen :
       {call.index_k.slice(0, 3, 6), call.kv.slice(0, 3, 6), call.index_q.select(0, 1),
        call.weights.select(0, 1), call.dloss.slice(0, 1, 2)}) {
    fill(unseen, kNan);
  }
  expect_the_formula(call);
}

TEST(IndexerLoss, FollowsTheFormulaOverSlots) {
  Call call(12, 30, DType::kBFloat16);
  call.indices = call.random.integers({12, 90}, -5, 35);
  fill(call.indices->select(0, 2), -1);
  fill(call.lse.select(0, 4), -kInfinity);
  fill(call.lse.select(1, 1), -kInfinity);
  fill(call.lse.select(0, 5), 40);
  expect_the_formula(call);
}

TEST(IndexerLoss, TakesOtherHeadsBetweenItsSteps) {
  for (const bool sparse : {false, true}) {
    Call call(9, 20);
    if (sparse) call.indices = call.random.integers({9, 20}, -1, 19);
    Values total(std::size_t{9} * 20);
    for (const auto& [begin, end] : {std::pair(0, 1), {1, 3}}) {
      const Tensor share = dirty({9, 20});
      indexer_target(call.context,
                     {call.q.slice(1, begin, end), call.kv, call.lse.slice(1, begin, end), kScale},
                     call.keys(), share);
      std::ranges::transform(total, values_of(share), total.begin(), std::plus());
    }
    EXPECT_THAT(total, Each(::testing::Ge(0)));

    const Tensor head_sum = scattered(tensor_of(total, {9, 20}));
    indexer_loss_forward_chunk(call.context, call.inputs(), head_sum, call.keys(), call.options, call.loss);
    fill(call.dindex_k, 0);
    indexer_loss_backward_chunk(call.context, call.inputs(), head_sum, call.keys(), call.options, call.dloss,
                                {call.dindex_q, call.dindex_k, call.dweights});
    expect_results_to_follow_the_formula(call);
  }
}

TEST(IndexerLoss, WorksChunkByChunkOnManyKeys) {
  constexpr std::int64_t kManyKeys = 1 << 20;
  const std::int64_t queries = indexer_chunk_queries(kManyKeys) + 5;
  const std::int64_t first_key = kManyKeys - queries;
  const Call few(queries, queries);
  const auto expected = few.run();

  // The same call, with its keys at the end of a long sequence of which the rest is never touched.
  Call many(queries, queries);
  many.context.allocator = &host_allocator();
  many.starts = ints(Values(queries, static_cast<double>(first_key)));
  for (Tensor* keys : {&many.index_k, &many.kv, &many.dindex_k}) {
    const Tensor all = host_allocator().allocate({kManyKeys, keys->size(1)}, keys->dtype(), Device::cpu());
    runtime::copy({}, *keys, all.slice(0, first_key, kManyKeys));
    *keys = all;
  }
  const auto scratch_before = kernel_stats().scratch_bytes;
  many.differentiate();
  EXPECT_LT(kernel_stats().scratch_bytes - scratch_before, 1 << 30);
  many.dindex_k = {many.dindex_k.slice(0, first_key, kManyKeys), many.dindex_k.owner()};
  EXPECT_EQ(many.results(), expected);
}

TEST(Indexer, DoesEmptyWorkWithoutScratch) {
  const ExpectNoWork no_work;
  EXPECT_THAT(Call(2, 0).select(2), ElementsAre(-1, -1, -1, -1));
  EXPECT_THAT(Call(0, 2).select(2), ElementsAre());
  EXPECT_THAT(Call(2, 2).select(0), ElementsAre());
  expect_the_formula(Call(0, 3));
  expect_the_formula(Call(3, 0));
  Call no_slots(3, 3);
  no_slots.indices = dirty({3, 0}, DType::kInt32);
  expect_the_formula(no_slots);
}

TEST(Indexer, GivesTheSameBitsForAnyThreadsAndStrides) {
  Call call(40, 3000);
  call.index_q = call.random.normal(call.index_q.shape());
  call.context = dirty_context(1);
  const Values chosen = call.select(2500);
  call.indices = tensor_of(chosen, {40, 2500}, DType::kInt32);
  const auto expected = call.run();
  call.context = dirty_context(4);
  for (Tensor* tensor : {&call.index_q, &call.index_k, &call.weights, &call.kv, &call.dloss, &call.loss,
                         &call.dindex_q, &call.dindex_k, &call.dweights, &*call.indices}) {
    *tensor = scattered(*tensor);
  }
  EXPECT_TRUE(call.select(2500) == chosen);
  EXPECT_TRUE(call.run() == expected);
}

template <class Error, class Spoil>
void expect_refusal(const char* words, const Spoil& spoil) {
  Call call(2, 2);
  spoil(call);
  EXPECT_THAT([&] { call.run(); }, throws<Error>(words));
  EXPECT_THAT(values_of(call.dindex_q), Each(::testing::IsNan())) << words;
}

TEST(Indexer, RefusesBadArguments) {
  expect_refusal<ValueError>("index_k has shape", [](Call& call) { call.index_k = dirty({2, 3}); });
  expect_refusal<ValueError>("kv has shape", [](Call& call) { call.kv = dirty({3, kWidth}); });
  expect_refusal<ValueError>("lse has shape", [](Call& call) { call.lse = dirty({kHeads, 2}); });
  expect_refusal<TypeError>("weights has dtype",
                            [](Call& call) { call.weights = dirty(call.weights.shape(), DType::kBFloat16); });
  expect_refusal<ValueError>("dweights overlaps weights", [](Call& call) { call.dweights = call.weights; });
}

TEST(IndexerChunks, StayLargeEnoughForAGpuInALongBatch) {
  EXPECT_EQ(indexer_chunk_queries(131'072, 131'072), indexer_chunk_queries(131'072));
  EXPECT_EQ(indexer_chunk_queries(327'680, 327'680), 512);
  EXPECT_EQ(indexer_chunk_queries(1 << 24, 1000), indexer_chunk_queries(1 << 24));
  EXPECT_EQ(indexer_chunk_queries(2048, 1 << 24), indexer_chunk_queries(2048));
}

}  // namespace
}  // namespace foveal::testing
