// A work item of the latent attention backward: its rows, its keys, and what both passes compute from them.
#pragma once

#include "attention/online_softmax.cuh"
#include "mla/hopper/keys.cuh"
#include "mla/range.cuh"
#include "variants/hide_scores.cuh"
#include "variants/score_policy.cuh"

namespace foveal::hopper {

/// Its 64 rows are heads of one query, or with `kGrouped` those of a group of queries; see `MlaGroups`.
/// A thread has the rows of an accumulator, one in each `half`.
template <class Traits, bool kGrouped>
class BackwardItem {
 public:
  static constexpr bool kIsGroup = kGrouped;

  /// A whole warp calls it.
  __device__ BackwardItem(const MlaBackwardParams& params, int number) : params_(params) {
    if constexpr (kGrouped) {
      // The groups' first items come first, since the others are mostly void.
      const MlaGroups& groups = params.groups;
      const int group = number % groups.count;
      const int member = number / groups.count;
      query_ = group * groups.size() + member;
      queries_ = smaller(groups.size(), params.forward.queries - query_);
      used_ = read_used_keys(groups.united[group]);
      if (used_.count > 0) {
        if (member > 0) queries_ = 0;
      } else if (queries_ > 0) {
        queries_ = 1;
        used_ = read_used_keys(params.forward.used[query_]);
      }
    } else {
      query_ = number / params.forward.head_groups;
      first_head_ = number % params.forward.head_groups * kMlaHeads;
      used_ = read_used_keys(params.forward.used[query_]);
    }
  }

  /// Whether it has no rows, as its query is in another item or past the last.
  __device__ bool is_void() const { return kGrouped && queries_ <= 0; }
  __device__ const UsedKeys& used() const { return used_; }
  __device__ int first_query() const { return query_; }

  __device__ int query(int half, u32 thread = threadIdx.x) const { return query_ + member(half, thread); }
  __device__ int head(int half, u32 thread = threadIdx.x) const {
    const int row = fragment_row(thread) + 8 * half;
    return kGrouped ? row - (member(half, thread) << params_.groups.rows_log2) : first_head_ + row;
  }
  __device__ bool is_real(int half, u32 thread = threadIdx.x) const {
    return head(half, thread) < params_.forward.heads && (!kGrouped || member(half, thread) < queries_);
  }
  __device__ i64 row_index(int half, u32 thread = threadIdx.x) const {
    return i64{query(half, thread)} * params_.forward.heads + head(half, thread);
  }

  /// One thread starts to fill `tile` with Q or dO from `column` on. The rows that are not real become zeros.
  template <int kColumns>
  __device__ void load_rows(Tile<kMlaHeads, kColumns>& tile, Barrier& filled, const TensorMap& map,
                            int column = 0) const {
    if constexpr (kGrouped) {
      for (int i = 0; i < params_.groups.size(); ++i) {
#pragma unroll
        for (int panel = 0; panel < tile.kPanels; ++panel) {
          auto* eights = reinterpret_cast<Tile<8, kPanelColumns>*>(&panel_of(tile, panel));
          load_tile<Reads::kOne>(eights[(i << params_.groups.rows_log2) / 8], filled, map, 0,
                                 i < queries_ ? query_ + i : params_.forward.queries, 0,
                                 column + panel * kPanelColumns);
        }
      }
    } else {
      load_tile<Reads::kOne>(tile, filled, map, 0, query_, first_head_, column);
    }
  }

  /// A whole warpgroup calls it, to bring O into L2.
  __device__ void prefetch_out() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u16* row = params_.forward.out.row(query(half), head(half));
      for (int column = lane_index() % 4 * 64; column < Traits::kValueDim && is_real(half); column += 4 * 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
    }
  }

  __device__ float read_lse(int half, u32 thread = threadIdx.x) const {
    return is_real(half, thread) ? params_.forward.lse[row_index(half, thread)] : -kInfinity;
  }

