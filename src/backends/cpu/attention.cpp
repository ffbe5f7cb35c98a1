// A task holds a block of query rows and walks over their keys, a tile at a time. The backward does the same
// with five products to a tile, and adds the key gradients to their table when its turn comes.
#include "backends/cpu/attention.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "backends/cpu/attention_plan.hpp"
#include "backends/cpu/score_input_sums.hpp"
#include "backends/cpu/tile_variant.hpp"
#include "backends/cpu/turn.hpp"
#include "backends/cpu/workspace.hpp"
#include "runtime/memory.hpp"
#include "runtime/stats.hpp"
#include "runtime/thread_pool.hpp"

namespace foveal::cpu {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

void raise_to(float& shared, float value) {
  const std::atomic_ref<float> largest(shared);
  for (float seen = largest; seen < value && !largest.compare_exchange_weak(seen, value);) {
  }
}

// What the two directions share: the queries of a task, one tile of keys and values, and their scores.
struct ScoreTiles {
  ScoreTiles(Arena& arena, const Attention& attention, int most_rows, const ops::ScoreInputGrads* grads)
      : attention(attention),
        variant(arena, attention, most_rows, grads),
        keys(arena, attention.indices, attention.block_size),
        rows(arena.array<RowIndex>(most_rows)),
        starts(arena.array<std::int32_t>(most_rows)),
        ends(arena.array<std::int32_t>(most_rows)),
        q(arena.tile(most_rows, attention.q.width())),
        q_transposed(arena.tile(attention.q.width(), most_rows)),
        k(arena.tile(kKeysPerTile, attention.k.width())),
        v(attention.v ? arena.tile(kKeysPerTile, attention.v.width()) : k),
        scores(arena.tile(kKeysPerTile, most_rows)),
        own_keys(arena.array<std::int32_t>(most_rows)),
        head_values(arena.array(most_rows)),
        tile_keys(arena.array<std::int32_t>(kKeysPerTile)),
        addresses(arena.array<const void*>(kKeysPerTile)) {}

  void start(const AttentionTask& new_task) {
    task = new_task;
    row_count = task.block->rows();
    keys.select(task.block->first_token, task.block->keys, task.kv_head);
    const HeadValues values = attention.scores.head_values();
    for (int i = 0; i < row_count; ++i) {
      rows[i] = task.row(i);
      const TokenKeys& token = attention.tokens[rows[i].token];
      starts[i] = token.range.begin;
      ends[i] = token.range.end;
      own_keys[i] = token.own_key;
      head_values[i] =
          values.of(static_cast<int>(task.batch) + token.sequence, static_cast<int>(rows[i].head));
    }
    for (int i = row_count; i < math.padded(row_count); ++i) {
      starts[i] = ends[i] = own_keys[i] = 0;
      head_values[i] = 0;
    }
    if (keys.size() != 0) load_rows(attention.q, q, q_transposed);
    if (!attention.variant.is_plain()) variant.start(task);
  }

  // How far the block's first key lies into a tile that is counted from the origin.
  int keys_before_first() const {
    const int offset = task.block->keys.begin - attention.tokens[task.block->first_token].origin;
    return attention.indices ? 0 : offset & (kKeysPerTile - 1);
  }

  KeyRange range_of_tile(int first, int count) const {
    return {keys.key(first), keys.key(first + count - 1) + 1};
  }

  void load_rows(const Rows& from, Tile to, Tile transposed) const {
    const auto index = [&](int i) { return rows[i]; };
    from.load(row_count, index, to, transposed);
  }

  RowIndex key_row(int position) const { return {task.batch, keys.key(position), task.kv_head}; }

  // The rows of `tensor`, which may be absent, for the tile of keys that starts at `first`.
  Upcoming upcoming(const Rows& tensor, int first) const {
    const auto index = [&](int i) { return key_row(first + i); };
    return tensor.upcoming(tensor ? std::min(kKeysPerTile, keys.size() - first) : 0, index, addresses);
  }

  bool sees_sink(int row) const {
    return attention.sink != nullptr && !attention.tokens[rows[row].token].is_padding;
  }

