// The flash attention forward.
//
// A block stays resident and draws work items. An item is one head of a few *parts* of 64 queries, and a
// compute warpgroup takes one part at a time.
//
// In each step a compute warpgroup starts S = Q Kᵀ for one tile of keys and O += P V for the tile before,
// and takes the softmax of S while the second product runs. One warpgroup's softmax also runs under
// another's products; they fall into that rhythm without barriers. The steps run on across
// parts: the first S of a part starts beside the last P V of the part before.
//
// Three warpgroups span more queries than a tile has keys, so each passes over the tiles that it does not
// see. The parts are dealt to them in rotation, which evens out their work. If all of an item's tiles fit in
// the rings at once, it may have more than three parts.
//
// Two blocks may form a pair, whose items have two parts for each. They load each tile of K and V together.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "flash/hopper/forward_loaders.cuh"

namespace foveal::hopper {

namespace forward {

/// One compute warpgroup. A long score function would keep its steps from being inlined, and a call
/// serialises the `wgmma`s.
template <class Traits>
class Attender {
 public:
  __device__ Attender(const FlashForwardParams& params, SharedPlan<Traits>& shared, int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup), part_(Traits::first_part() + warpgroup) {}

  __device__ __forceinline__ void run() {
    if constexpr (Traits::kSkipsTiles) {
      while (!uniform(shared_.work.receive(item_).is_stop())) {
        if (has_part()) {
          run_parts();
        } else {
          skip_item();
        }
        __syncwarp();  // Without it, ptxas takes the loop for divergent and uses no uniform registers.
      }
    } else if (!shared_.work.receive(0).is_stop()) {
      run_parts();
    }
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kKeys>;

  /// A part's last tile is narrowed to the keys that it sees, in steps of so many.
  static constexpr int kNarrowing = 32;
  static constexpr int kWidestNarrow = Traits::kNarrowsTiles ? Traits::kKeys - kNarrowing : 0;
  /// Other scores may grow from tile to tile, as ALiBi's do, and would seldom pass the screen.
  static constexpr bool kScreens = Traits::Score::kIsPlain;

  /// A part whose tiles have all been weighed.
  struct Ending {
    u32 item;
    int part;
    u32 last_use;
    bool releases;
    u32 tiles_after;  // to skip
    float factors[2];
  };

  /// Runs the pipeline from empty until it has to drain.
  __device__ __forceinline__ void run_parts() {
    softmax_ = {};
    begin_part();
    Scores scores;
    start_scores(scores);
    draw();
    wait_products<0>(scores);
    weigh</*kIsFirst=*/true>(scores, [](bool) {});
    out_.clear();

    Ending ending;
    for (;;) {
      while (key_ + kWidestNarrow < key_end_) step_within_part<Traits::kKeys>();
      if constexpr (Traits::kNarrowsTiles) {
        if (key_ < key_end_) step_narrowly<kNarrowing>(key_end_ - key_);
      }
      ending = leave_part();
      if (must_drain(ending)) break;
      step_into_part(ending);
    }

    start_values(ending.last_use);
    end_rows(ending);
    wait_products<0>(out_);
    if (ending.releases) release(shared_.v_ring, ending.last_use);
    skip_tiles(ending.tiles_after);
    write_rows(ending);
  }

  /// The keys left out would have had weights of 0, so the bits are those of a full step.
  template <int kWidth>
  __device__ __forceinline__ void step_narrowly(int keys) {
    if constexpr (kWidth < kWidestNarrow) {
      if (keys > kWidth) return step_narrowly<kWidth + kNarrowing>(keys);
    }
    step_within_part<kWidth>();
  }

  template <int kWidth>
  __device__ __forceinline__ void step_within_part() {
    Accumulator<kWidth> scores;
    start_scores(scores);
    start_values(use_ - 1);
    draw();
    wait_products<1>(scores);
    weigh</*kIsFirst=*/false>(scores, [&](bool must_correct) {
      wait_products<0>(out_, weights_);
      if (releases()) release(shared_.v_ring, use_ - 2);
      if (must_correct) out_.scale_rows(corrections_);
    });
  }

  __device__ __forceinline__ void step_into_part(Ending& ending) {
    skip_tiles(ending.tiles_after);
    begin_part();
    Scores scores;
    start_scores(scores);
    start_values(ending.last_use);
    end_rows(ending);
    softmax_ = {};
    draw();
    wait_products<1>(scores);
    weigh</*kIsFirst=*/true>(scores, [&](bool) {
      wait_products<0>(out_, weights_);
      if (ending.releases) release(shared_.v_ring, ending.last_use);
    });
    write_rows(ending);
    out_.clear();
  }

  __device__ bool has_part() const { return part_ < uniform(work().part_count); }

  /// Whether this is the warpgroup's last part of the item, and so gives its tiles back.
  __device__ bool releases() const { return !Traits::kSkipsTiles || is_last_part_; }

  __device__ void release(Ring<Traits::kStages>& ring, u32 use) {
    ring.release(use);
    if (Traits::is_paired()) Peer(cluster_rank() ^ 1).arrive_as_warp(ring.released(use));
  }

  /// Moves on to the warpgroup's next part, which may lie beyond the next item.
  __device__ Ending leave_part() {
    Ending ending = {item_, part_, use_ - 1, releases(), 0};
    if constexpr (Traits::kSkipsTiles) {
      ++turn_;
      part_ += Traits::kWarpgroups;
      if (!is_last_part_) {
        use_ = first_use_;
        return ending;
      }
      ending.tiles_after = uniform(work().parts[ending.part].tiles_after);
      part_ -= uniform(work().part_count);
    }
    ++item_;
    return ending;
  }

  /// Whether the pipeline cannot run on into the current part. The tile of V that it holds must not be among
  /// those that it skips, nor keep them from being loaded, and an item is sent only once all earlier keys
  /// are.
  __device__ bool must_drain(const Ending& ending) const {
    if constexpr (Traits::kSkipsTiles) {
      if (!ending.releases) return uniform(work().parts[part_].tiles_before) > 0;
      if (ending.tiles_after >= Traits::kStages || uniform(shared_.work.receive(item_).is_stop()))
        return true;
      return !has_part() || ending.tiles_after + uniform(work().parts[part_].tiles_before) >= Traits::kStages;
    } else {
      return shared_.work.receive(item_).is_stop();
    }
  }

  __device__ void skip_tiles(u32 count) {
#pragma unroll 1
    for (const u32 end = use_ + count; use_ != end; ++use_) {
      shared_.k_ring.wait_filled(use_);
      shared_.k_ring.release(use_);
      shared_.v_ring.wait_filled(use_);
      shared_.v_ring.release(use_);
    }
  }

  __device__ void skip_item() {
    skip_tiles(uniform(work().tiles()));
    part_ -= uniform(work().part_count);
    shared_.work.release(item_++);
  }

  __device__ void begin_part() {
    if constexpr (Traits::kSkipsTiles) {
      const Part part = work().parts[part_];
      is_last_part_ = part_ + Traits::kWarpgroups >= uniform(work().part_count);
      set_keys(part.keys, part.full);
      first_use_ = use_;
      if (is_last_part_) {
        skip_tiles(uniform(part.tiles_before));
      } else {
        use_ += uniform(part.tiles_before);
      }
    } else {
      set_keys({walk().key_begin, walk().key_end}, work().full_keys(params_.band, first_row()));
    }
    find_bits();
    query_ring().wait_filled(turn());
    if constexpr (Traits::kQueriesInRegisters) query_tile().read(queries_, 0);
    shared_.k_ring.wait_filled(use_);
  }

  __device__ void set_keys(KeyRange keys, KeyRange full) {
    key_ = uniform(keys.begin);
    key_end_ = uniform(keys.end);
    full_begin_ = uniform(full.begin);
    full_end_ = uniform(full.end);
  }

  __device__ void start_scores(auto& scores) {
    bits_.read(params_, shared_.work[item_], key_, part_, fragment_row());
    const auto keys = shared_.k[shared_.k_ring.stage(use_)].rows();
    if constexpr (Traits::kQueriesInRegisters) {
      start_product<Element, Traits::kHeadDim>(scores, queries_, keys, Sum::kReplace);
    } else {
      start_product<Element, Traits::kHeadDim>(scores, query_tile().rows(), keys, Sum::kReplace);
    }
  }

  /// Starts the product of the last tile weighed.
  __device__ void start_values(u32 use) {
    shared_.v_ring.wait_filled(use);
    const auto values = shared_.v[shared_.v_ring.stage(use)].columns();
    start_product<Element, Traits::kKeys>(out_, weights_, values, Sum::kAdd);
  }

  /// Finds dropout's pattern while the GEMM for S runs.
  __device__ __forceinline__ void draw() {
    if constexpr (Traits::Score::kDrops)
      kept_ = shared_.work[item_].kept_weights(params_, own_row(), bits_.key(key_));
  }

  /// Turns a tile's scores into `weights_` and moves on to the next. `end_values(must_correct)` waits for the
  /// product that still reads the old ones.
  template <bool kIsFirst>
  __device__ __forceinline__ void weigh(auto& scores, auto end_values) {
    if (releases()) release(shared_.k_ring, use_);
    if (Traits::kQueriesInRegisters ? kIsFirst : walk().after(key_) >= key_end_) query_ring().release(turn());
    if constexpr (!Traits::Score::kIsPlain) shape(scores);
    mask(scores);
    ++use_;
    key_ = walk().after(key_);
    find_bits();
    const float scale = params_.scales.outer;
    const auto step = softmax_.template follow<(kScreens && !kIsFirst)>(scores, scale, corrections_);
    if constexpr (Traits::kRoundsEarly) {
      end_values(step.moves);
      softmax_.exponentiate(scores, scale, step);
      round_weights(scores);
      pin(weights_);
      await_keys();
    } else {
      softmax_.exponentiate(scores, scale, step);
      pin(scores);
      await_keys();  // It also keeps ptxas from hoisting the wait for P V above the exponentials.
      end_values(step.moves);
      round_weights(scores);
    }
  }

  __device__ void await_keys() {
    if (key_ < key_end_) shared_.k_ring.wait_filled(use_);
  }

  __device__ __forceinline__ void shape(auto& scores) {
    const PairSites sites = shared_.work[item_].sites(params_, own_row(), bits_.key(key_));
    if constexpr (Traits::Score::kStagesBias) {
      Fragment<Traits::kKeys> bias;
      shared_.bias_ring.wait_filled(use_);
      shared_.bias[shared_.bias_ring.stage(use_)].read(bias, first_row());
      shape_scores<typename Traits::Score>(scores, params_.scales, with_bias(sites, bias));
      fence_shared_for_async();  // The release must not overtake the reads.
      shared_.bias_ring.release(use_);
    } else {
      shape_scores<typename Traits::Score>(scores, params_.scales, sites);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void round_weights(const Accumulator<kWidth>& scores) {
    const Fragment<kWidth> rounded = to_fragment<Element>(scores);
#pragma unroll
    for (int i = 0; i < weights_.kSize; ++i) weights_.pairs[i] = i < rounded.kSize ? rounded.pairs[i] : 0;
    if constexpr (Traits::Score::kDrops) kept_.apply(weights_);
  }

  __device__ void find_bits() { bits_.find(walk(), key_, first_row()); }

  template <int kWidth>
  __device__ void mask(Accumulator<kWidth>& scores) const {
    const Work<Traits>& work = shared_.work[item_];
    bits_.mask(scores);
    const int key = bits_.key(key_);
    if constexpr (kWidth > kNarrowing && kWidth < Traits::kKeys) {
      // The end of a sequence cuts only the last columns of a narrowed tile.
      constexpr int kWhole = kWidth - kNarrowing;
      if (key >= full_begin_ && key + kWhole <= full_end_)
        return work.walk.template hide<kWhole>(scores, params_.band, own_row(), key);
    }
    if (key < full_begin_ || key + kWidth > full_end_) work.walk.hide(scores, params_.band, own_row(), key);
  }

  /// Writes the LSE, and finds the factors.
  __device__ void end_rows(Ending& ending) const {
    shared_.work[ending.item].end_rows(softmax_, params_, own_row(ending.part), ending.factors);
  }

  __device__ void write_rows(const Ending& ending) {
    const Work<Traits>& work = shared_.work[ending.item];
    if constexpr (Traits::kStagesOut) {
      const u32 warp = thread_index_anew() / 32;
      store_rows<Element>(out_, ending.factors, shared_.out[warp - 4], work.out, params_.out.token_stride,
                          ending.part * kWarpgroupRows + warp % 4 * 16, work.rows, params_.value_dim);
    } else {
      work.write_rows(params_, out_, own_row(ending.part), ending.factors);
    }
    if (ending.releases) shared_.work.release(ending.item);
  }

  __device__ const Work<Traits>& work() const { return shared_.work[item_]; }
  __device__ const auto& walk() const { return work().walk; }
  __device__ u32 turn() const { return Traits::kSkipsTiles ? turn_ : item_; }
  __device__ auto& query_ring() const { return shared_.q_rings[warpgroup_]; }
  __device__ const auto& query_tile() const { return shared_.q[warpgroup_][query_ring().stage(turn())]; }
  static __device__ int own_row(int part) {
    return part * kWarpgroupRows + fragment_row(thread_index_anew());
  }
  __device__ int own_row() const { return own_row(part_); }
  __device__ int first_row() const { return part_ * kWarpgroupRows; }

  const FlashForwardParams& params_;
  SharedPlan<Traits>& shared_;
  const int warpgroup_;

  u32 item_ = 0;
  int part_;      // of that item
  u32 turn_ = 0;  // the parts that this warpgroup has had
  bool is_last_part_;
  u32 first_use_;  // of the item
  u32 use_ = 0;    // of the rings, by the next tile
  int key_;        // the walk's step for the next tile
  int key_end_;
  int full_begin_;  // all of the warpgroup's rows see the keys in this range
  int full_end_;

  Fragment<Traits::kHeadDim> queries_;
  Fragment<Traits::kKeys> weights_;
  Accumulator<Traits::kValueDim> out_;
  OnlineSoftmax<Element> softmax_;
  float corrections_[2];
  typename Work<Traits>::Kept kept_;
  typename Traits::Mask::template TileBits<Traits::kKeys> bits_;  // of the tile being scored
};

}  // namespace forward

template <class Element, class Score, class Mask, FlashForwardPlan kPlan>
__global__ __launch_bounds__(kPlan.threads(),
                             1) void flash_forward(const __grid_constant__ FlashForwardParams params) {
  using Traits = FlashForwardTraits<Element, Score, Mask, kPlan>;
  using namespace forward;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (threadIdx.x == 0) {
    constexpr int kComputeWarps = 4 * Traits::kWarpgroups;
    for (auto& ring : shared.q_rings) ring.init(1, 4);
    const int key_readers = kComputeWarps << Traits::is_paired();
    shared.k_ring.init(1, key_readers);
    shared.v_ring.init(1, key_readers);
    if (Traits::is_paired()) shared.tickets.init();
    if constexpr (Score::kStagesBias) shared.bias_ring.init(1, kComputeWarps);
    shared.work.init(kComputeWarps + 3, Traits::kDrawsBatches ? kMostItemParts : 1);
    shared.wants_work.init(1);
    fence_shared_for_async();
  }
  __syncthreads();
  if (Traits::is_paired()) sync_cluster();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<Traits::kProducerRegisters>();
    const int warp = warp_index();
    if constexpr (Traits::kDrawsBatches) {
      if (warp == 3) return draw_batches(params, shared);
    }
    if (!elect_one()) return;
    if (!Traits::kDrawsBatches && warp == 3) draw_work(params, shared);
    if (warp == 0) load_keys(params, shared);
    if (warp == 1) load_values(params, shared);
    if (warp == 2) load_queries(params, shared);
  } else {
    grow_registers<Traits::kComputeRegisters>();
    Attender<Traits>(params, shared, warpgroup - 1).run();
  }
}

}  // namespace foveal::hopper
