#include "backends/gpu/flash_attention.hpp"

#include <algorithm>

#include "backends/gpu/flash_masks.hpp"
#include "backends/gpu/score_grads.hpp"
#include "backends/gpu/sequence_layout.hpp"
#include "base/tensor_map.hpp"
#include "flash/wide.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

using ops::FlashAttentionGradProblem;
using ops::FlashAttentionProblem;

// Without determinism, a partial sum of dQ may overtake so many earlier ones. That hides the wait for the one
// before.
constexpr int kOrderSlack = 4;
// With so many items for each CTA, drawing them in batches does little harm to the balance.
constexpr int kManyRounds = 16;

/// How many items run at once, each on a cluster of `cluster_blocks` CTAs.
int clusters_for(const Target& target, bool is_persistent, int items, int cluster_blocks = 1) {
  return is_persistent ? std::min(items, target.persistent_blocks() / cluster_blocks) : items;
}

/// The arguments of a kernel whose items are tiles of queries.
template <class Input>
FlashForwardParams<Input> forward_params(const Target& target, const FlashAttentionProblem& problem,
                                         const Sequences& sequences, const CallMask& mask, int* ticket,
                                         MakeInput<Input> make_input, int query_rows, int tile_keys) {
  const int multiprocessors = target.gpu->multiprocessors;
  const int heads = size(problem.q, 2);
  const int heads_per_kv = heads / size(problem.k, 2);
  const auto input = [&](const TensorView& tensor, int rows) {
    return make_input(tensor, problem.packed.has_value(), rows);
  };
  return {
      .q = input(problem.q, query_rows),
      .k = input(problem.k, tile_keys),
      .v = input(problem.v, tile_keys),
      .out = head_tensor(problem.out),
      .lse = problem.lse.data_as<float>(),
      .sink = data_or_null<float>(problem.sink),
      .sequences = sequences,
      .schedule = {.ticket = ticket,
                   .heads = heads,
                   .group_tiles = multiprocessors,
                   .last_group_tiles = 3 * multiprocessors,
                   .group_multiple = heads_per_kv,
                   .run = 1},
      .band = visible_cells_of(problem).band,
      .selection = mask.selection(),
      .scales = scales_of(problem),
      .heads_per_kv = heads_per_kv,
      .head_dim = size(problem.q, 3),
      .value_dim = size(problem.v, 3),
      .head_values = problem.scores.head_values(),
      .lists = mask.lists(),
      .variant = variant_inputs_of(problem),
  };
}

bool has_short_items(const FlashAttentionProblem& problem) {
  constexpr int kFewKeys = 512;
  return std::min(mean_length(problem, problem.k), window_of(problem)) <= kFewKeys;
}

/// The channels of Q and dO that an item of the backward reads for one query.
std::int64_t item_channels(const FlashAttentionProblem& problem, int heads) {
  return heads * (problem.q.size(3) + problem.v.size(3));
}

/// How many columns of the schedule a backward must interleave to align its visits, or 0 if it should not.
///
/// Under a window, each tile of keys begins two tiles of queries after its neighbour. So a tile is used again
/// only after every CTA has made two visits for each of its `heads`, which soon outgrows L2. Aligned items
/// reach it together. But each must then start a little after its neighbour, whose sums it needs, and items
/// of other columns have to fill that gap.
int columns_to_align(const FlashAttentionProblem& problem, int heads, int multiprocessors) {
  constexpr int kChannelsInL2 = 256;
  constexpr std::int64_t kGap = 128;  // in channels of a visit: about a microsecond
  const std::int64_t channels = item_channels(problem, heads);
  if (problem.mask || window_of(problem) >= mean_length(problem, problem.k) || channels <= kChannelsInL2)
    return 0;
  const std::int64_t item = (window_of(problem) / kQueryTileRows + 3) * channels;
  const std::int64_t needed = ceil_div(kGap * multiprocessors, item);
  const std::int64_t columns = problem.q.size(0) * problem.q.size(2) / heads;
  // The further L2 is outgrown, the more waiting it is worth.
  const std::int64_t least = channels > 2 * kChannelsInL2 ? needed - 1 : 2 * needed;
  return columns < least ? 0 : static_cast<int>(std::min(2 * needed, columns));
}

