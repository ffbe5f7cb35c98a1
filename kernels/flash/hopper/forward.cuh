// The flash attention forward.
//
// A block stays resident and draws work items: one head of 64 queries for each of its compute warpgroups.
// One producer warp draws the items and posts them to the others, and three load Q, K and V.
// The one for K also loads the bias, if that is staged.
//
// In each step a compute warpgroup starts S = Q Kᵀ for one tile of keys and O += P V for the tile before,
// and takes the softmax of S while the second product runs. One warpgroup's softmax also runs under
// another's products; they fall into that rhythm without barriers. The steps run on across
// items: the first S of an item starts beside the last P V of the item before.
//
// Three warpgroups span more queries than a tile has keys, so each passes over the tiles that it does not
// see. They take the parts of the items in rotation, which evens out their work.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "flash/hopper/bounded_rows.cuh"
#include "flash/hopper/params.hpp"
#include "flash/queries.cuh"

namespace foveal::hopper {

template <class Element_, class Score_, class Mask_, FlashForwardPlan kPlan>
struct FlashForwardTraits {
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kHeadDim = kPlan.head_dim;
  static constexpr int kValueDim = kPlan.value_dim;
  static constexpr int kWarpgroups = kPlan.warpgroups;
  static constexpr int kKeys = kPlan.tile_keys;
  static constexpr int kStages = kPlan.stages;
  static constexpr int kQueryStages = kPlan.query_stages;
  static constexpr bool kQueriesInRegisters = kPlan.queries_in_registers;
  static constexpr bool kSkipsTiles = kPlan.skips_tiles;

  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr bool kDrawsBatches = kWarpgroups == 3;
  static constexpr int kComputeRegisters = kWarpgroups == 2 ? 240 : 160;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 24 : 32;
};

namespace forward {

/// The next items are drawn when so many tiles of K remain to be loaded.
inline constexpr int kLeadTiles = 3;

/// An empty range of keys ends the block.
template <class Traits>
struct Work : QueryTile<Traits> {
  RowCoordinates queries;
  RowCoordinates keys;  // of key 0
  /// For each 64 queries, if the warpgroups skip tiles. It is empty if they have nothing to write.
  KeyRange own_keys[Traits::kSkipsTiles ? Traits::kWarpgroups : 1];

