// The latent attention forward.
//
// A block stays resident and draws work items from a counter. Each item's Q and then its tiles of keys
// pass through a ring of three stages. The warpgroups have two roles:
//  - the scorer holds Q in registers, computes S = Q Kᵀ, and leaves P in the tile's stage, behind the values;
//  - two summers hold half of O each, add P V, and refill the half of the stage that they have just read.
// The scorer hands a P over only when it has started the next S. P V thus queues behind that product, and the
// tensor cores have work while the scorer takes the next softmax.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "attention/online_softmax.cuh"
#include "mla/hopper/keys.cuh"
#include "variants/hide_scores.cuh"
#include "variants/score_policy.cuh"

namespace foveal::hopper {

namespace mla_forward_roles {

inline constexpr int kStages = 3;
inline constexpr int kScorerRegisters = 184;
inline constexpr int kSummerRegisters = 160;
/// Of Q, the scorer's registers hold at most this many columns. A sliver and a panel hold the rest.
inline constexpr int kHeldColumns = 496;
inline constexpr int kTailPanel = 8;

/// A left operand of 16 columns, in unswizzled 8x8 matrices: it takes a quarter of a panel's room.
class alignas(128) Sliver {
 public:
  __device__ void write(const Fragment<16>& from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words_[threadIdx.x / 32 % 4 * 2 + i % 2][i / 2][lane_index()] = from.pairs[i];
  }

  template <class Element>
  __device__ void start_product(Accumulator<kMlaKeys>& sums, u32 right_descriptor) const {
    const u32 descriptor = (shared_address(words_) & 0x3ffff) / 16 | sizeof(words_[0][0]) / 16 << 16;
    open_product();
    Wgmma<kMlaKeys>::from_shared<Element, false, false, sizeof(words_[0]) / 16>(sums.values, descriptor,
                                                                                right_descriptor, true);
    commit_product();
  }

 private:
  u32 words_[kMlaHeads / 8][2][32];
};

/// The numbers of a block's work items, in the order in which it draws them. They count down, since the last
/// queries tend to have the most keys, and a negative one ends the block.
class Tickets {
 public:
  __device__ void init() {
    for (Barrier& barrier : drawn_) barrier.init(1);
  }

  /// One thread draws for all, and then posts what it drew. It is at most five items ahead of any other, so
  /// a slot needs no release.
  static __device__ int draw(const MlaParams& params, bool is_drawer) {
    int ticket = 0;
    // With a branch, the reads that follow could not overlap with this one.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.global.add.s32 %0, [%1], 1; }"
                 : "+r"(ticket)
                 : "l"(params.ticket), "r"(u32{is_drawer}));
    return ticket;
  }
  __device__ void post(const MlaParams& params, u32 turn, int ticket) {
    numbers_[turn % kSlots] = params.queries * params.head_groups - 1 - ticket;
    drawn_[turn % kSlots].arrive();
  }

  __device__ int receive(u32 turn) {
    drawn_[turn % kSlots].wait(turn / kSlots);
    return (*this)[turn];
  }
  __device__ int operator[](u32 turn) const { return uniform(numbers_[turn % kSlots]); }

 private:
  static constexpr int kSlots = 8;

  Barrier drawn_[kSlots];
  int numbers_[kSlots];
};

template <class Traits>
struct SharedPlan {
  static constexpr int kStagePanels = larger(Traits::kKeyPanels, Traits::kValuePanels + 1);

  Tile<kMlaKeys, kStagePanels * kPanelColumns> stages[kStages];
  MlaPanel q_tail;
  Sliver q_sliver;
  /// For each quad's two heads, the factors on O: before a tile, or, in a stage of Q, to end the item before.
  float2 factors[kStages][kMlaHeads / 2];
  Ring<kStages> ring;
  Barrier weighed[kStages];
  Tickets tickets;

  __device__ MlaPanel& weights(u32 use) { return panel_of(stages[ring.stage(use)], Traits::kValuePanels); }
};

struct Item {
  int query;
  int first_head;

  __device__ Item(const MlaParams& params, u32 number)
      : query(number / params.head_groups), first_head(number % params.head_groups * kMlaHeads) {}
};

/// A query without keys gets one masked tile.
__device__ inline int count_tiles(int keys) { return larger(ceil_div(keys, kMlaKeys), 1); }

template <class Traits, bool kMaxLogits>
class Scorer {
 public:
  __device__ Scorer(const MlaForwardParams& params, SharedPlan<Traits>& shared)
      : params_(params.common), max_logits_(params.max_logits), shared_(shared) {}