/// Whether the CTAs of a backward that is not aligned would evict one another's tiles of Q, dO and dQ from
/// L2. A narrow window has too little reuse to repay a second pass.
bool outgrows_l2(const FlashAttentionProblem& problem, int heads) {
  constexpr int kNarrowWindow = 384;
  constexpr int kTooManyChannels = 1024;
  return window_of(problem) > kNarrowWindow && window_of(problem) < mean_length(problem, problem.k) &&
         item_channels(problem, heads) >= kTooManyChannels;
}

/// Whether items drift so far apart that they share little in L2, and are so long that a second pass for dK
/// and dV costs less than that.
bool is_long_and_wide(const FlashAttentionProblem& problem, int heads) {
  constexpr int kManyHeads = 8;
  constexpr int kManyChannels = 2048;
  constexpr int kManyVisits = 512;
  const std::int64_t queries = mean_length(problem, problem.q);
  const std::int64_t visits = (std::min(queries / 2, window_of(problem)) / kQueryTileRows + 2) * heads;
  return !problem.mask && heads >= kManyHeads && item_channels(problem, heads) >= kManyChannels &&
         visits >= kManyVisits;
}

/// Whether the items come in every length, as those of a dense causal batch do.
bool is_graded(const FlashAttentionProblem& problem) { return !problem.packed && problem.window_right == 0; }

/// Whether causal items drift apart by more than L2 holds, and the parts of dK and dV that prevent it are few
/// enough to keep. Neighbours end, and their successors start, two visits apart for each of their `heads`.
bool drifts_apart(const FlashAttentionProblem& problem, int heads) {
  constexpr int kChannelsInL2 = 512;
  constexpr std::int64_t kLongItem = std::int64_t{1} << 23;  // in elements of Q and dO
  constexpr std::int64_t kSpareBytes = std::int64_t{384} << 20;
  const std::int64_t queries = problem.q.size(1);
  const std::int64_t channels = item_channels(problem, heads);
  const std::int64_t group = problem.q.size(2) / problem.k.size(2);
  std::int64_t finer_parts = group / heads + 1;
  while (finer_parts < group && group % finer_parts != 0) ++finer_parts;
  return is_graded(problem) && !problem.mask && problem.window_left >= problem.k.size(1) &&
         channels > kChannelsInL2 && queries / 2 * channels >= kLongItem &&
         finer_parts * (problem.k.numel() + problem.v.numel()) * 4 <= kSpareBytes;
}

/// Into how many work items the query heads of one key head are divided. One is best, since dK and dV then
/// need no summing, unless that leaves too few items to balance, or items too large for L2.
template <class Input>
int items_per_key_head(const FlashAttentionProblem& problem, const FlashBackwardLaunches<Input>& plan,
                       int multiprocessors) {
  const int group = size(problem.q, 2) / size(problem.k, 2);
  if (problem.mask && problem.mask->cells.heads > 1) return group;  // An item has one list of visits.
  const std::int64_t items = problem.k.numel() / problem.k.size(3) / plan.tile_keys;
  // Fewer graded items will do.
  const int enough = is_graded(problem) ? 7 * multiprocessors / 4 : 3 * multiprocessors;
  const auto suits = [&](int parts) {
    if (group % parts != 0 || items * parts < enough) return false;
    if (plan.can_align && is_long_and_wide(problem, group / parts)) return false;
    if (plan.can_join && plan.passes.size() == 1 && drifts_apart(problem, group / parts)) return false;
    if (plan.can_align && columns_to_align(problem, group / parts, multiprocessors) > 0) return true;
    return !(plan.is_bound_by_l2 && outgrows_l2(problem, group / parts));
  };
  int parts = 1;
  while (parts < group && !suits(parts)) ++parts;
  return parts;
}

/// The last `items` work items of a backward are cut into so many `runs` of visits each.
struct Cuts {
  int items = 0;
  int runs = 1;
};

/// Items of one length run in waves, and the CTAs that the last wave leaves idle would wait for a whole item.
/// This finds the cuts with which that wave ends soonest. Times are in visits.
Cuts cut_last_wave(std::int64_t items, std::int64_t visits, int blocks) {
  constexpr double kRunCost = 3;   // to start a run, and to store its part of dK and dV
  constexpr double kPartCost = 1;  // to read a part back
  constexpr double kLeastGain = 4;
  constexpr int kShortestRun = 8;
  constexpr int kMostWaves = 4;  // of runs, which bounds their scratch
  const int left_over = static_cast<int>(items % blocks);
  if (left_over == 0) return {};
  // The CTAs have spread out by then, so that a few short runs would not make them end together.
  const int cut = static_cast<int>(std::min<std::int64_t>(std::max(left_over, blocks / 2), items));

  Cuts best;
  double least = static_cast<double>(visits) - kLeastGain;
  for (int runs = 2; runs <= visits / kShortestRun && runs * cut <= kMostWaves * blocks; ++runs) {
    const double waves = ceil_div(left_over * runs, blocks);
    const double last = waves * (static_cast<double>(visits) / runs + kRunCost) + runs * kPartCost;
    const double time = last + (kRunCost + kPartCost) * runs * (cut - left_over) / blocks;
    if (time < least) {
      least = time;
      best = {cut, runs};
    }
  }
  return best;
}