  __device__ bool is_stop() const { return this->walk.key_end == 0; }
};

template <class Traits, bool = Traits::Score::kStagesBias>
struct BiasStages {};

template <class Traits>
struct BiasStages<Traits, true> {
  Tile<Traits::kQueries, Traits::kKeys> bias[Traits::kStages];
};

template <class Traits>
struct SharedPlan : BiasStages<Traits> {
  Tile<Traits::kQueries, Traits::kHeadDim> q[Traits::kQueryStages];
  Tile<Traits::kKeys, Traits::kHeadDim> k[Traits::kStages];
  Tile<Traits::kKeys, Traits::kValueDim> v[Traits::kStages];
  Ring<Traits::kQueryStages> q_ring;
  Ring<Traits::kStages> k_ring;
  Ring<Traits::kStages> v_ring;
  Mailbox<Work<Traits>, 2 * kLargestBatch> work;
  Barrier wants_work;  // a phase for each batch of items
  Ring<Traits::kStages> bias_ring;
};

template <class Traits>
__device__ void describe_work(const FlashForwardParams& params, u32 ticket, Work<Traits>& work) {
  const Sequences& all = params.sequences;
  const Placement placement =
      place<Side::kQueries, Traits::kQueries, Traits::Score::kStagesBias>(all, params.schedule, ticket);
  const auto& [sequence, head, rank, tiles] = placement;
  if (tiles == 0) {
    work.walk.key_end = 0;
    return;
  }
  const int row = work.describe(params, placement);
  work.queries = locate_row(all.packed, sequence.batch, sequence.queries, head, row);
  work.keys = locate_row(all.packed, sequence.batch, sequence.keys, head / params.heads_per_kv, 0);
  if constexpr (Traits::kSkipsTiles) {
#pragma unroll 1
    for (int part = 0; part < Traits::kWarpgroups; ++part) {
      const int first = part * kWarpgroupRows;
      const int end = smaller(first + kWarpgroupRows, work.real_rows);
      work.own_keys[part] = first < work.rows ? work.walk.part(params.band, first, end) : KeyRange{};
    }
  }
}

/// Loads the tile of K or V that begins at `key`.
template <class Traits, class Buffer>
__device__ void load_key_tile(const TensorMap& map, RowCoordinates keys, int key, Buffer* tiles,
                              Ring<Traits::kStages>& ring, u32 use) {
  load_rows(tiles[ring.stage(use)], ring.acquire(use, Buffer::kBytes), map,
            {keys.outer, keys.head, keys.row + key});
}

/// To describe an item takes longer than to compute a short one of narrow heads. Those come in batches, and a
/// whole warp describes them, a lane each. Otherwise one thread calls this, which needs fewer registers.
template <class Traits>
__device__ void draw_work(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  constexpr bool kIsWarp = Traits::kDrawsBatches;
  const int batch = kIsWarp ? params.schedule.batch : 1;
  const int lane = kIsWarp ? lane_index() : 0;
  for (u32 round = 0;; ++round) {
    // Even the first ticket is drawn: a block that waits for a free SM must not hold back a long item.
    u32 ticket = round * gridDim.x + blockIdx.x;
    if (params.schedule.ticket && lane == 0) ticket = atomicAdd(params.schedule.ticket, batch);
    if constexpr (kIsWarp) ticket = uniform(ticket) + lane;
    bool is_stop = false;
    if (lane < batch) {
      const u32 item = round * batch + lane;
      Work<Traits>& work = shared.work.draft(item);
      describe_work<Traits>(params, ticket, work);
      is_stop = work.is_stop();
      shared.work.send(item);
    }
    if (kIsWarp ? __any_sync(kAllLanes, is_stop) : is_stop) return;
    shared.wants_work.wait(round);
  }
}

template <class Traits>
__device__ void load_keys(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.k);
  u32 use = 0;
  shared.work.for_each([&](u32 item, const Work<Traits>& work) {
    const RowCoordinates keys = work.keys;
    const int end = work.walk.key_end;
    bool must_ask = !Traits::kDrawsBatches || (item & (params.schedule.batch - 1)) == 0;
    for (int step = work.walk.key_begin; step < end; step = work.walk.after(step), ++use) {
      if (must_ask && end - step <= kLeadTiles * Traits::kKeys) {
        shared.wants_work.arrive();
        must_ask = false;
      }
      const int key = work.walk.key_at(step);
      load_key_tile<Traits>(params.k, keys, key, shared.k, shared.k_ring, use);
      if constexpr (Traits::Score::kStagesBias) {
        auto& tile = shared.bias[shared.bias_ring.stage(use)];
        load_rows(tile, shared.bias_ring.acquire(use, tile.kBytes), params.bias, work.queries, key);
      }
    }
  });
}

template <class Traits>
__device__ void load_values(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.v);
  u32 use = 0;
  shared.work.for_each([&](u32, const Work<Traits>& work) {
    const RowCoordinates keys = work.keys;
    const int end = work.walk.key_end;
    for (int step = work.walk.key_begin; step < end; step = work.walk.after(step), ++use)
      load_key_tile<Traits>(params.v, keys, work.walk.key_at(step), shared.v, shared.v_ring, use);
  });
}

template <class Traits>
__device__ void load_queries(const FlashForwardParams& params, SharedPlan<Traits>& shared) {
  prefetch_descriptor(params.q);
  shared.work.for_each([&](u32 item, const Work<Traits>& work) {
    const RowCoordinates at = work.queries;
    if constexpr (!Traits::kQueriesInRegisters) {
      prefetch_rows<Traits::kHeadDim>(params.q, at);
    }
    auto& tile = shared.q[shared.q_ring.stage(item)];
    load_rows(tile, shared.q_ring.acquire(item, tile.kBytes), params.q, at);
  });
}

/// One compute warpgroup. A long score function would keep its steps from being inlined, and a call
/// serialises the `wgmma`s.
template <class Traits>
class Attender {
 public:
  __device__ Attender(const FlashForwardParams& params, SharedPlan<Traits>& shared, int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    if constexpr (Traits::kSkipsTiles) {
      while (!uniform(shared_.work.receive(item_).is_stop())) {
        if (has_rows()) {
          run_items();
        } else {
          skip_item();
        }
        __syncwarp();  // Without it, ptxas takes the loop for divergent and uses no uniform registers.
      }
    } else if (!shared_.work.receive(0).is_stop()) {
      run_items();
    }
  }

