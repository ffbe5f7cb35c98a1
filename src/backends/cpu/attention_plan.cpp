#include "backends/cpu/attention_plan.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/turn.hpp"
#include "runtime/thread_pool.hpp"

namespace foveal::cpu {
namespace {

// Fewer rows when they are wide, so that a block's tiles stay in the second-level cache.
int rows_per_block(const Attention& attention) {
  return attention.q.width() + attention.out.width() <= 256 ? kMostBlockRows : kMostBlockRows / 2;
}

// Tokens join a block only while their ranges meet. What a padding token or an unseen key holds thus never
// enters a product, where a factor of zero would not hide a NaN. In the forward, they must also cut their
// keys into the same tiles, so that a row's bits do not depend on its neighbours.
std::vector<QueryBlock> cut_into_blocks(const Attention& attention, Direction direction) {
  const int total_tokens = static_cast<int>(attention.tokens.size());
  const int total_heads = static_cast<int>(attention.heads / attention.kv_heads);
  const int heads = std::min(total_heads, rows_per_block(attention));
  const int most_tokens = attention.indices ? 1 : rows_per_block(attention) / heads;
  std::vector<QueryBlock> blocks;
  for (int first = 0, end = 0; first < total_tokens; first = end) {
    KeyRange keys = attention.tokens[first].range;
    for (end = first + 1; end < std::min(total_tokens, first + most_tokens); ++end) {
      const KeyRange next = attention.tokens[end].range;
      if (next.size() == 0 && keys.size() == 0) continue;
      const int shift = attention.tokens[end].origin - attention.tokens[first].origin;
      if (!keys.meets(next) || (direction == Direction::kForward && shift % kKeysPerTile != 0)) break;
      keys = {std::min(keys.begin, next.begin), std::max(keys.end, next.end)};
    }
    for (int head = 0; head < total_heads; head += heads) {
      blocks.push_back({first, end - first, head, std::min(heads, total_heads - head), keys});
    }
  }
  return blocks;
}

// Each block with keys follows the last one before it, unless the keys of all earlier blocks lie below those
// of all later ones, as they do between the sequences of a packed batch.
void link_blocks(std::vector<QueryBlock>& blocks) {
  const auto count = static_cast<std::int64_t>(blocks.size());
  std::vector<int> least_from(count + 1, std::numeric_limits<int>::max());
  for (std::int64_t i = count - 1; i >= 0; --i) {
    const KeyRange keys = blocks[i].keys;
    least_from[i] = keys.size() == 0 ? least_from[i + 1] : std::min(least_from[i + 1], keys.begin);
  }
  std::int64_t last = -1;
  int end_so_far = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    if (blocks[i].keys.size() == 0) continue;
    if (least_from[i] < end_so_far) blocks[i].follows = last;
    end_so_far = std::max(end_so_far, blocks[i].keys.end);
    last = i;
  }
}

double forward_operations(const Attention& attention, const QueryBlock& block) {
  constexpr std::int64_t kKeysWorthLoadingARow = 16;
  const std::int64_t keys =
      attention.indices ? attention.indices->size(-1) * std::max(attention.block_size, 1) : block.keys.size();
  return 2.0 * block.rows() * static_cast<double>(keys + kKeysWorthLoadingARow) *
         (attention.q.width() + attention.out.width());
}

// Blocks that follow one another, and those without keys between them.
struct Chain {
  std::int64_t begin;
  std::int64_t end;
  double operations;
};

std::vector<Chain> chains_of(const Attention& attention, const std::vector<QueryBlock>& blocks) {
  std::vector<Chain> chains;
  for (std::int64_t i = 0; i < std::ssize(blocks); ++i) {
    if (i == 0 || (blocks[i].follows < 0 && blocks[i].keys.size() != 0)) chains.push_back({i, i, 0});
    chains.back().end = i + 1;
    chains.back().operations += forward_operations(attention, blocks[i]);
  }
  return chains;
}

}  // namespace