/// Whether every query sees every key, in sequences of one length.
bool has_equal_items(const FlashAttentionProblem& problem) {
  return !problem.packed && !problem.mask && problem.window_left >= problem.k.size(1) &&
         problem.window_right >= problem.q.size(1);
}

/// One backward call. All scratch is taken before the first result is written.
template <class Input>
class Backward {
 public:
  Backward(const Context& context, const Target& target, const FlashAttentionGradProblem& problem,
           const FlashBackwardLaunches<Input>& plan)
      : context_(context),
        problem_(problem),
        inputs_(problem.forward),
        device_(inputs_.q.device()),
        target_(target),
        multiprocessors_(target.gpu->multiprocessors),
        plan_(plan),
        layout_(inputs_, kQueryTileRows, plan_.tile_keys),
        heads_(size(inputs_.q, 2)),
        key_heads_(size(inputs_.k, 2)),
        parts_(items_per_key_head(inputs_, plan_, multiprocessors_)),
        query_items_(checked_items(std::int64_t{layout_.sequences().query_tiles} * heads_)),
        key_items_(checked_items(std::int64_t{layout_.sequences().key_tiles} * key_heads_ * parts_)),
        cuts_(choose_cuts()),
        mask_(context, inputs_, layout_.sequences(), plan_.tile_keys,
              must_finish() && !problem.deterministic ? Pass::kBackward : Pass::kOrderedBackward),
        score_grads_(context, problem, plan.score_sums) {
    stats_ = scratch({query_items_, sizeof(QueryTileStats)}, DType::kUInt8);
    counters_ = scratch({tickets() + joined_tiles() * plan_.tile_keys / kWarpKeys}, DType::kInt32);
    if (joined_tiles() > 0) {
      const int columns = round_up(size(inputs_.q, 3), 16) + round_up(size(inputs_.v, 3), 16);
      joined_parts_ =
          scratch({joined_tiles(), joins_parts() ? parts_ : cuts_.runs, plan_.tile_keys, columns});
    }
    if (plan_.query_pass)
      query_pass_mask_.emplace(context, inputs_, layout_.sequences(), plan_.tile_keys, Pass::kForward);
    if (has_sums())
      sums_ = scratch({layout_.shared_query_tiles(), heads_, kQueryTileRows, plan_.sum_columns});
    if (inputs_.q.dtype() == DType::kFloat16)
      bounds_ = scratch({layout_.sequences().key_tiles, key_heads_, sizeof(ScoreGradBound)}, DType::kUInt8);
    if (problem.dsink) dsink_by_tile_ = scratch({heads_, layout_.sequences().query_tiles});
    if (writes_partials()) {
      dk_parts_ = parts_of(problem.dk);
      dv_parts_ = parts_of(problem.dv);
    }
  }

  void run() {
    layout_.plan_packed(context_, counters_.data_as<int>());
    mask_.prepare(layout_.sequences());
    prepare();
    score_grads_.find_lse_remainders(stats_.data_as<QueryTileStats>(), target_.persistent_blocks());
    run_passes();
    if (plan_.query_pass) run_query_pass(*plan_.query_pass, *query_pass_mask_);
    score_grads_.run(stats_.data_as<QueryTileStats>(), plan_.make_input, target_.persistent_blocks());
    if (writes_partials()) {
      add_parts(dk_parts_, problem_.dk);
      add_parts(dv_parts_, problem_.dv);
    }
    if (problem_.dsink) runtime::sum_last_axis(context_, dsink_by_tile_, *problem_.dsink);
  }

 private:
  Tensor scratch(const Dims& shape, DType dtype = DType::kFloat32) const {
    return runtime::allocate_scratch(context_, shape, dtype, device_);
  }

