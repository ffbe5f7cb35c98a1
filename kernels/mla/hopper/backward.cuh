// The latent attention backward; docs/internals/mla-kernels.md explains its schedule.
//
// A block takes one work item. Q and dO stay in shared memory, beside one tile of keys. The first warpgroup
// makes P and the second dS. Each of the two then adds to its parts of dQ, and loads those parts of the next
// keys. The third warpgroup, a tile behind, makes dKV and scatters it.
#pragma once

#include "attention/online_softmax.cuh"
#include "mla/hopper/backward_dkv.cuh"
#include "variants/hide_scores.cuh"
#include "variants/score_policy.cuh"

namespace foveal::hopper {

namespace mla_backward_roles {

inline constexpr int kLaunchRegisters = 168;

/// The registers of a warpgroup with some panels of dQ and one of scores. It gets 8 to spare if there is
/// room.
template <class Traits>
constexpr int query_registers(int index) {
  int panels = 1;
  for (int panel = 0; panel < Traits::kKeyPanels; ++panel) panels += panel / kPartPanels % 2 == index;
  return larger(panels * kPanelColumns / 2 + (Traits::kKeyPanels < 9 ? 40 : 32), kLaunchRegisters);
}

template <int kRegisters>
__device__ void set_registers() {
  if constexpr (kRegisters > kLaunchRegisters) grow_registers<kRegisters>();
  if constexpr (kRegisters < kLaunchRegisters) shrink_registers<kRegisters>();
}

/// One of the two warpgroups that own every other part of dQ.
template <class Traits, MlaPass kPass, int kIndex>
class QueryWarpgroup {
 public:
  __device__ QueryWarpgroup(const MlaBackwardParams& params, SharedPlan<Traits>& shared, int query,
                            int first_head, const UsedKeys& used)
      : params_(params), shared_(shared), query_(query), first_head_(first_head), used_(used) {}

  __device__ void run(const WarpKeys& keys) {
    if (used_.count > 0) {
      for_own_parts([&](auto part) { load_keys(part, keys); });
      if constexpr (kIndex == 0) keys.write(shared_.warp_keys(0));
    }
    if constexpr (kIndex == 0) {
      read_lse();
      shared_.q_filled.wait(0);
    } else {
      find_delta();
    }
    for_own_parts([&](auto part) { dq(part).clear(); });

    for (u32 tile = 0; static_cast<int>(tile * kMlaKeys) < used_.count; ++tile) {
      const int keys_left = used_.count - tile * kMlaKeys;
      if constexpr (kIndex == 0) {
        make_weights(tile, keys_left);
      } else {
        shared_.pacer.begin_tile(params_.pacing, tile);
        make_gradients(tile);
      }
      named_meet(kGradientsWritten, kTwoWarpgroups);
      add_to_dq(next_keys_, keys_left > kMlaKeys);
      if constexpr (kIndex == 0) next_keys_.write(shared_.warp_keys(tile + 1));
    }
    if constexpr (kMakesDq) for_own_parts([&](auto part) { write_dq(part); });
  }

 private:
  using Element = typename Traits::Element;
  static constexpr bool kMakesDq = kPass != MlaPass::kBound;
  static constexpr int kParts = SharedPlan<Traits>::kParts;
  static constexpr int kPartColumns = kPartPanels * kPanelColumns;

  template <int kNumber>
  struct Part {
    static constexpr int kPart = kNumber;
    static constexpr int kBegin = kPart * kPartPanels;
    static constexpr int kEnd = smaller(kBegin + kPartPanels, Traits::kKeyPanels);
    using Sums = Accumulator<(kEnd - kBegin) * kPanelColumns>;
  };

  template <int kPart = kIndex, class Visitor>
  static __device__ void for_own_parts(Visitor visit) {
    if constexpr (kPart < kParts) {
      visit(Part<kPart>{});
      for_own_parts<kPart + 2>(visit);
    }
  }

  template <class OwnPart>
  __device__ auto& dq(OwnPart) {
    return reinterpret_cast<typename OwnPart::Sums&>(dq_[OwnPart::kPart / 2]);
  }

  __device__ int head(int half) const { return first_head_ + fragment_row() + 8 * half; }
  __device__ bool is_real(int half) const { return head(half) < params_.forward.heads; }
  __device__ i64 row_index(int half) const { return i64{query_} * params_.forward.heads + head(half); }

  template <class OwnPart>
  __device__ void load_keys(OwnPart, const WarpKeys& keys) {
    Barrier& filled = shared_.kv_filled[OwnPart::kPart];
    keys.load<Traits, OwnPart::kBegin, OwnPart::kEnd>(anew(shared_.kv), filled, params_.forward,
                                                      used_.list == nullptr);
    arrive_after_gathers(filled);
  }

