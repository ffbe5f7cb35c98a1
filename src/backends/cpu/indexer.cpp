// Every task is one query. Its heads lie in the lanes, and it walks over exactly its own keys, so nothing is
// masked and equal keys get equal scores.
#include "backends/cpu/indexer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>
#include <vector>

#include "backends/cpu/key_list.hpp"
#include "backends/cpu/rows.hpp"
#include "backends/cpu/turn.hpp"
#include "backends/cpu/workspace.hpp"
#include "runtime/stats.hpp"
#include "runtime/thread_pool.hpp"

namespace foveal::cpu {
namespace {

// Queries [T,heads,width], keys [S,width], and one number for each head of a query: its weight or its LSE.
struct Operands {
  const TensorView& queries;
  const TensorView& keys;
  const TensorView& per_head;
  const ops::VisibleKeys& visible;

  std::int64_t columns() const { return visible.indices ? visible.indices->size(1) : keys.size(0); }
};

Operands operands_of(const ops::IndexerScores& scores) {
  return {scores.index_q, scores.index_k, scores.weights, scores.keys};
}

Operands operands_of(const ops::IndexerTargetProblem& problem) {
  return {problem.q, problem.kv, problem.lse, problem.keys};
}

template <class T = float>
T* query_row(const TensorView& matrix, std::int64_t row) {
  return matrix.data_as<T>() + row * matrix.size(1);
}

// The products of one query's heads with a tile of its keys.
struct HeadDots {
  HeadDots(Arena& arena, const Operands& operands)
      : operands(operands),
        query_rows(Rows::of_queries(operands.queries)),
        key_rows(Rows::of_keys(operands.keys)),
        heads(static_cast<int>(operands.queries.size(1))),
        width(query_rows.width()),
        keys(arena, operands.visible.indices),
        per_head(arena.array(heads)),
        q(arena.tile(heads, width)),
        q_transposed(arena.tile(width, heads)),
        k(arena.tile(kKeysPerTile, width)),
        dots(arena.tile(kKeysPerTile, heads)) {}

  void start(std::int64_t query) {
    keys.select(query, range_of(operands.visible, query, operands.keys.size(0)));
    const auto index = [&](int head) { return RowIndex{0, query, head}; };
    query_rows.load(heads, index, q, q_transposed);
    math.load_row(query_row(operands.per_head, query), DType::kFloat32, heads, per_head);
  }

  RowIndex key_row(int position) const { return {0, keys.key(position), 0}; }

  void multiply(int first, int count, float scale = 1) const {
    const auto index = [&](int i) { return key_row(first + i); };
    key_rows.load(count, index, k);
    math.multiply({.a = k,
                   .b = q_transposed,
                   .c = dots,
                   .rows = count,
                   .lanes = heads,
                   .depth = width,
                   .short_runs = true,
                   .scale = scale});
  }

  // The indexer's score of each key of the list.
  void score(bool relu, float* scores) const {
    keys.for_each_tile([&](int first, int count) {
      multiply(first, count);
      math.weighted_sum(dots, count, heads, per_head, relu, scores + first);
    });
  }

  const TileMath& math = tile_math();
  Operands operands;
  Rows query_rows;
  Rows key_rows;
  int heads;
  int width;
  KeyList keys;
  float* per_head;
  Tile q;
  Tile q_transposed;
  Tile k;
  Tile dots;  // [key, head]
};

// Orders scores as integers, with -0 equal to 0 and every NaN at the top.
std::int32_t rank_of(float score) {
  if (std::isnan(score)) return std::numeric_limits<std::int32_t>::max();
  const auto magnitude = std::bit_cast<std::int32_t>(std::abs(score));
  return score < 0 ? -magnitude : magnitude;
}

// Writes `name(i)` for the `topk` highest of more than `topk` ranks, in ascending order of i.
template <class Rank, class Name>
void keep_best(int count, int topk, const Rank& rank, const Name& name, std::int32_t* scratch,
               std::int32_t* chosen) {
  for (int i = 0; i < count; ++i) scratch[i] = rank(i);
  std::nth_element(scratch, scratch + topk - 1, scratch + count, std::greater());
  const std::int32_t threshold = scratch[topk - 1];
  std::int64_t ties_wanted = std::count(scratch, scratch + topk, threshold);
  for (int i = 0; i < count; ++i) {
    if (rank(i) > threshold || (rank(i) == threshold && ties_wanted-- > 0)) *chosen++ = name(i);
  }
}

class Selection : HeadDots {
 public:
  Selection(Arena& arena, const Operands& operands, const ops::IndexerTopkProblem& problem)
      : HeadDots(arena, operands),
        problem_(problem),
        scores_(arena.array(operands.columns())),
        ranks_(arena.array<std::int32_t>(operands.columns())) {}