  /// One for each pass, and the last for the query pass.
  std::int64_t tickets() const { return std::ssize(plan_.passes) + 1; }

  Cuts choose_cuts() const {
    if (!plan_.can_join || !has_equal_items(inputs_)) return {};
    const std::int64_t visits = ceil_div<std::int64_t>(inputs_.q.size(1), kQueryTileRows) * heads_per_item();
    // Deterministic bits must not depend on how many SMs are left to other kernels.
    return cut_last_wave(key_items_, visits,
                         problem_.deterministic ? multiprocessors_ : target_.persistent_blocks());
  }

  int heads_per_item() const { return heads_ / key_heads_ / parts_; }

  /// The passes can sum either the runs of an item or the parts of a group. One CTA reads all that it sums,
  /// so a second kernel is faster for many parts. It also needs no room for the keys that a tile lacks.
  bool joins_parts() const {
    constexpr int kFewParts = 8;
    const std::int64_t keys = inputs_.k.size(0) * inputs_.k.size(1);
    const bool has_full_tiles =
        std::int64_t{layout_.sequences().key_tiles} * plan_.tile_keys <= keys + keys / 8;
    return plan_.can_join && cuts_.runs == 1 && parts_ > 1 && parts_ <= kFewParts && has_full_tiles;
  }
  bool writes_partials() const { return parts_ > 1 && !joins_parts(); }
  /// The tiles of keys, of one head each, whose dK and dV the passes sum over several items.
  std::int64_t joined_tiles() const { return joins_parts() ? key_items_ / parts_ : cuts_.items; }

  bool has_sums() const { return !plan_.query_pass && layout_.shared_query_tiles() > 0; }
  bool must_finish() const { return plan_.finish && has_sums(); }

  ScoreGradBounds bounds() const {
    return {bounds_.data_as<ScoreGradBound>(), key_heads_, heads_ / key_heads_};
  }

  Tensor parts_of(const TensorView& grad) const {
    return scratch({grad.size(0), grad.size(1), grad.size(2) * parts_, grad.size(3)});
  }

  void prepare() const {
    const FlashPrepareParams params = {
        .out = head_tensor(inputs_.out),
        .dout = head_tensor(problem_.dout),
        .dq = head_tensor(problem_.dq),
        .v = head_tensor(inputs_.v),
        .lse = inputs_.lse.data_as<float>(),
        .dlse = data_or_null<float>(problem_.dlse),
        .sink = problem_.dsink ? data_or_null<float>(inputs_.sink) : nullptr,
        .dsink_by_tile = dsink_by_tile_.data_as<float>(),
        .stats = stats_.data_as<QueryTileStats>(),
        .bounds = bounds(),
        .tickets = counters_.data_as<int>(),
        .ticket_count = size(counters_, 0),
        .query_blocks = query_items_,
        .sequences = layout_.sequences(),
        .band = visible_.band,
        .heads = heads_,
        .head_dim = size(inputs_.q, 3),
        .value_dim = size(inputs_.v, 3),
        .head_values = inputs_.scores.head_values(),
        .visible = visible_,
        .delta_factor = 1 / variant_.dropout.factor,
        .largest_slope = has_traced_slope(inputs_) ? kLargestSlope : 1,
    };
    std::int64_t blocks = query_items_;
    if (params.bounds.bounds != nullptr) {
      runtime::fill(context_, bounds_, 0);
      blocks += key_items_ / parts_;
    }
    runtime::launch(
        context_, device_,
        {"flash/prepare.cuh", instantiate("foveal::flash_prepare", inputs_.q.dtype(),
                                          Named{"value_dim", round_up(params.value_dim, 64)},
                                          Named{"is_variant", inputs_.mask || reads_pairs(inputs_)})},
        {.blocks = blocks, .threads = kPrepareThreads}, &params);
  }

  int aligned_columns() const {
    return plan_.can_align ? columns_to_align(inputs_, heads_per_item(), multiprocessors_) : 0;
  }