  /// An LSE of +inf gives a row no weights.
  __device__ void read_lse() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lse = is_real(half) ? params_.forward.lse[row_index(half)] : kInfinity;
      lse_[half] = lse == -kInfinity ? kInfinity : lse;
    }
  }

  /// Finds dO·O - dLSE, and the rows' shares of dsink.
  __device__ void find_delta() {
    constexpr int kChunks = ceil_div(Traits::kValueDim, 32);
    const MlaParams& forward = params_.forward;
    uint4 out[2][kChunks];
    float dlse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* row =
          reinterpret_cast<const uint4*>(forward.out.row(query_, head(half))) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const bool is_inside =
            32 * i + 32 <= Traits::kValueDim || 32 * i + lane_index() % 4 * 8 < Traits::kValueDim;
        out[half][i] = is_real(half) && is_inside ? __ldcs(row + 4 * i) : uint4{};
      }
      dlse[half] = params_.dlse && is_real(half) ? params_.dlse[row_index(half)] : 0.f;
    }
    shared_.dout_filled.wait(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dot = 0.f;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const uint4 dout = shared_.dout.chunk(fragment_row() + 8 * half, 4 * i + lane_index() % 4);
        dot = add_dot<Element>(dot, out[half][i], dout);
      }
      dot = lanes_sum<4>(dot);
      const float delta = (used_.count > 0 ? dot : 0.f) - dlse[half] * shared_.scales().upstream;
      shared_.deltas[quad_index()][half] = delta;
      if (kMakesDq && params_.dsink && is_real(half) && lane_index() % 4 == 0) {
        const float share =
            used_.count > 0 ? sink_share(forward.sink[head(half)], forward.lse[row_index(half)]) : 1.f;
        params_.dsink[head(half) * params_.dsink_stride + query_] =
            -share * delta * power_of_two(1 - exponent_above(shared_.scales().upstream));
      }
    }
    __syncwarp();
  }

  /// Multiplies the first `kDepth` columns of `rows` with the keys', each part as soon as it is there.
  template <int kDepth, int kPart = 0, class Rows>
  __device__ void multiply_with_keys(Accumulator<kMlaKeys>& sums, const Rows& rows, u32 tile) {
    if constexpr (kPart * kPartColumns < kDepth) {
      shared_.kv_filled[kPart].wait(tile);
      fence_shared_for_async();
      start_product<Element, smaller(kDepth - kPart * kPartColumns, kPartColumns)>(
          sums, rows.rows(0, kPart * kPartPanels), shared_.kv.rows(0, kPart * kPartPanels),
          kPart == 0 ? Sum::kReplace : Sum::kAdd);
      multiply_with_keys<kDepth, kPart + 1>(sums, rows, tile);
    } else {
      next_keys_ =
          WarpKeys(used_, (tile + 1) * kMlaKeys);  // Any earlier, the fences would wait for this read.
      wait_products<0>(sums);
    }
  }

  __device__ void make_weights(u32 tile, int keys_left) {
    Accumulator<kMlaKeys> scores;
    multiply_with_keys<round_up(Traits::kKeyDim, 16)>(scores, shared_.q, tile);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = log_weight(scores[i], params_.forward.scale, lse_[scores.half_of(i)]);
    }
    if (keys_left < kMlaKeys) mask_from(scores, {keys_left, keys_left});
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      scores[i] = fast_exp2(fmaf(scores[i], kLog2E, shared_.scales().lift));
    auto weights = to_fragment<Element>(scores);
    auto residues = Residues<Element, kMlaKeys>::of(scores);
    pin(weights);
    pin(residues.words);
    if (tile > 0) named_sync(kBufferFree, kMlaThreads);
    shared_.buffer.write(weights, 0);
    shared_.residues[thread_index_anew() % kWarpgroupThreads] = residues;
    named_arrive(kWeightsWritten, kTwoWarpgroups);
    named_arrive(kWeightsToScatter, kTwoWarpgroups);
  }

  /// They include the softmax's scale.
  __device__ void make_gradients(u32 tile) {
    Accumulator<kMlaKeys> gradients;
    multiply_with_keys<round_up(Traits::kValueDim, 16)>(gradients, shared_.dout, tile);
    const float deltas[2] = {shared_.deltas[quad_index()][0], shared_.deltas[quad_index()][1]};
#pragma unroll
    for (int i = 0; i < gradients.kSize; ++i) {
      gradients[i] = (gradients[i] - deltas[gradients.half_of(i)]) * params_.forward.scale;
    }
    pin(gradients);
    MlaPanel& buffer = anew(shared_.buffer);
    named_sync(kWeightsWritten, kTwoWarpgroups);
    const auto residues = shared_.residues[thread_index_anew() % kWarpgroupThreads];
    Fragment<kMlaKeys> pairs;
#pragma unroll
    for (int step = 0; step < kMlaKeys / 16; ++step) {
      Fragment<16> weights;
      buffer.read(weights, 0, 16 * step);
#pragma unroll
      for (int i = 4 * step; i < 4 * step + 4; ++i) {
        const float2 pair = residues.restore(weights.pairs[i % 4], i);
        pairs.pairs[i] = Element::pack(pair.x * gradients[2 * i], pair.y * gradients[2 * i + 1]);
      }
    }
    pin(pairs);
    named_sync(kWeightsTaken, kTwoWarpgroups);
    buffer.write(pairs, 0);
    named_arrive(kGradientsToScatter, kTwoWarpgroups);
    fence_shared_for_async();
  }

  /// Each part of the keys is replaced as soon as its product has ended. The products go one at a time, so
  /// that the scatterer's short ones do not queue behind them all.
  __device__ void add_to_dq(const WarpKeys& next_keys, bool has_next) {
    for_own_parts([&](auto part) {
      if constexpr (kMakesDq) {
        start_product<Element, kMlaKeys>(dq(part), shared_.buffer.rows(), shared_.kv.columns(part.kBegin),
                                         Sum::kAdd);
        wait_products<0>(dq(part));
      }
      if (!has_next) return;
      if constexpr (kMakesDq) named_sync(kFirstOwnBarrier + kIndex, kWarpgroupThreads);
      load_keys(part, next_keys);
    });
    if (kIndex == 1 && has_next) named_arrive(kBufferFree, kMlaThreads);
  }

  template <class OwnPart>
  __device__ void write_dq(OwnPart part) {
    constexpr int kColumn = OwnPart::kBegin * kPanelColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u16* row = is_real(half) ? params_.dq.row(query_, head(half)) + kColumn : nullptr;
      store_row<Element>(dq(part), half, shared_.scales().unit, false, row, Traits::kKeyDim - kColumn);
    }
  }

  const MlaBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  const int query_;
  const int first_head_;
  const UsedKeys used_;
  WarpKeys next_keys_;
  float lse_[2];  // of the thread's two heads
  Accumulator<kPartColumns> dq_[ceil_div(kParts, 2)];
};

}  // namespace mla_backward_roles