 private:
  using Element = typename Traits::Element;
  using Scores = Accumulator<Traits::kKeys>;

  struct Ending {
    float factor[2];
  };

  /// Runs the pipeline from empty until it has to drain.
  __device__ __forceinline__ void run_items() {
    softmax_ = {};
    skip_tiles(tiles_before());
    begin_item();
    Scores scores;
    start_scores(scores);
    draw();
    wait_products<0>(scores);
    weigh(scores, true);
    round_weights(scores);
    out_.clear();

    for (;;) {
      while (key_ < key_end_) step_within_item();
      ++item_;
      if (must_drain()) break;
      step_into_item();
    }

    start_values(use_ - 1);
    const Ending ending = end_rows();
    wait_products<0>(out_);
    if constexpr (Traits::kSkipsTiles) shared_.v_ring.release(use_ - 1);
    skip_tiles(tiles_after());
    write_rows(ending);
  }

  __device__ __forceinline__ void step_within_item() {
    Scores scores;
    start_scores(scores);
    start_values(use_ - 1);
    draw();
    wait_products<1>(scores);
    const bool must_correct = weigh(scores, false);
    wait_products<0>(out_);
    shared_.v_ring.release(use_ - 2);
    if (must_correct) out_.scale_rows(corrections_);
    round_weights(scores);
  }

  __device__ __forceinline__ void step_into_item() {
    const u32 last_use = use_ - 1;
    skip_tiles(tiles_after() + tiles_before());
    begin_item();
    Scores scores;
    start_scores(scores);
    start_values(last_use);
    const Ending ending = end_rows();
    softmax_ = {};
    draw();
    wait_products<1>(scores);
    weigh(scores, true);
    wait_products<0>(out_);
    shared_.v_ring.release(last_use);
    round_weights(scores);
    write_rows(ending);
    out_.clear();
  }

  __device__ const KeyRange& own_keys(u32 item) const { return shared_.work[item].own_keys[part(item)]; }
  __device__ bool has_rows() const { return uniform(own_keys(item_).end) > 0; }

  /// The tiles to skip at the start of the current item, and at the end of the one before.
  __device__ u32 tiles_before() const {
    if constexpr (!Traits::kSkipsTiles) return 0;
    return static_cast<u32>(uniform(own_keys(item_).begin - walk().key_begin)) / Traits::kKeys;
  }
  __device__ u32 tiles_after() const {
    if constexpr (!Traits::kSkipsTiles) return 0;
    return ceil_div<u32>(uniform(shared_.work[item_ - 1].walk.key_end), Traits::kKeys) -
           static_cast<u32>(key_) / Traits::kKeys;
  }

  /// Whether the pipeline cannot run on into the current item. The tile of V that it holds must not keep
  /// those that it skips from being loaded, and the item is sent only once all earlier keys are.
  __device__ bool must_drain() const {
    if constexpr (!Traits::kSkipsTiles) return shared_.work.receive(item_).is_stop();
    if (tiles_after() >= Traits::kStages || uniform(shared_.work.receive(item_).is_stop())) return true;
    return !has_rows() || tiles_after() + tiles_before() >= Traits::kStages;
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
    shared_.q_ring.wait_filled(item_);
    shared_.q_ring.release(item_);
    skip_tiles(ceil_div<u32>(uniform(walk().key_end - walk().key_begin), Traits::kKeys));
    shared_.work.release(item_++);
  }

  __device__ void begin_item() {
    const Work<Traits>& work = shared_.work[item_];
    key_ = uniform(Traits::kSkipsTiles ? own_keys(item_).begin : work.walk.key_begin);
    key_end_ = uniform(Traits::kSkipsTiles ? own_keys(item_).end : work.walk.key_end);
    full_begin_ = uniform(work.walk.full_begin(params_.band, first_row() + kWarpgroupRows - 1));
    full_end_ = uniform(work.walk.full_end(params_.band, first_row()));
    find_bits();
    shared_.q_ring.wait_filled(item_);
    if constexpr (Traits::kQueriesInRegisters) {
      query_tile().read(queries_, first_row());
    }
    shared_.k_ring.wait_filled(use_);
  }