  Schedule schedule() const {
    // More heads in a group put more time between the items of one head, which have to wait for one another.
    // Narrow heads need that, and leave room for it in L2.
    const bool is_narrow = size(inputs_.q, 3) + size(inputs_.v, 3) <= 128;
    // Items of one head share Q, dO and the sums in L2 only if they start together. Causal items of single
    // heads end so close together that they do anyway.
    const bool starts_apart = heads_ > key_heads_ || inputs_.window_right > 0;
    // Two waves of graded items are balanced only in the strict order of their lengths.
    const bool are_few = plan_.is_persistent && is_graded(inputs_) && key_items_ <= 2 * multiprocessors_;
    const int aligned_tiles = static_cast<int>(std::min<std::int64_t>(
        aligned_columns() * ceil_div<std::int64_t>(mean_length(inputs_, inputs_.k), plan_.tile_keys),
        key_items_));
    return {.ticket = counters_.data_as<int>(),
            .heads = key_heads_ * parts_,
            .group_tiles =
                std::max((is_narrow && problem_.deterministic ? 4 : 2) * multiprocessors_, aligned_tiles),
            .last_group_tiles = std::max(4 * multiprocessors_, aligned_tiles),
            .group_multiple = 1,
            .run = starts_apart && !are_few && aligned_tiles == 0 ? 4 : 1};
  }

  float softmax_scale() const { return inputs_.scores.scale() * variant_.dropout.factor; }

  Input input(const TensorView& tensor, int rows) const {
    return plan_.make_input(tensor, inputs_.packed.has_value(), rows);
  }

  void run_passes() const {
    FlashBackwardParams<Input> params = {
        .k = input(inputs_.k, plan_.tile_keys),
        .v = input(inputs_.v, plan_.tile_keys),
        .dq = head_tensor(problem_.dq),
        .dk = head_tensor(writes_partials() ? dk_parts_ : problem_.dk),
        .dv = head_tensor(writes_partials() ? dv_parts_ : problem_.dv),
        .stats = stats_.data_as<QueryTileStats>(),
        .bounds = bounds(),
        .sums = sums_.data_as<float>(),
        .sequences = layout_.sequences(),
        .schedule = schedule(),
        .band = visible_.band,
        .selection = mask_.selection(),
        .scales = scales_of(inputs_),
        .softmax_scale = softmax_scale(),
        .heads_per_item = heads_per_item(),
        .items_per_kv = parts_,
        .head_dim = size(inputs_.q, 3),
        .value_dim = size(inputs_.v, 3),
        .writes_partials = writes_partials(),
        .parts = {.sums = joined_parts_.data_as<float>(),
                  .arrivals = counters_.data_as<int>() + tickets(),
                  .first_cut_item = key_items_ - cuts_.items,
                  .cuts = cuts_.runs},
        .order_slack = problem_.deterministic ? 0 : kOrderSlack,
        .aligns_visits = aligned_columns() > 0,
        .lists = mask_.lists(),
        .variant = variant_,
    };
    const int items = checked_items(key_items_ + std::int64_t{cuts_.items} * (cuts_.runs - 1));
    if (must_finish()) runtime::fill(context_, sums_, 0);
    for (const FlashKernel& pass : plan_.passes) {
      params.q = input(inputs_.q, pass.query_rows);
      params.dout = input(problem_.dout, pass.query_rows);
      if (pass.stages_bias) params.bias = bias_input(inputs_, plan_.make_input, pass.query_rows);
      runtime::launch(context_, device_, pass.spec,
                      {clusters_for(target_, plan_.is_persistent, items), pass.threads, pass.shared_bytes},
                      &params);
      ++params.schedule.ticket;
    }
    if (must_finish())
      runtime::launch(context_, device_, plan_.finish->spec, {query_items_, plan_.finish->threads}, &params);
  }

  void run_query_pass(const FlashKernel& pass, const CallMask& mask) const {
    mask.prepare(layout_.sequences());
    int* ticket = counters_.data_as<int>() + plan_.passes.size();
    FlashQueryGradParams<Input> params = {forward_params(target_, inputs_, layout_.sequences(), mask, ticket,
                                                         plan_.make_input, pass.query_rows, plan_.tile_keys),
                                          input(problem_.dout, pass.query_rows),
                                          stats_.data_as<QueryTileStats>(), bounds(), softmax_scale()};
    params.out = head_tensor(problem_.dq);
    params.variant = variant_;
    runtime::launch(
        context_, device_, pass.spec,
        {clusters_for(target_, plan_.is_persistent, query_items_), pass.threads, pass.shared_bytes}, &params);
  }