  void run(std::int64_t query) {
    start(query);
    const auto topk = static_cast<int>(problem_.indices.size(1));
    auto* chosen = query_row<std::int32_t>(problem_.indices, query);
    float* kept = problem_.chosen_scores ? query_row(*problem_.chosen_scores, query) : nullptr;
    if (keys.size() > topk || kept != nullptr) score(problem_.scores.relu, scores_);
    if (keys.size() <= topk) {
      for (int i = 0; i < topk; ++i) chosen[i] = i < keys.size() ? keys.key(i) : -1;
      for (int i = 0; kept != nullptr && i < topk; ++i) kept[i] = i < keys.size() ? scores_[i] : 0;
      return;
    }

    const auto rank = [&](int i) { return rank_of(scores_[i]); };
    const auto key = [&](int i) { return keys.key(i); };
    keep_best(keys.size(), topk, rank, key, ranks_, chosen);
    for (int i = 0; kept != nullptr && i < topk; ++i) kept[i] = scores_[chosen[i] - keys.key(0)];
  }

 private:
  const ops::IndexerTopkProblem& problem_;
  float* scores_;
  std::int32_t* ranks_;
};

class BlockSelection : HeadDots {
 public:
  BlockSelection(Arena& arena, const Operands& operands, const ops::IndexerBlockTopkProblem& problem)
      : HeadDots(arena, operands),
        problem_(problem),
        scores_(arena.array(operands.columns())),
        ranks_(arena.array<std::int32_t>(operands.columns())),
        scratch_(arena.array<std::int32_t>(operands.columns())) {}

  void run(std::int64_t query) {
    start(query);
    const auto topk = static_cast<int>(problem_.blocks.size(1));
    auto* chosen = query_row<std::int32_t>(problem_.blocks, query);
    int blocks = 0;
    for (int i = 0; i < keys.size(); ++i) blocks = std::max(blocks, block_of(i) + 1);
    if (blocks <= topk) {
      for (int i = 0; i < topk; ++i) chosen[i] = i < blocks ? i : -1;
      return;
    }

    score(problem_.scores.relu, scores_);
    std::fill_n(ranks_, blocks, std::numeric_limits<std::int32_t>::min());
    for (int i = 0; i < keys.size(); ++i)
      ranks_[block_of(i)] = std::max(ranks_[block_of(i)], rank_of(scores_[i]));
    const auto rank = [&](int block) { return ranks_[block]; };
    keep_best(blocks, topk, rank, std::identity(), scratch_, chosen);
  }

 private:
  int block_of(int position) const {
    return (operands.visible.indices ? keys.column(position) : position) / problem_.block_size;
  }

  const ops::IndexerBlockTopkProblem& problem_;
  float* scores_;
  std::int32_t* ranks_;  // of the blocks
  std::int32_t* scratch_;
};

class HeadSum : HeadDots {
 public:
  HeadSum(Arena& arena, const Operands& operands, const ops::IndexerTargetProblem& problem)
      : HeadDots(arena, operands), problem_(problem), sums_(arena.array(kKeysPerTile)) {}

  void run(std::int64_t query) {
    start(query);
    float* row = query_row(problem_.head_sum, query);
    keys.for_each_tile([&](int first, int count) {
      multiply(first, count, problem_.scale);
      math.sum_probabilities(dots, count, heads, per_head, sums_);
      for (int i = 0; i < count; ++i) row[keys.column(first + i)] = sums_[i];
    });
  }

 private:
  const ops::IndexerTargetProblem& problem_;
  float* sums_;
};

class Loss : HeadDots {
 public:
  Loss(Arena& arena, const Operands& operands, const ops::IndexerLossProblem& problem)
      : HeadDots(arena, operands), problem_(problem), scores_(arena.array(operands.columns())) {}

  void run(std::int64_t query) {
    start(query);
    float* row = query_row(problem_.head_sum, query);
    float& loss = problem_.loss.data_as<float>()[query];
    double total = 0;
    for (int i = 0; i < keys.size(); ++i) total += row[keys.column(i)];
    if (total < std::numeric_limits<float>::min()) {
      for (int i = 0; i < keys.size(); ++i) row[keys.column(i)] = 0;
      loss = 0;
    } else {
      find_scores(query);
      loss = diverge(row, total);
    }
  }

 private:
  void find_scores(std::int64_t query) {
    if (!problem_.known_scores) return score(problem_.scores.relu, scores_);
    const float* known = query_row(*problem_.known_scores, query);
    for (int i = 0; i < keys.size(); ++i) scores_[i] = known[keys.column(i)];
  }

