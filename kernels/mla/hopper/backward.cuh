// The latent attention backward; docs/internals/mla-kernels.md explains its schedule.
//
// A block takes one work item. Q and dO stay in shared memory, beside one tile of keys. The scorer makes P
// and then dS. It and the summer then each add to their parts of dQ, and load those parts of the next keys.
// The scatterer, a tile behind, makes dKV and adds it to the table.
#pragma once

#include "mla/hopper/backward_dkv.cuh"
#include "mla/hopper/backward_item.cuh"

namespace foveal::hopper {

namespace mla_backward_roles {

/// In a pair of blocks, the scatterer makes two strips at once. Otherwise it can spare registers, which the
/// scorer needs for a ninth panel of dQ.
template <class Traits, bool kPaired>
inline constexpr int kScattererRegisters = kPaired || Traits::kKeyPanels < 9 ? 120 : 104;
inline constexpr int kSummerRegisters = 160;
template <class Traits, bool kPaired>
inline constexpr int kScorerRegisters = 3 * 168 - kSummerRegisters - kScattererRegisters<Traits, kPaired>;

/// The scorer or the summer. Each owns every other part of dQ.
template <class Traits, class Item, bool kIsScorer>
class QueryWarpgroup {
 public:
  __device__ QueryWarpgroup(const MlaBackwardParams& params, SharedPlan<Traits>& shared, const Item& item)
      : params_(params), shared_(shared), item_(item), used_(item.used()) {}

  __device__ void run(const WarpKeys& keys) {
    if (used_.count > 0) {
      for_own_parts([&](auto part) { load_keys(part, keys); });
      if constexpr (kIsScorer) keys.write(shared_.warp_keys(0));
    }
    if constexpr (kIsScorer) {
      read_rows(0);
      shared_.q_filled.wait(0);
      shared_.dout_filled.wait(0);
    } else {
      find_delta();
      if (used_.count > 0) named_arrive(kDeltasWritten, kTwoWarpgroups);
    }
    for_own_parts([&](auto part) { dq(part).clear(); });

    for (u32 tile = 0; static_cast<int>(tile * kMlaKeys) < used_.count; ++tile) {
      if constexpr (kIsScorer) {
        make_weights(tile);
        make_gradients(tile);
        read_rows(tile + 1);
      } else {
        shared_.pacer.begin_tile(params_.pacing, tile);
      }
      // The summer is here long before the scorer, and brings the indices into L1 for it.
      const WarpKeys next_keys(used_, (tile + 1) * kMlaKeys, thread_index_anew());
      named_meet(kGradientsWritten, kTwoWarpgroups);
      add_to_dq(next_keys, static_cast<int>((tile + 1) * kMlaKeys) < used_.count);
      if constexpr (kIsScorer) next_keys.write(shared_.warp_keys(tile + 1));
    }
    for_own_parts([&](auto part) { write_dq(part); });
  }

 private:
  using Element = typename Traits::Element;
  static constexpr int kParts = SharedPlan<Traits>::kParts;
  static constexpr int kPartColumns = kPartPanels * kPanelColumns;

  template <int kNumber>
  struct Part {
    static constexpr int kPart = kNumber;
    static constexpr int kBegin = kPart * kPartPanels;
    static constexpr int kEnd = smaller(kBegin + kPartPanels, Traits::kKeyPanels);
    using Sums = Accumulator<(kEnd - kBegin) * kPanelColumns>;
  };

  template <int kPart = 0, class Visitor>
  static __device__ void for_own_parts(Visitor visit) {
    if constexpr (kPart < kParts) {
      if constexpr ((kPart % 2 == 0) == kIsScorer) visit(Part<kPart>{});
      for_own_parts<kPart + 1>(visit);
    }
  }

  template <class OwnPart>
  __device__ auto& dq(OwnPart) {
    return reinterpret_cast<typename OwnPart::Sums&>(dq_[OwnPart::kPart]);
  }

  template <class OwnPart>
  __device__ void load_keys(OwnPart, const WarpKeys& keys) {
    Barrier& filled = shared_.kv_filled[OwnPart::kPart];
    keys.load<Traits, OwnPart::kBegin, OwnPart::kEnd>(anew(shared_.kv), filled, params_.forward,
                                                      used_.list == nullptr, thread_index_anew());
    arrive_after_gathers(filled);
  }