  void add_parts(const TensorView& parts, const TensorView& total) const {
    const SumPartialsParams params = {
        .partials = parts.data_as<float>(),
        .total = head_tensor(total),
        .chunks = total.numel() / 8,
        .tokens = size(total, 1),
        .heads = key_heads_,
        .parts = parts_,
        .channels = size(total, 3),
    };
    runtime::launch(
        context_, device_, {"flash/sum_partials.cuh", instantiate("foveal::sum_partials", total.dtype())},
        {.blocks = ceil_div<i64>(params.chunks, kSumPartialsThreads), .threads = kSumPartialsThreads},
        &params);
  }

  const Context& context_;
  const FlashAttentionGradProblem& problem_;
  const FlashAttentionProblem& inputs_;
  Device device_;
  const Target& target_;
  int multiprocessors_;
  const FlashBackwardLaunches<Input>& plan_;
  SequenceLayout layout_;
  int heads_;
  int key_heads_;
  int parts_;
  int query_items_;
  int key_items_;
  Cuts cuts_;
  VisibleCells visible_ = visible_cells_of(inputs_);
  CallMask mask_;
  std::optional<CallMask> query_pass_mask_;
  ScoreGrads score_grads_;
  VariantInputs variant_ = score_grads_.variant_inputs();

  Tensor stats_;
  Tensor counters_;  // the tickets, and then the arrivals of KeyGradParts
  Tensor bounds_;    // of dS, in fp16
  Tensor sums_;
  Tensor dsink_by_tile_;
  Tensor dk_parts_;
  Tensor dv_parts_;
  Tensor joined_parts_;
};

}  // namespace

std::int64_t mean_length(const FlashAttentionProblem& problem, const TensorView& tensor) {
  const std::int64_t sequences = problem.packed ? problem.packed->cu_seqlens_k.size(0) - 1 : 1;
  return tensor.size(1) / std::max<std::int64_t>(sequences, 1);
}

std::int64_t window_of(const FlashAttentionProblem& problem) {
  return problem.window_left + problem.window_right;
}

template <class Input>
void flash_forward(const Context& context, const Target& target, const FlashAttentionProblem& problem,
                   const FlashForwardLaunches<Input>& plan) {
  const Device device = target.device;
  const FlashKernel& kernel = plan.kernel;
  const int heads = size(problem.q, 2);
  SequenceLayout layout(problem, plan.item_parts * kernel.query_rows);
  const int items = checked_items(std::int64_t{layout.sequences().query_tiles} * heads);
  const int clusters = clusters_for(target, plan.is_persistent, items, plan.cluster_blocks);

  Tensor ticket;
  if (problem.packed || items > clusters) {
    ticket = runtime::allocate_scratch(context, {1}, DType::kInt32, device);
    if (problem.packed) {
      layout.plan_packed(context, ticket.data_as<int>());
    } else {
      runtime::fill(context, ticket, 0);
    }
  }

  const CallMask mask(context, problem, layout.sequences(), plan.tile_keys, Pass::kForward);
  mask.prepare(layout.sequences());

  FlashForwardParams<Input> params =
      forward_params(target, problem, layout.sequences(), mask, ticket.data_as<int>(), plan.make_input,
                     kernel.query_rows, plan.tile_keys);
  if (kernel.stages_bias)
    params.bias = bias_input(problem, plan.make_input, plan.item_parts * kernel.query_rows);
  params.schedule.group_tiles /= plan.cluster_blocks;
  params.schedule.last_group_tiles /= plan.cluster_blocks;
  if (items >= kManyRounds * clusters && has_short_items(problem)) {
    params.schedule.batch = 2;
    params.schedule.run = plan.batch_run;
  }
  runtime::launch(context, device, kernel.spec,
                  {clusters * plan.cluster_blocks, kernel.threads, kernel.shared_bytes, plan.cluster_blocks},
                  &params);
}

template <class Input>
void flash_backward(const Context& context, const Target& target, const FlashAttentionGradProblem& problem,
                    const FlashBackwardLaunches<Input>& plan) {
  Backward(context, target, problem, plan).run();
}

template void flash_forward(const Context&, const Target&, const FlashAttentionProblem&,
                            const FlashForwardLaunches<TensorMap>&);
template void flash_forward(const Context&, const Target&, const FlashAttentionProblem&,
                            const FlashForwardLaunches<HeadTensor>&);
template void flash_backward(const Context&, const Target&, const FlashAttentionGradProblem&,
                             const FlashBackwardLaunches<TensorMap>&);
template void flash_backward(const Context&, const Target&, const FlashAttentionGradProblem&,
                             const FlashBackwardLaunches<HeadTensor>&);

}  // namespace foveal::gpu