  /// dO·O - dLSE of the thread's rows. `await_dout()` points to the tile of dO, and is called once the reads
  /// of O are under way.
  template <class AwaitDout>
  __device__ void find_deltas(float (&deltas)[2], float upstream_scale, AwaitDout await_dout) const {
    constexpr int kChunks = ceil_div(Traits::kValueDim, 32);
    uint4 out[2][kChunks];
    float dlse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* row =
          reinterpret_cast<const uint4*>(params_.forward.out.row(query(half), head(half))) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const bool is_inside =
            32 * i + 32 <= Traits::kValueDim || 32 * i + lane_index() % 4 * 8 < Traits::kValueDim;
        out[half][i] = is_real(half) && is_inside ? __ldcs(row + 4 * i) : uint4{};
      }
      dlse[half] = params_.dlse && is_real(half) ? params_.dlse[row_index(half)] : 0.f;
    }
    const auto& dout = *await_dout();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dot = 0.f;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        dot = add_dot<Element>(dot, out[half][i],
                               dout.chunk(fragment_row() + 8 * half, 4 * i + lane_index() % 4));
      }
      dot = lanes_sum<4>(dot);
      deltas[half] = (used_.count > 0 ? dot : 0.f) - dlse[half] * upstream_scale;
    }
  }

  /// Which of a group's queries see the keys in this lane's two slots of `tile`, in a byte for each.
  __device__ u32 read_viewers(u32 tile) const {
    u32 viewers = 0;
    if constexpr (kGrouped) {
      const int slot = tile * kMlaKeys + 2 * lane_index();
      const i64 group = query_ >> (6 - params_.groups.rows_log2);
      // A branch here would make the compiler take its callers' loops for divergent.
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1]; }"
                   : "+r"(viewers)
                   : "l"(params_.groups.viewers + group * params_.groups.slots + slot),
                     "r"(u32{slot < used_.count && used_.list != nullptr && queries_ > 1}));
    }
    return viewers;
  }

  /// The same for one slot, that of the thread's row in `WarpKeys`.
  __device__ u32 read_key_viewers(u32 tile) const {
    if constexpr (!kGrouped) return 0;
    const int slot = tile * kMlaKeys + WarpKeys::row(thread_index_anew());
    u32 viewers = queries_ == 1 && slot < used_.count;
    if (queries_ > 1 && used_.list == nullptr) {
      for (int i = 0; i < queries_; ++i) {
        const UsedKeys& own = params_.forward.used[query_ + i];
        const u32 place = used_.first + slot - __ldg(&own.first);
        viewers |= u32{place < static_cast<u32>(__ldg(&own.count))} << i;
      }
    }
    const i64 group = query_ >> (6 - params_.groups.rows_log2);
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u8 %0, [%1]; }"
                 : "+r"(viewers)
                 : "l"(params_.groups.viewers + group * params_.groups.slots + slot),
                   "r"(u32{slot < used_.count && used_.list != nullptr && queries_ > 1}));
    return viewers;
  }

  /// Turns the scores of `tile` into P, times 2 to the power of `lift`.
  __device__ void weigh(Accumulator<kMlaKeys>& scores, u32 tile, u32 viewers, const float (&lse)[2],
                        float lift) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const float own = lse[scores.half_of(i)];  // An LSE of +inf gives a row no weights.
      scores[i] = log_weight(scores[i], params_.forward.scale, own == -kInfinity ? kInfinity : own);
    }
    const int keys_left = used_.count - tile * kMlaKeys;
    if (kGrouped && queries_ > 1) {
      hide_unseen(scores, tile, viewers);
    } else if (keys_left < kMlaKeys) {
      mask_from(scores, {keys_left, keys_left});
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = fast_exp2(fmaf(scores[i], kLog2E, lift));
  }

 private:
  using Element = typename Traits::Element;

  /// The row's query among the item's. It is the same in a whole warp.
  __device__ int member(int half, u32 thread = threadIdx.x) const {
    return kGrouped ? (thread / 32 % 4 * 16 + 8 * half) >> params_.groups.rows_log2 : 0;
  }

  __device__ void hide_unseen(Accumulator<kMlaKeys>& scores, u32 tile, u32 viewers) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 sees = viewers >> member(half);
      if (used_.list == nullptr) {
        const UsedKeys& own = params_.forward.used[query_ + smaller(member(half), queries_ - 1)];
        const u32 place = used_.first + tile * kMlaKeys + 2 * lane_index() - __ldg(&own.first);
        const u32 count = __ldg(&own.count);
        sees = u32{place < count} | u32{place + 1 < count} << 8;
      }
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const u32 lanes = __ballot_sync(kAllLanes, sees >> 8 * odd & 1) >> lane_index() % 4;
#pragma unroll
        for (int i = 0; i < scores.kSize; i += 4) {
          if (!(lanes >> i & 1)) scores[i + 2 * half + odd] = -kInfinity;
        }
      }
    }
  }

  const MlaBackwardParams& params_;
  int query_;
  int queries_ = 1;
  int first_head_ = 0;
  UsedKeys used_;
};

}  // namespace foveal::hopper