  // Loads a tile of keys and values, and leaves the scores of the returned rows in the first lanes of
  // `scores`. They are scaled and rounded there, so that both directions subtract from the very same numbers.
  // It returns no rows, and loads nothing, if a mask hides the whole tile.
  RowSpan score(int first, int count) {
    const KeyRange tile = range_of_tile(first, count);
    const RowSpan span = rows_that_see(tile);
    if (span.count == 0) return span;
    const auto key_index = [&](int i) { return key_row(first + i); };
    attention.k.load(count, key_index, k);
    if (attention.v) attention.v.load(count, key_index, v);

    const ops::ScoreFunction function = attention.scores.without_lone_scale();
    math.multiply({.a = k,
                   .b = from_lane(q_transposed, span.first),
                   .c = scores,
                   .rows = count,
                   .lanes = span.count,
                   .depth = attention.q.width(),
                   .short_runs = true,
                   .scale = function.steps() == 0 ? function.scale() : 1,
                   .upcoming = upcoming(attention.k, first + count)});
    if (function.steps() != 0) {
      for (int i = 0; i < count; ++i) tile_keys[i] = keys.key(first + i);
      math.shape_scores(scores, slopes, count, span.count, function.steps(), function.scales(),
                        {tile_keys, own_keys + span.first, head_values + span.first});
    }
    if (attention.variant.modifies_scores()) variant.modify(scores, tile, span);
    if (attention.variant.mask) {
      variant.hide(scores, tile, span);
    } else if (!sees_all(span, tile)) {
      math.mask(scores, count, span.count, tile.begin, {starts + span.first, ends + span.first});
    }
    return span;
  }

  // Widened to whole vectors.
  RowSpan rows_that_see(KeyRange tile) {
    const bool has_mask = attention.variant.mask.has_value();
    if (has_mask) variant.look_up(tile);
    const auto sees = [&](int row) {
      return has_mask ? variant.sees(row) : tile.meets({starts[row], ends[row]});
    };
    int first = 0;
    int end = row_count;
    while (first < end && !sees(first)) ++first;
    if (first == end) return {0, 0};
    while (!sees(end - 1)) --end;
    first -= first % math.padded(1);
    return {first, std::min(math.padded(end), row_count) - first};
  }

  bool sees_all(RowSpan span, KeyRange tile) const {
    int hidden = 0;
    for (int i = span.first; i < span.first + span.count; ++i) {
      hidden |= static_cast<int>(starts[i] > tile.begin) | static_cast<int>(ends[i] < tile.end);
    }
    return hidden == 0;
  }

  const TileMath& math = tile_math();
  const Attention& attention;
  TileVariant variant;
  AttentionTask task{};
  int row_count = 0;
  KeyList keys;
  RowIndex* rows;
  std::int32_t* starts;
  std::int32_t* ends;
  Tile q;
  Tile q_transposed;
  Tile k;
  Tile v;
  Tile scores;    // [key, row]
  Tile slopes{};  // of the score function, in a backward that needs them
  std::int32_t* own_keys;
  float* head_values;
  std::int32_t* tile_keys;
  const void** addresses;
};

class Forward : ScoreTiles {
 public:
  Forward(Arena& arena, const Attention& attention, int most_rows)
      : ScoreTiles(arena, attention, most_rows, nullptr),
        largest_(arena.array(most_rows)),
        out_(arena.tile(most_rows, attention.out.width())),
        softmax_{arena.array(most_rows), arena.array(most_rows), arena.array(most_rows)} {}

  void run(const AttentionTask& new_task) {
    start(new_task);
    // The sink is a first key without a value; at -∞ it weighs nothing.
    for (int i = 0, lanes = math.padded(row_count); i < lanes; ++i) {
      softmax_.max[i] = i < row_count && sees_sink(i) ? attention.sink[rows[i].head] : kMinusInfinity;
      softmax_.sum[i] = 1;
    }
    std::fill(out_.data, row_of(out_, row_count), 0.0F);
    std::fill_n(largest_, row_count, kMinusInfinity);
    const int skipped = keys_before_first();
    keys.for_each_tile([&](int first, int count) { add_keys(first, count, first == 0 ? skipped : 0); },
                       skipped);
    for (int i = 0; i < row_count; ++i) {
      const float sum = softmax_.sum[i];
      attention.out.store(rows[i], row_of(out_, i), sum == 0 ? 0 : 1 / sum);
      *attention.lse.floats(rows[i]) = static_cast<float>(softmax_.max[i] + std::log(double{sum}));
      // Adding 0 turns -0 into 0, so that the order of the threads cannot show.
      if (attention.max_logits != nullptr) raise_to(attention.max_logits[rows[i].head], largest_[i] + 0);
    }
  }