  __device__ void run() {
    shared_.ring.wait_filled(use_);
    for (u32 turn = 0; shared_.tickets.receive(turn) >= 0; ++turn) {
      const int keys = uniform(params_.used[Item(params_, shared_.tickets[turn]).query].count);
      take_queries();
      hand_over(use_++);
      softmax_ = {};
      int left = keys;
      do {
        weigh_tile(left, left < keys);
        left -= kMlaKeys;
        ++use_;
      } while (left > 0);
      hand_over(use_ - 1);
      end_rows(Item(params_, shared_.tickets[turn]));
    }
    hand_over(use_);
  }

 private:
  using Element = typename Traits::Element;
  static constexpr int kDepth = round_up(Traits::kKeyDim, 16);
  static constexpr int kHeld = smaller(kDepth, kHeldColumns);

  static constexpr int kTailDepth = kDepth - kTailPanel * kPanelColumns;

  __device__ void take_queries() {
    const auto& stage = shared_.stages[shared_.ring.stage(use_)];
    if constexpr (kDepth > kHeld) {
      Fragment<16> sliver;
      stage.read(sliver, 0, kHeld);
      shared_.q_sliver.write(sliver);
    }
    if constexpr (kTailDepth > 0) {
      Fragment<kTailDepth> tail;
      stage.read(tail, 0, kTailPanel * kPanelColumns);
      shared_.q_tail.write(tail, 0);
    }
    stage.read(queries_, 0);
    fence_shared_for_async();
    sync();
  }

  __device__ void weigh_tile(int keys_left, bool follows_tile) {
    const u32 stage = shared_.ring.stage(use_);
    Accumulator<kMlaKeys> scores;
    shared_.ring.wait_filled(use_);
    fence_shared_for_async();
    start_product<Element, kHeld>(scores, queries_, shared_.stages[stage].rows(), Sum::kReplace);
    if constexpr (kDepth > kHeld) {
      shared_.q_sliver.template start_product<Element>(scores,
                                                       shared_.stages[stage].rows().descriptor(kHeld / 16));
    }
    if constexpr (kTailDepth > 0) {
      start_product<Element, kTailDepth>(scores, shared_.q_tail.rows(),
                                         shared_.stages[stage].rows(0, kTailPanel), Sum::kAdd);
    }
    if (follows_tile) hand_over(use_ - 1);
    wait_products<0>(scores);

    if (params_.scale <= 0.f) shape_scores<ScorePolicy<Prescale>>(scores, {params_.scale, 1.f});
    if (keys_left < kMlaKeys) mask_from(scores, {keys_left, keys_left});
    float corrections[2] = {1.f, 1.f};
    softmax_.advance(scores, positive_scale(), corrections);
    shared_.factors[stage][quad_index()] = {corrections[0], corrections[1]};
    // P takes the place of a panel of keys, which the other warps may still be reading.
    if constexpr (Traits::kKeyPanels > Traits::kValuePanels) sync();
    shared_.weights(use_).write(to_fragment<Element>(scores), 0);
    fence_shared_for_async();
  }

  __device__ void end_rows(const Item& item) {
    const u32 quad = anew(quad_index());
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = item.first_head + quad / 8 * 16 + quad % 8 + 8 * half;
      const bool is_real = head < params_.heads;
      const float sink = params_.sink && is_real ? params_.sink[head] : -kInfinity;
      const RowTotal total = softmax_.finish(half, positive_scale(), sink);
      if (is_real && lane_index() % 4 == 0) params_.lse[i64{item.query} * params_.heads + head] = total.lse;
      if constexpr (kMaxLogits) {
        const float largest = lanes_max<4>(softmax_.largest(half)) * positive_scale();
        if (is_real && lane_index() % 4 == 0) raise_float(max_logits_ + head, largest);
      }
      factors[half] = total.factor;
    }
    shared_.ring.wait_filled(use_);
    shared_.factors[shared_.ring.stage(use_)][quad] = {factors[0], factors[1]};
  }

