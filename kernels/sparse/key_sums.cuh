// dK = dSᵀ Q and dV = Pᵀ dO, from the weights that `gather_backward` left.
//
// A CTA holds one of the two for a tile of keys, and streams past it the Q or dO of the queries that visit
// the tile. The 16 heads of a visit are the depth of one product, which a warp skips if the query sees none
// of its 16 keys.
#pragma once

#include "arch/sm80/mma.cuh"
#include "sparse/items.cuh"
#include "sparse/prepare.cuh"

namespace foveal::sparse {

/// What some visits bring for one group of heads.
template <KeySumsPlan kPlan>
struct VisitStage {
  static constexpr int kVisitThreads = kItemThreads / kPlan.step_visits;
  static constexpr int kVisitRounds = kWarpHeads * 8 / kVisitThreads;

  portable::Tile<kPlan.step_visits * kWarpHeads, kPlan.width> rows;  // in the order of the weights' heads
  uint4 weights[kPlan.step_visits][2 * kTileKeys];                   // of the keys that it sees, without gaps

  /// The visit that this thread helps to copy.
  static __device__ int own_visit() { return threadIdx.x / kVisitThreads; }

  __device__ void load_rows(const portable::StridedRows& heads, int columns) {
    const u32 chunk = threadIdx.x % 8;
#pragma unroll
    for (int round = 0; round < kVisitRounds; ++round) {
      const u32 row = threadIdx.x % kVisitThreads / 8 + round * (kVisitThreads / 8);
      const portable::Row from = heads(row / 2 + row % 2 * 8);
      const u16* data = from.data + 8 * chunk;
      asm("" : "+l"(data));  // or the compiler multiplies again for every panel
      const u32 to =
          shared_address(rows.bytes) + decltype(rows)::Places::offset(own_visit() * kWarpHeads + row, chunk);
#pragma unroll
      for (int panel = 0; panel < kPlan.width / 64; ++panel) {
        copy_chunk(to + panel * decltype(rows)::Places::kPanelBytes, data + 64 * panel,
                   from.exists && 64 * panel + 8 * chunk < columns);
      }
    }
  }

  __device__ void load_weights(const uint4* from, int keys) {
#pragma unroll 1
    for (int i = threadIdx.x % kVisitThreads; i < 2 * keys; i += kVisitThreads)
      copy_chunk(shared_address(&weights[own_visit()][i]), from + i, true);
  }

  /// `keys` has a bit for each of this warp's keys, and `earlier` counts the visit's keys below those.
  template <class Element>
  __device__ void add_to(Accumulator<kPlan.width>& sums, int visit, u32 keys, int earlier,
                         const uint4& zeros) const {
    const u32 own_bit = 1u << lane_index() % 16;
    const int position = earlier + __popc(keys & (own_bit - 1));
    const u32 own = shared_address(&weights[visit][2 * position + lane_index() / 16]);
    Fragment<kWarpHeads> left;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(left.pairs[0]), "=r"(left.pairs[1]), "=r"(left.pairs[2]), "=r"(left.pairs[3])
                 : "r"(keys & own_bit ? own : shared_address(&zeros))
                 : "memory");
    auto right = rows.columns();
    right.first_row = visit * kWarpHeads;
    portable::add_product<Element, kWarpHeads>(sums, left, right);
  }
};

template <class Element, KeySumsPlan kPlan>
__global__ __launch_bounds__(kItemThreads, kPlan.width <= 128 ? 2 : 1) void key_sums(
    const __grid_constant__ GatherBackwardParams params) {
  using Stage = VisitStage<kPlan>;
  struct Shared {
    Stage stages[kPlan.stages];
    HeldItem item;
    uint4 zeros;
  };
  static_assert(sizeof(Shared) == kPlan.shared_bytes());
  Shared& shared = portable::held_shared_plan<Shared>();
  HeldItem& item = shared.item;
  const BackwardParams& backward = params.backward;
  const ForwardParams& forward = backward.forward;
  const int head_groups = ceil_div(forward.group, kWarpHeads);
  KeyMask below_warp = {};
  add_keys(below_warp, 0, threadIdx.x / 32 * 16);
  if (threadIdx.x == 0) shared.zeros = {};

  while (item.take_next(forward, params.index, 2)) {
    const bool is_dk = item.pass == 0;
    const HeadRows source = is_dk ? forward.q : backward.dout;
    const int columns = is_dk ? forward.key_dim : forward.value_dim;
    const int count = item.count;
    const int kv_head = item.kv_head;
    Accumulator<kPlan.width> sums;
    sums.clear();

    for (int part = 0; part < head_groups; ++part) {
      const int local_group = (kv_head - forward.chunk.first_head) * head_groups + part;
      const uint4* weights =
          reinterpret_cast<const uint4*>((is_dk ? params.weights.score_grads : params.weights.probabilities) +
                                         params.weights.first_word(forward.chunk, local_group, 0));
      const u16* rows = source.row(forward.chunk.first_query, kv_head * forward.group + part * kWarpHeads);
      const auto load = [&](int step, Stage& stage) {
        const int index = step * kPlan.step_visits + Stage::own_visit();
        if (index >= count) return;
        const Visit visit = item.visits[index];
        const int keys = count_keys(item.masks[index]);

        stage.load_rows(
            {rows + visit.query * source.query_stride, source.head_stride, forward.group - part * kWarpHeads},
            columns);
        stage.load_weights(weights + 2 * (i64{visit.query} * params.weights.positions + visit.position),
                           keys);
      };
      const auto use = [&](int step, const Stage& stage) {
        // A lane looks at one visit.
        const int index = step * kPlan.step_visits + lane_index() % kPlan.step_visits;
        const KeyMask& mask = item.masks[smaller(index, count - 1)];
        KeyMask earlier = mask;
#pragma unroll
        for (int word = 0; word < kTileKeys / 32; ++word) earlier.words[word] &= below_warp.words[word];
        const u32 keys = item.of_warp(mask);
        const u32 found = keys | count_keys(earlier) << 16;
        u32 active = __ballot_sync(kAllLanes, index < count && keys != 0) & ((1u << kPlan.step_visits) - 1);
#pragma unroll 1
        for (; active != 0; active &= active - 1) {
          const int visit = __ffs(active) - 1;
          const u32 own = __shfl_sync(kAllLanes, found, visit);
          stage.template add_to<Element>(sums, visit, own, own >> 16, shared.zeros);
        }
      };
      portable::stream(shared.stages, ceil_div(count, kPlan.step_visits), load, use);
    }

    const Lifts<Element> lifts(backward, kv_head);
    const float factor = is_dk ? lifts.unit(forward.scale) : 1.f / lifts.kProbabilities;
    item.in_turn(params.index, [&] {
      item.add_rows(sums, factor, is_dk ? backward.dk : backward.dv, forward.kv_heads, columns);
    });
  }
}

}  // namespace foveal::sparse