  __device__ void start_scores(Scores& scores) {
    bits_.read(params_, shared_.work[item_], key_, part(item_), fragment_row());
    const auto keys = shared_.k[shared_.k_ring.stage(use_)].rows();
    if constexpr (Traits::kQueriesInRegisters) {
      start_product<Element, Traits::kHeadDim>(scores, queries_, keys, Sum::kReplace);
    } else {
      start_product<Element, Traits::kHeadDim>(scores, query_tile().rows(first_row()), keys, Sum::kReplace);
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

  /// Turns a tile's scores into weights and moves on to the next. Returns whether `out_` needs correcting.
  __device__ __forceinline__ bool weigh(Scores& scores, bool is_first) {
    shared_.k_ring.release(use_);
    if (Traits::kQueriesInRegisters ? is_first : walk().after(key_) >= key_end_)
      shared_.q_ring.release(item_);
    if constexpr (!Traits::Score::kIsPlain) shape(scores);
    mask(scores);
    ++use_;
    key_ = walk().after(key_);
    find_bits();
    const bool must_correct = softmax_.advance(scores, params_.scales.outer, corrections_);
    // This wait also keeps ptxas from hoisting the wait for P V above the exponentials.
    pin(scores);
    if (key_ < key_end_) shared_.k_ring.wait_filled(use_);
    return must_correct;
  }

  __device__ __forceinline__ void shape(Scores& scores) {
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

  __device__ __forceinline__ void round_weights(const Scores& scores) {
    weights_ = to_fragment<Element>(scores);
    if constexpr (Traits::Score::kDrops) kept_.apply(weights_);
  }

  __device__ void find_bits() { bits_.find(walk(), key_, first_row()); }

  __device__ void mask(Scores& scores) const {
    const Work<Traits>& work = shared_.work[item_];
    bits_.mask(scores);
    if (bits_.key(key_) < full_begin_ || bits_.key(key_) + Traits::kKeys > full_end_)
      work.walk.hide(scores, params_.band, own_row(), bits_.key(key_));
  }

  /// Writes the LSE of the item before the current one.
  __device__ Ending end_rows() const {
    Ending ending;
    shared_.work[item_ - 1].end_rows(softmax_, params_, own_row(item_ - 1), ending.factor);
    return ending;
  }

  /// Writes the output of the item before the current one.
  __device__ void write_rows(const Ending& ending) {
    shared_.work[item_ - 1].write_rows(params_, out_, own_row(item_ - 1), ending.factor);
    shared_.work.release(item_ - 1);
  }

  __device__ const auto& walk() const { return shared_.work[item_].walk; }
  __device__ const auto& query_tile() const { return shared_.q[shared_.q_ring.stage(item_)]; }
  /// Which 64 of an item's queries are this warpgroup's.
  __device__ int part(u32 item) const {
    return Traits::kSkipsTiles ? (warpgroup_ + item) % Traits::kWarpgroups : warpgroup_;
  }
  __device__ int own_row(u32 item) const {
    return part(item) * kWarpgroupRows + fragment_row(thread_index_anew());
  }
  __device__ int own_row() const { return own_row(item_); }
  __device__ int first_row() const { return part(item_) * kWarpgroupRows; }

  const FlashForwardParams& params_;
  SharedPlan<Traits>& shared_;
  const int warpgroup_;

  u32 item_ = 0;
  u32 use_ = 0;  // the tiles weighed so far, in all items
  int key_;      // the walk's step for the next tile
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
    shared.q_ring.init(1, kComputeWarps);
    shared.k_ring.init(1, kComputeWarps);
    shared.v_ring.init(1, kComputeWarps);
    if constexpr (Score::kStagesBias) shared.bias_ring.init(1, kComputeWarps);
    shared.work.init(kComputeWarps + 3);
    shared.wants_work.init(1);
    fence_shared_for_async();
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<Traits::kProducerRegisters>();
    const int warp = warp_index();
    if (Traits::kDrawsBatches && warp == 3) return draw_work(params, shared);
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