  __device__ void hand_over(u32 use) { shared_.weighed[shared_.ring.stage(use)].arrive_as_warp(); }
  __device__ float positive_scale() const { return params_.scale > 0.f ? params_.scale : 1.f; }
  static __device__ void sync() { named_sync(1, kWarpgroupThreads); }

  const MlaParams& params_;
  float* const& max_logits_;
  SharedPlan<Traits>& shared_;
  u32 use_ = 0;
  Fragment<kHeld> queries_;
  OnlineSoftmax<Element> softmax_;
};

/// Fills a summer's panels of the stages, three uses of the ring ahead of its products. A block's last use
/// is a stage of Q for no item, which stays empty.
template <class Traits, int kBegin, int kEnd>
class Loader {
 public:
  __device__ Loader(const MlaParams& params, SharedPlan<Traits>& shared) : params_(params), shared_(shared) {}

  __device__ bool is_done() const { return slot_ == kDone; }

  __device__ void fill(u32 use) {
    // Both summers read the panel of P.
    constexpr int kOwnEnd = smaller(kEnd, Traits::kValuePanels);
    fill_panels<kBegin, kOwnEnd>(use);
    if constexpr (kOwnEnd < kEnd) {
      shared_.ring.wait_free(use);
      fill_panels<kOwnEnd, kEnd>(use);
    }
    arrive_after_gathers(shared_.ring.filled(use));
    advance();
  }

 private:
  static constexpr int kQueriesSlot = -kMlaKeys;
  static constexpr int kDone = -1;

  template <int kFirst, int kLast>
  __device__ void fill_panels(u32 use) {
    if constexpr (kFirst < kLast) {
      auto& stage = shared_.stages[shared_.ring.stage(use)];
      Barrier& filled = shared_.ring.filled(use);
      if (slot_ != kQueriesSlot) {
        keys_.load<Traits, kFirst, kLast>(stage, filled, params_, used_.list == nullptr);
      } else if (warp_index() % 4 == 0 && shared_.tickets[turn_] >= 0) {
        const Item item(params_, shared_.tickets[turn_]);
        auto& panels =
            reinterpret_cast<Tile<kMlaHeads, (kLast - kFirst) * kPanelColumns>&>(panel_of(stage, kFirst));
        if (elect_one()) {
          filled.expect(panels.kBytes);
          load_tile<Reads::kOne>(panels, filled, params_.q, 0, item.query, item.first_head,
                                 kFirst * kPanelColumns);
        }
        __syncwarp();
      }
    }
  }

  __device__ void advance() {
    if (slot_ == kQueriesSlot) {
      const int number = shared_.tickets[turn_];
      if (number < 0) {
        slot_ = kDone;
        return;
      }
      const bool is_drawer = kBegin == 0 && thread_index_anew() == kWarpgroupThreads;
      const int ticket = Tickets::draw(params_, is_drawer);
      used_ = read_used_keys(params_.used[Item(params_, number).query]);
      if (is_drawer) shared_.tickets.post(params_, turn_ + 1, ticket);
      __syncwarp();
    }
    slot_ += kMlaKeys;
    if (slot_ > 0 && slot_ >= used_.count) {
      slot_ = kQueriesSlot;
      shared_.tickets.receive(++turn_);
      return;
    }
    keys_ = WarpKeys(used_, slot_);
    if (kBegin == 0 && slot_ == larger(count_tiles(used_.count) - 3, 0) * kMlaKeys) prefetch_next_queries();
  }

  __device__ void prefetch_next_queries() const {
    if (warp_index() % 4 != 0 || shared_.tickets[turn_ + 1] < 0) return;
    const Item next(params_, shared_.tickets[turn_ + 1]);
    if (elect_one()) prefetch_tile<Traits::kKeyDim>(params_.q, 0, next.query, next.first_head);
    __syncwarp();
  }

  const MlaParams& params_;
  SharedPlan<Traits>& shared_;
  u32 turn_ = 0;
  int slot_ = kQueriesSlot;
  UsedKeys used_ = {};
  WarpKeys keys_ = {};
};

/// With an odd number of panels of values, the second summer also sums the panel of P, and drops the result.
template <class Traits, int kIndex, bool kRecords = false>
class Summer {
 public:
  __device__ Summer(const MlaForwardParams& params, SharedPlan<Traits>& shared)
      : params_(params.common), records_(params.records), shared_(shared), loader_(params.common, shared) {}