  /// Finds dO·O - dLSE, and the rows' shares of dsink.
  __device__ void find_delta() {
    const MlaParams& forward = params_.forward;
    float deltas[2];
    item_.find_deltas(deltas, shared_.scales().upstream, [&] {
      shared_.dout_filled.wait(0);
      return &shared_.dout;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shared_.deltas[quad_index()][half] = deltas[half];
      if (params_.dsink && item_.is_real(half) && lane_index() % 4 == 0) {
        const int head = item_.head(half);
        const float share =
            used_.count > 0 ? sink_share(forward.sink[head], forward.lse[item_.row_index(half)]) : 1.f;
        params_.dsink[head * params_.dsink_stride + item_.query(half)] =
            -share * deltas[half] * power_of_two(1 - exponent_above(shared_.scales().upstream));
      }
    }
    __syncwarp();
  }

  /// The LSE is read again for each tile, since dS needs its registers.
  __device__ void read_rows(u32 tile) {
    for (int half = 0; half < 2; ++half) lse_[half] = item_.read_lse(half, thread_index_anew());
    viewers_ = item_.read_viewers(tile);
  }

  /// Starts S with each part of the keys as soon as it is there.
  template <int kPart = 0>
  __device__ void start_scores(Accumulator<kMlaKeys>& scores, u32 tile) {
    constexpr int kDepthLeft = round_up(Traits::kKeyDim, 16) - kPart * kPartColumns;
    if constexpr (kDepthLeft > 0) {
      shared_.kv_filled[kPart].wait(tile);
      fence_shared_for_async();
      start_product<Element, smaller(kDepthLeft, kPartColumns)>(
          scores, shared_.q.rows(0, kPart * kPartPanels), shared_.kv.rows(0, kPart * kPartPanels),
          kPart == 0 ? Sum::kReplace : Sum::kAdd);
      start_scores<kPart + 1>(scores, tile);
    }
  }

  /// P waits in the buffer for dP, which needs its registers.
  __device__ void make_weights(u32 tile) {
    Accumulator<kMlaKeys> scores;
    start_scores(scores, tile);
    wait_products<0>(scores);
    item_.weigh(scores, tile, viewers_, lse_, shared_.scales().lift);
    auto weights = to_fragment<Element>(scores);
    auto residues = Residues<Element, kMlaKeys>::of(scores);
    pin(weights);
    pin(residues.words);
    if (tile > 0) named_sync(kBufferFree, kMlaThreads);
    anew(shared_.buffer).write(weights, 0);
    shared_.residues[thread_index_anew()] = residues;
    named_arrive(kWeightsToScatter, kTwoWarpgroups);
  }

  /// They include the softmax's scale.
  __device__ void make_gradients(u32 tile) {
    Accumulator<kMlaKeys> gradients;
    // The offset is zero. It keeps the compiler from holding the descriptors of S in registers until here.
    const auto& values = (&shared_.kv)[tile >> 31];
    start_product<Element, round_up(Traits::kValueDim, 16)>(gradients, shared_.dout.rows(), values.rows(),
                                                            Sum::kReplace);
    wait_products<0>(gradients);
    if (tile == 0) named_sync(kDeltasWritten, kTwoWarpgroups);
    const u32 quad = thread_index_anew() / 4;
    const float deltas[2] = {shared_.deltas[quad][0], shared_.deltas[quad][1]};
#pragma unroll
    for (int i = 0; i < gradients.kSize; ++i) {
      gradients[i] = (gradients[i] - deltas[gradients.half_of(i)]) * params_.forward.scale;
    }
    pin(gradients);
    MlaPanel& buffer = anew(shared_.buffer);
    __syncwarp();
    const auto residues = shared_.residues[thread_index_anew()];
    Fragment<kMlaKeys> pairs;
#pragma unroll
    for (int step = 0; step < kMlaKeys / 16; ++step) {
      // This wait is long over. It ends a basic block, without which ptxas reads all of P at once, and
      // spills.
      if (step == 2) shared_.dout_filled.wait(0);
      Fragment<16> weights;
      buffer.read(weights, 0, 16 * step);
#pragma unroll
      for (int i = 4 * step; i < 4 * step + 4; ++i) {
        const float2 pair = residues.restore(weights.pairs[i % 4], i);
        pairs.pairs[i] = Element::pack(pair.x * gradients[2 * i], pair.y * gradients[2 * i + 1]);
        asm volatile("" : "+r"(pairs.pairs[i]));
      }
    }
    named_sync(kWeightsTaken, kTwoWarpgroups);
    buffer.write(pairs, 0);
    named_arrive(kGradientsToScatter, kTwoWarpgroups);
    fence_shared_for_async();
  }

  /// Each part of the keys is replaced as soon as its product has ended. The products go one at a time, so
  /// that the scatterer's short ones do not queue behind them all.
  __device__ void add_to_dq(const WarpKeys& next_keys, bool has_next) {
    for_own_parts([&](auto part) {
      start_product<Element, kMlaKeys>(dq(part), shared_.buffer.rows(), shared_.kv.columns(part.kBegin),
                                       Sum::kAdd);
      wait_products<0>(dq(part));
      if (!has_next) return;
      named_sync(kFirstOwnBarrier + kIsScorer, kWarpgroupThreads);
      load_keys(part, next_keys);
    });
    if (!kIsScorer && has_next) named_arrive(kBufferFree, kMlaThreads);
  }

  template <class OwnPart>
  __device__ void write_dq(OwnPart part) {
    constexpr int kColumn = OwnPart::kBegin * kPanelColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u16* row =
          item_.is_real(half) ? params_.dq.row(item_.query(half), item_.head(half)) + kColumn : nullptr;
      store_row<Element>(dq(part), half, shared_.scales().unit, false, row, Traits::kKeyDim - kColumn);
    }
  }