/// With `kPaired`, the two blocks of a cluster have the same query, and add their dKV up before the table
/// does.
template <class Traits, MlaPass kPass, bool kPaired>
__global__ __launch_bounds__(kMlaThreads,
                             1) void mla_backward(const __grid_constant__ MlaBackwardParams params) {
  using namespace mla_backward_roles;
  static_assert(sizeof(SharedPlan<Traits>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Traits>>();
  if (params.forward.is_wanted && __ldg(params.forward.is_wanted) == 0) return;
  const int query = blockIdx.x / params.forward.head_groups;
  const int first_head = blockIdx.x % params.forward.head_groups * kMlaHeads;

  // These reads come first, or they would queue behind Q and dO.
  const UsedKeys used = read_used_keys(params.forward, query);
  const WarpKeys first_keys(used, 0);

  if (threadIdx.x == 0) {
    shared.q_filled.init(1);
    shared.dout_filled.init(1);
    for (Barrier& barrier : shared.kv_filled) barrier.init(kWarpgroupThreads);
    for (auto& barriers : shared.received) {
      for (Barrier& barrier : barriers) barrier.init(1);
    }
    fence_shared_for_async();
    shared.dout_filled.arrive_expecting(shared.dout.kBytes);
    load_tile<Reads::kOne>(shared.dout, shared.dout_filled, params.dout, 0, query, first_head);
    shared.q_filled.arrive_expecting(shared.q.kBytes);
    load_tile<Reads::kOne>(shared.q, shared.q_filled, params.forward.q, 0, query, first_head);
  }
  if (threadIdx.x == kWarpgroupThreads) {
    if constexpr (kHasNarrowRange<typename Traits::Element>) shared.own_scales = params.scales[query];
    shared.pacer.init(params.pacing, ceil_div(used.count, kMlaKeys));
  }
  __syncthreads();
  if constexpr (kPaired) sync_cluster();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    set_registers<query_registers<Traits>(0)>();
    QueryWarpgroup<Traits, kPass, 0>(params, shared, query, first_head, used).run(first_keys);
  } else if (warpgroup == 1) {
    set_registers<query_registers<Traits>(1)>();
    QueryWarpgroup<Traits, kPass, 1>(params, shared, query, first_head, used).run(first_keys);
  } else {
    set_registers<3 * kLaunchRegisters - query_registers<Traits>(0) - query_registers<Traits>(1)>();
    serve_table<Traits, kPass, kPaired>(params, shared, ceil_div(used.count, kMlaKeys));
  }
}

}  // namespace foveal::hopper