 private:
  void add_keys(int first, int count, int skipped) {
    const RowSpan span = score(first, count);
    if (span.count == 0) return;
    if (attention.max_logits != nullptr) note_largest(count, span);
    math.softmax_step(scores, count, span.count,
                      {softmax_.max + span.first, softmax_.sum + span.first, softmax_.rescale}, skipped);
    if (attention.variant.dropout) {
      variant.draw(range_of_tile(first, count), span);
      variant.drop(scores, range_of_tile(first, count), span);
    }
    math.multiply({.a = scores,
                   .a_is_transposed = true,
                   .b = v,
                   .c = from_row(out_, span.first),
                   .rows = span.count,
                   .lanes = attention.out.width(),
                   .depth = count,
                   .adds = true,
                   .row_factors = softmax_.rescale,
                   .upcoming = upcoming(attention.v, first + count)});
  }

  void note_largest(int count, RowSpan span) {
    float* largest = largest_ + span.first;
    for (int key = 0; key < count; ++key) {
      const float* row = row_of(scores, key);
      for (int lane = 0; lane < span.count; ++lane) largest[lane] = std::max(largest[lane], row[lane]);
    }
  }

  float* largest_;  // of each row's scores
  Tile out_;
  RunningSoftmax softmax_;
};

class Backward : ScoreTiles {
 public:
  // `dsink_terms`, if present, receives what each row gives to the gradient of its sink.
  Backward(Arena& arena, const Attention& attention, int most_rows, const AttentionGrads& grads,
           const Rows& dsink_terms)
      : ScoreTiles(arena, attention, most_rows, &grads.score_inputs),
        input_sums_(arena, attention, most_rows, grads.score_inputs),
        grads_(grads),
        dsink_terms_(dsink_terms),
        lse_(arena.array(most_rows)),
        delta_(arena.array(most_rows)),
        sums_{arena.array<double>(most_rows), arena.array<double>(most_rows)},
        out_transposed_(arena.tile(attention.out.width(), most_rows)),
        dout_(arena.tile(most_rows, attention.out.width())),
        dout_transposed_(arena.tile(attention.out.width(), most_rows)),
        dscores_(arena.tile(kKeysPerTile, most_rows)),
        dq_(arena.tile(most_rows, attention.q.width())),
        dk_(arena.tile(kKeysPerTile, attention.k.width())),
        dv_(attention.v ? arena.tile(kKeysPerTile, attention.v.width()) : dk_) {
    if (attention.scores.has_slope()) slopes = arena.tile(kKeysPerTile, most_rows);
  }

  void run(const AttentionTask& new_task, Turn& turn) {
    start(new_task);
    load_output_grads();
    const bool modifies_scores = attention.variant.modifies_scores();
    if (modifies_scores) input_sums_.start(task);
    const int skipped = attention.variant.mask ? keys_before_first() : 0;  // so that no tile spans two cells
    const bool sums_first = may_have_a_row_of_few_keys();
    if (sums_first) {
      keys.for_each_tile([&](int first, int count) { differentiate_softmax(first, count, true); }, skipped);
      for (int i = 0; i < row_count; ++i) renormalise(i);
    }
    std::fill(dq_.data, row_of(dq_, row_count), 0.0F);
    const auto add_tile = [&](int first, int count) {
      const RowSpan span = differentiate_softmax(first, count, dsink_terms_ && !sums_first);
      if (span.count == 0) return;
      const KeyRange tile = range_of_tile(first, count);
      if (attention.variant.dropout) variant.drop(scores, tile, span);
      if (modifies_scores) variant.differentiate(dscores_, slopes, tile, span, input_sums_);
      differentiate_products(first, count, span);
      turn.take(keys, first, count, [&](int position) {
        grads_.dk.add(key_row(position), row_of(dk_, position - first));
        if (attention.v) grads_.dv.add(key_row(position), row_of(dv_, position - first));
        if (modifies_scores) input_sums_.finish_key(keys.key(position));
      });
    };
    keys.for_each_tile(add_tile, skipped);
    if (modifies_scores) input_sums_.finish_task();
    for (int i = 0; i < row_count; ++i) {
      grads_.dq.store(rows[i], row_of(dq_, i));
      if (!dsink_terms_) continue;
      const auto [sink_probability, delta, factor] = renormalised(i);
      *dsink_terms_.floats(rows[i]) = sees_sink(i) ? static_cast<float>(-sink_probability * delta) : 0;
    }
  }

  ScoreInputSums& input_sums() { return input_sums_; }