  __device__ void run() {
#pragma unroll 1
    for (u32 use = 0; use < kStages; ++use) loader_.fill(use);
    await_factors();
    refill();
    // The loader, being ahead, has received each ticket already.
    for (u32 turn = 0; shared_.tickets[turn] >= 0; ++turn) {
      out_.clear();
      const int query = Item(params_, shared_.tickets[turn]).query;
      // The stage after the tiles is that of the next item's Q.
      for (int left = count_tiles(uniform(params_.used[query].count)); left >= 0; --left) {
        const float2 factors = await_factors();
        if (__any_sync(kAllLanes, factors.x != 1.f || factors.y != 1.f))
          out_.scale_rows({factors.x, factors.y});
        if constexpr (kRecords) record(records_.of(shared_.tickets[turn])[left], factors, left > 0);
        if (left > 0) add_tile();
        if constexpr (kRecords) wait_stores_read();
        refill();
      }
      write_rows(Item(params_, shared_.tickets[turn]));
    }
  }

 private:
  using Element = typename Traits::Element;
  static constexpr int kPanels = ceil_div(Traits::kValuePanels, 2);
  static constexpr int kFirstColumn = kIndex * kPanels * kPanelColumns;

  __device__ float2 await_factors() {
    const u32 stage = shared_.ring.stage(use_);
    shared_.weighed[stage].wait(use_ / kStages);
    return shared_.factors[stage][quad_index()];
  }

  __device__ void record(MlaRecord& to, float2 factors, bool has_tile) const {
    if (lane_index() % 4 == 0) *reinterpret_cast<float2*>(to.factors[anew(quad_index())]) = factors;
    if (has_tile && warp_index() % 4 == 0 && elect_one()) {
      stream_bytes(to.weights, &shared_.weights(use_), sizeof(to.weights));
      commit_stores();
    }
    __syncwarp();
  }

  __device__ void add_tile() {
    const auto values = shared_.stages[shared_.ring.stage(use_)].columns(kIndex * kPanels);
    start_product<Element, kMlaKeys>(out_, shared_.weights(use_).rows(), values, Sum::kAdd);
    wait_products<0>(out_);
  }

  __device__ void refill() {
    if (!loader_.is_done()) {
      shared_.ring.release(use_);
      named_sync(2 + kIndex, kWarpgroupThreads);
      loader_.fill(use_ + kStages);
    }
    ++use_;
  }

  __device__ void write_rows(const Item& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = item.first_head + fragment_row() + 8 * half;
      u16* row = head < params_.heads ? params_.out.row(item.query, head) + kFirstColumn : nullptr;
      store_row<Element>(out_, half, 1.f, false, row, Traits::kValueDim - kFirstColumn);
    }
  }

  const MlaParams& params_;
  const MlaRecords& records_;
  SharedPlan<Traits>& shared_;
  Loader<Traits, kIndex * kPanels, kIndex == 0 ? kPanels : Traits::kKeyPanels> loader_;
  u32 use_ = 0;
  Accumulator<kPanels * kPanelColumns> out_;
};

}  // namespace mla_forward_roles

template <class Traits, bool kMaxLogits, bool kRecords>
__global__ __launch_bounds__(kMlaThreads, 1) void mla_forward(const __grid_constant__ MlaForwardParams all) {
  using namespace mla_forward_roles;
  const MlaParams& params = all.common;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (params.is_wanted && __ldg(params.is_wanted) == 0) return;
  if (threadIdx.x == 0) {
    shared.ring.init(2 * kWarpgroupThreads, 8);
    for (Barrier& barrier : shared.weighed) barrier.init(4);
    shared.tickets.init();
    shared.tickets.post(params, 0, Tickets::draw(params, true));
    fence_shared_for_async();
  }
  __syncthreads();
  if (shared.tickets[0] < 0) return;  // It had to wait for an SM, and the others have done the work.

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    grow_registers<kScorerRegisters>();
    Scorer<Traits, kMaxLogits>(all, shared).run();
  } else if (warpgroup == 1) {
    shrink_registers<kSummerRegisters>();
    Summer<Traits, 0>(all, shared).run();
  } else {
    shrink_registers<kSummerRegisters>();
    Summer<Traits, 1, kRecords>(all, shared).run();
  }
}

}  // namespace foveal::hopper