  // With e = exp(I - max I), the divergence is Σ p·(ln p - ln e) + ln Σ e.
  float diverge(float* row, double total) {
    const float max = *std::max_element(scores_, scores_ + keys.size());
    double divergence = 0;
    double sum = 0;
    for (int i = 0; i < keys.size(); ++i) {
      float& p = row[keys.column(i)];
      p = static_cast<float>(p / total);
      if (p != 0) divergence += p * (double{std::log(p)} - (scores_[i] - max));
      scores_[i] = std::exp(scores_[i] - max);
      sum += scores_[i];
    }
    for (int i = 0; i < keys.size(); ++i) {
      float& p = row[keys.column(i)];
      p = static_cast<float>(scores_[i] / sum - p);
    }
    return static_cast<float>(divergence + std::log(sum));
  }

  const ops::IndexerLossProblem& problem_;
  float* scores_;
};

class LossBackward : HeadDots {
 public:
  // `progress` has an entry for each query.
  LossBackward(Arena& arena, const Operands& operands, const ops::IndexerLossGradProblem& problem,
               Progress* progress)
      : HeadDots(arena, operands),
        problem_(problem),
        progress_(progress),
        dq_rows_(Rows::of_queries(problem.dindex_q)),
        dk_rows_(Rows::of_keys(problem.dindex_k)),
        dscores_(arena.array(kKeysPerTile)),
        dweights_(arena.array(heads)),
        dq_(arena.tile(heads, width)),
        dk_(arena.tile(kKeysPerTile, width)) {}

  void run(std::int64_t query) {
    Turn turn(query == 0 ? nullptr : progress_ + query - 1, progress_[query]);
    start(query);
    std::fill_n(dweights_, math.padded(heads), 0.0F);
    std::fill(dq_.data, row_of(dq_, heads), 0.0F);
    keys.for_each_tile([&](int first, int count) {
      differentiate(query, first, count);
      turn.take(keys, first, count,
                [&](int position) { dk_rows_.add(key_row(position), row_of(dk_, position - first)); });
    });
    for (int head = 0; head < heads; ++head) dq_rows_.store({0, query, head}, row_of(dq_, head));
    std::copy_n(dweights_, heads, query_row(problem_.dweights, query));
  }

 private:
  void differentiate(std::int64_t query, int first, int count) {
    const float dloss = problem_.dloss.data_as<float>()[query];
    const float* row = query_row(problem_.dscores, query);
    for (int i = 0; i < count; ++i) dscores_[i] = dloss * row[keys.column(first + i)];
    multiply(first, count);
    math.weighted_sum_backward(dots, count, heads, per_head, problem_.scores.relu, dscores_, dweights_);
    math.multiply({.a = dots,
                   .a_is_transposed = true,
                   .b = k,
                   .c = dq_,
                   .rows = heads,
                   .lanes = width,
                   .depth = count,
                   .adds = true});
    math.multiply({.a = dots, .b = q, .c = dk_, .rows = count, .lanes = width, .depth = heads});
  }

  const ops::IndexerLossGradProblem& problem_;
  Progress* progress_;
  Rows dq_rows_;
  Rows dk_rows_;
  float* dscores_;
  float* dweights_;
  Tile dq_;
  Tile dk_;
};

int worker_count(const Context& context, const Operands& operands, bool takes_turns) {
  const auto queries = static_cast<double>(operands.queries.size(0));
  const double operations =
      2 * static_cast<double>(operands.queries.numel()) * static_cast<double>(operands.columns());
  if (takes_turns && operations < kLeastOperationsPerTurn * queries) return 1;
  return runtime::worker_count(context, operands.queries.size(0), operations);
}

template <class Worker, class... Arguments>
void run_queries(const Context& context, const Operands& operands, const Arguments&... arguments) {
  const std::int64_t queries = operands.queries.size(0);
  const int count = worker_count(context, operands, std::is_same_v<Worker, LossBackward>);
  Workers<Worker> workers(context, count, operands, arguments...);
  runtime::count_launch();
  runtime::parallel_for(count, queries, [&](int worker, std::int64_t query) { workers[worker].run(query); });
}

}  // namespace

void indexer_topk(const Context& context, const ops::IndexerTopkProblem& problem) {
  run_queries<Selection>(context, operands_of(problem.scores), problem);
}

void indexer_block_topk(const Context& context, const ops::IndexerBlockTopkProblem& problem) {
  run_queries<BlockSelection>(context, operands_of(problem.scores), problem);
}

void indexer_target(const Context& context, const ops::IndexerTargetProblem& problem) {
  run_queries<HeadSum>(context, operands_of(problem), problem);
}

void indexer_loss_forward(const Context& context, const ops::IndexerLossProblem& problem) {
  run_queries<Loss>(context, operands_of(problem.scores), problem);
}

void indexer_loss_backward(const Context& context, const ops::IndexerLossGradProblem& problem) {
  std::vector<Progress> progress(problem.dloss.size(0));
  run_queries<LossBackward>(context, operands_of(problem.scores), problem, progress.data());
}

}  // namespace foveal::cpu