 private:
  // delta = dout·out - dlse. The dot product is summed as those of dout with the values are, so that the two
  // cancel exactly in a row with a single key.
  void load_output_grads() {
    std::fill_n(lse_, math.padded(row_count), 0.0F);
    std::fill_n(delta_, math.padded(row_count), 0.0F);
    std::fill_n(sums_.mass, math.padded(row_count), 0.0);
    std::fill_n(sums_.weighted, math.padded(row_count), 0.0);
    if (keys.size() != 0 || dsink_terms_) {
      load_rows(attention.out, dout_, out_transposed_);
      load_rows(grads_.dout, dout_, dout_transposed_);
      math.column_dots(out_transposed_, dout_transposed_, attention.out.width(), row_count, delta_);
    }
    for (int i = 0; i < row_count; ++i) {
      lse_[i] = *attention.lse.floats(rows[i]);
      delta_[i] -= dlse_of(i);
    }
  }

  float dlse_of(int row) const { return grads_.dlse ? *grads_.dlse.floats(rows[row]) : 0; }

  // Such a row's dp - delta nearly cancels, and would show the rounding in `out`. A bias or a score function
  // may hide any key.
  bool may_have_a_row_of_few_keys() {
    constexpr int kFewKeys = 16;
    if (attention.variant.modifies_scores()) return keys.size() != 0;
    if (attention.variant.mask) return variant.leaves_a_row_few_keys(kFewKeys);
    int fewest = keys.size();
    for (int i = 0; i < row_count; ++i) fewest = std::min(fewest, ends[i] - starts[i]);
    return 0 < fewest && fewest <= kFewKeys;
  }

  struct Renormalised {
    double sink_probability;
    double delta;
    double factor = 1;  // on the row's probabilities
  };

  // Once `sums_` is complete, these are free of the rounding in the LSE and in `out`. That takes all the
  // row's keys, of which ring attention passes only some.
  Renormalised renormalised(int row) const {
    constexpr double kLseRounding = 0x1p-20;
    const double logit = sees_sink(row) ? attention.sink[rows[row].head] : kMinusInfinity;
    const double sink = logit == lse_[row] ? 1 : std::exp(logit - lse_[row]);  // an infinite sink has it all
    if (keys.size() == 0) return {sink, logit == lse_[row] ? -dlse_of(row) : delta_[row]};
    const double total = sink + sums_.mass[row];
    if (std::abs(total - 1) <= kLseRounding)
      return {sink / total, sums_.weighted[row] / total - dlse_of(row)};
    // A bias such as -1e9 on all of a row's keys leaves its LSE too coarse to hold the logarithm of their
    // sum.
    if (attention.variant.modifies_scores() && std::abs(std::log(total)) <= 0x1p-23 * std::abs(lse_[row]))
      return {sink / total, sums_.weighted[row] / total - dlse_of(row), 1 / total};
    return {sink, delta_[row]};
  }

  // A factor on a row's probabilities is one on its dout and its delta.
  void renormalise(int row) {
    const auto [sink_probability, delta, factor] = renormalised(row);
    delta_[row] = static_cast<float>(delta * factor);
    if (factor == 1) return;
    for (int i = 0; i < attention.out.width(); ++i)
      row_of(dout_transposed_, i)[row] = row_of(dout_, row)[i] *= static_cast<float>(factor);
  }

  // Leaves the probabilities of a tile in `scores`, and the gradients of its scores in `dscores_`. Those
  // have passed the `slopes`, unless a bias or a score function lies between.
  RowSpan differentiate_softmax(int first, int count, bool adds_to_sums) {
    const RowSpan span = score(first, count);
    if (span.count == 0) return span;
    math.multiply({.a = v,
                   .b = from_lane(dout_transposed_, span.first),
                   .c = dscores_,
                   .rows = count,
                   .lanes = span.count,
                   .depth = attention.out.width(),
                   .short_runs = true,
                   .upcoming = upcoming(attention.v, first + count)});
    if (attention.variant.dropout) {
      variant.draw(range_of_tile(first, count), span);
      variant.drop(dscores_, range_of_tile(first, count), span);
    }
    const ProbabilitySums sums{sums_.mass + span.first, sums_.weighted + span.first};
    math.softmax_backward(scores, dscores_, count, span.count, lse_ + span.first, delta_ + span.first,
                          attention.variant.modifies_scores() ? Tile{} : slopes,
                          adds_to_sums ? sums : ProbabilitySums{});
    return span;
  }