  const MlaBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const Item item_;
  const UsedKeys used_;
  u32 viewers_;
  float lse_[2];                          // of the thread's two heads
  Accumulator<kPartColumns> dq_[kParts];  // of which it uses its own
};

}  // namespace mla_backward_roles

/// With `kFixedPoint`, it adds to a table that `mla_convert_table` has prepared.
template <class Traits, MlaRows kRows, bool kFixedPoint>
__global__ __launch_bounds__(kMlaThreads,
                             1) void mla_backward(const __grid_constant__ MlaBackwardParams params) {
  using namespace mla_backward_roles;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (params.forward.is_wanted && __ldg(params.forward.is_wanted) == 0) return;
  using Item = BackwardItem<Traits, kRows == MlaRows::kGroups>;
  constexpr bool kPaired = kRows == MlaRows::kPairedHeads;

  // These reads come first, or they would queue behind Q and dO.
  const Item item(params, blockIdx.x);
  if (item.is_void()) return;
  const UsedKeys used = item.used();
  // The compiler cannot tell that this is threadIdx.x, and so keeps nothing from here in the roles'
  // registers.
  const u32 thread = __shfl_xor_sync(kAllLanes, threadIdx.x ^ 1, 1);
  const WarpKeys first_keys(used, 0, thread);

  if (thread == 0) {
    shared.q_filled.init(1);
    shared.dout_filled.init(1);
    for (Barrier& barrier : shared.kv_filled) barrier.init(kWarpgroupThreads);
    for (auto& barriers : shared.received) {
      for (Barrier& barrier : barriers) barrier.init(1);
    }
    fence_shared_for_async();
    shared.dout_filled.arrive_expecting(shared.dout.kBytes);
    item.load_rows(shared.dout, shared.dout_filled, params.dout);
    shared.q_filled.arrive_expecting(shared.q.kBytes);
    item.load_rows(shared.q, shared.q_filled, params.forward.q);
  }
  if (thread == kWarpgroupThreads) {
    if constexpr (kHasNarrowRange<typename Traits::Element>)
      shared.own_scales = params.scales[item.first_query()];
    shared.pacer.init(params.pacing, ceil_div(used.count, kMlaKeys));
  }
  __syncthreads();
  if constexpr (kPaired) sync_cluster();

  const int warpgroup = uniform(thread / kWarpgroupThreads);
  if (warpgroup == 0) {
    grow_registers<kScorerRegisters<Traits, kPaired>>();
    QueryWarpgroup<Traits, Item, true>(params, shared, item).run(first_keys);
  } else if (warpgroup == 1) {
    shrink_registers<kSummerRegisters>();
    QueryWarpgroup<Traits, Item, false>(params, shared, item).run(first_keys);
  } else {
    shrink_registers<kScattererRegisters<Traits, kPaired>>();
    serve_table<Traits, kFixedPoint, kPaired>(params, shared, ceil_div(used.count, kMlaKeys));
  }
}

}  // namespace foveal::hopper