// In the backward, threads that share a chain may have to wait for one another. So they share only one that
// is too large a part of the work for a single thread, and whose blocks are worth handing over.
AttentionPlan::AttentionPlan(const Context& context, const Attention& attention, Direction direction)
    : blocks_(cut_into_blocks(attention, direction)),
      groups_(attention.batches * attention.kv_heads),
      kv_heads_(attention.kv_heads),
      heads_per_group_(attention.heads / attention.kv_heads) {
  constexpr int kLeastChainsPerWorker = 4;
  link_blocks(blocks_);
  for (const QueryBlock& block : blocks_) most_rows_ = std::max(most_rows_, block.rows());
  const std::vector<Chain> chains = chains_of(attention, blocks_);
  double operations = 0;
  for (const Chain& chain : chains) operations += static_cast<double>(groups_) * chain.operations;
  workers_ = runtime::worker_count(context, task_count(), operations);

  for (const Chain& chain : chains) {
    const bool is_shared =
        direction == Direction::kForward ||
        (chain.operations * kLeastChainsPerWorker * workers_ > operations &&
         chain.operations >= kLeastOperationsPerTurn * static_cast<double>(chain.end - chain.begin));
    for (std::int64_t i = chain.begin; i < (is_shared ? chain.end : chain.begin + 1); ++i)
      stints_.push_back(i);
  }
  workers_ = static_cast<int>(std::min<std::int64_t>(workers_, groups_ * std::ssize(stints_)));
  stints_.push_back(std::ssize(blocks_));
}

// Groups are taken in bundles, stint by stint. With about two groups to a thread a task seldom has to wait
// for the one that it follows, and few enough keys are in use at once to stay in the cache.
void AttentionPlan::run(const std::function<void(int, const AttentionTask&)>& visit) const {
  const std::int64_t full_bundle = 2 * std::int64_t{workers_} - 1;
  const std::int64_t stint_count = std::ssize(stints_) - 1;
  runtime::parallel_for(workers_, groups_ * stint_count, [&](int worker, std::int64_t index) {
    const std::int64_t first_group = index / (full_bundle * stint_count) * full_bundle;
    const std::int64_t bundle = std::min(full_bundle, groups_ - first_group);
    const std::int64_t within = index - first_group * stint_count;
    const std::int64_t stint = within / bundle;
    for (std::int64_t block = stints_[stint]; block < stints_[stint + 1]; ++block) {
      visit(worker, task(first_group + within % bundle, block));
    }
  });
}

std::int64_t AttentionPlan::strip_count(Sharing sharing) const {
  const std::int64_t batches = sharing.batches ? 1 : groups_ / kv_heads_;
  return std::ssize(blocks_) / blocks_per_token() * batches * (sharing.heads ? 1 : kv_heads_);
}

void AttentionPlan::visit_strip(Sharing sharing, std::int64_t strip,
                                const std::function<void(const AttentionTask&)>& visit) const {
  // A strip takes one index of an axis, which its number names, or all of them.
  const auto take = [&](bool is_shared, std::int64_t size) {
    if (is_shared) return std::pair<std::int64_t, std::int64_t>(0, size);
    const std::int64_t index = strip % size;
    strip /= size;
    return std::pair(index, index + 1);
  };
  const auto [first_head, end_head] = take(sharing.heads, kv_heads_);
  const auto [first_batch, end_batch] = take(sharing.batches, groups_ / kv_heads_);
  for (std::int64_t batch = first_batch; batch < end_batch; ++batch) {
    for (std::int64_t head = first_head; head < end_head; ++head) {
      for (std::int64_t i = 0; i < blocks_per_token(); ++i)
        visit(task(batch * kv_heads_ + head, strip * blocks_per_token() + i));
    }
  }
}

AttentionTask AttentionPlan::task(std::int64_t group, std::int64_t block) const {
  const std::int64_t first_id = group * std::ssize(blocks_);
  return {.block = &blocks_[block],
          .batch = group / kv_heads_,
          .kv_head = group % kv_heads_,
          .first_head = group % kv_heads_ * heads_per_group_ + blocks_[block].first_head,
          .id = first_id + block,
          .follows = blocks_[block].follows < 0 ? -1 : first_id + blocks_[block].follows};
}

}  // namespace foveal::cpu