  void differentiate_products(int first, int count, RowSpan span) {
    const int width = attention.q.width();
    math.multiply({.a = dscores_,
                   .a_is_transposed = true,
                   .b = k,
                   .c = from_row(dq_, span.first),
                   .rows = span.count,
                   .lanes = width,
                   .depth = count,
                   .scale = attention.scores.scale(),
                   .adds = true});
    math.multiply({.a = dscores_,
                   .b = from_row(q, span.first),
                   .c = dk_,
                   .rows = count,
                   .lanes = width,
                   .depth = span.count,
                   .scale = attention.scores.scale(),
                   .upcoming = upcoming(grads_.dk, first)});
    math.multiply({.a = scores,
                   .b = from_row(dout_, span.first),
                   .c = dv_,
                   .rows = count,
                   .lanes = attention.out.width(),
                   .depth = span.count,
                   .adds = !attention.v,
                   .upcoming = upcoming(grads_.dv, first)});
  }

  ScoreInputSums input_sums_;
  const AttentionGrads& grads_;
  const Rows& dsink_terms_;
  float* lse_;
  float* delta_;
  ProbabilitySums sums_;
  Tile out_transposed_;
  Tile dout_;
  Tile dout_transposed_;
  Tile dscores_;
  Tile dq_;
  Tile dk_;
  Tile dv_;
};

// `terms` is contiguous [B,S,H].
void add_over_tokens(const TensorView& terms, float* to) {
  const std::int64_t heads = terms.size(2);
  std::vector<double> sums(to, to + heads);
  const float* term = terms.data_as<float>();
  for (std::int64_t token = 0; token < terms.size(0) * terms.size(1); ++token) {
    for (double& sum : sums) sum += *term++;
  }
  std::transform(sums.begin(), sums.end(), to, [](double sum) { return static_cast<float>(sum); });
}

// For the gradients that groups share. The strips add to a table's in their order.
template <class RunTask>
void run_in_strips(const Context& context, const AttentionPlan& plan, const ops::ScoreInputGrads& grads,
                   Workers<Backward>& workers, const RunTask& run_task) {
  const auto& pairs = grads.bias_by_pair;
  const Sharing sharing{.batches = pairs && pairs->size(0) == 1, .heads = pairs && pairs->size(1) == 1};
  const std::int64_t entries = grads.table_floats ? grads.table_floats->size(0) : 0;
  const Tensor scratch =
      runtime::allocate_scratch(context, {entries, sizeof(double)}, DType::kUInt8, Device::cpu());
  auto* table = scratch.data_as<double>();
  std::fill_n(table, entries, 0.0);
  std::vector<Progress> added(plan.strip_count(sharing));
  if (pairs) runtime::fill(context, *pairs, 0);
  runtime::parallel_for(plan.workers(), std::ssize(added), [&](int worker, std::int64_t strip) {
    plan.visit_strip(sharing, strip, [&](const AttentionTask& task) { run_task(worker, task); });
    workers[worker].input_sums().finish_strip();
    if (entries == 0) return;
    if (strip != 0) added[strip - 1].wait_for(1);
    workers[worker].input_sums().add_table_to(table);
    added[strip].raise_to(1);
  });
  std::transform(table, table + entries, data_or_null<float>(grads.table_floats),
                 [](double sum) { return static_cast<float>(sum); });
}

}  // namespace

void attend(const Context& context, const Attention& attention) {
  const AttentionPlan plan(context, attention, Direction::kForward);
  Workers<Forward> workers(context, plan.workers(), attention, plan.most_rows());
  runtime::count_launch();
  plan.run([&](int worker, const AttentionTask& task) { workers[worker].run(task); });
}

void attend_backward(const Context& context, const Attention& attention, const AttentionGrads& grads) {
  Tensor terms;
  Rows dsink_terms;
  if (grads.dsink != nullptr) {
    const Dims shape{attention.batches, static_cast<std::int64_t>(attention.tokens.size()), attention.heads};
    terms = runtime::allocate_scratch(context, shape, DType::kFloat32, Device::cpu());
    dsink_terms = Rows::of_scalars(terms);
  }
  const AttentionPlan plan(context, attention, Direction::kBackward);
  Workers<Backward> workers(context, plan.workers(), attention, plan.most_rows(), grads, dsink_terms);
  std::vector<Progress> progress(plan.task_count());
  runtime::count_launch();
  const auto run_task = [&](int worker, const AttentionTask& task) {
    Turn turn(task.follows < 0 ? nullptr : &progress[task.follows], progress[task.id]);
    workers[worker].run(task, turn);
  };
  if (grads.score_inputs.bias_by_pair || grads.score_inputs.table_floats) {
    run_in_strips(context, plan, grads.score_inputs, workers, run_task);
  } else {
    plan.run(run_task);
  }
  if (grads.dsink != nullptr) add_over_tokens(terms, grads.dsink);
}

}  // namespace foveal::cpu
