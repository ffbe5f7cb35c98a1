// The query-major kernels, of the output and of dQ. A CTA is one warp, which holds 16 heads of one query and
// gathers that query's keys, in ascending order.
#pragma once

#include "arch/sm80/mma.cuh"
#include "sparse/prepare.cuh"

namespace foveal::sparse {

/// Starts to copy row `first + lane / 8` of a tile, eight lanes to a row. `first` is a multiple of 4.
template <int kRows, int kColumns>
__device__ void copy_four_rows(portable::Tile<kRows, kColumns>& tile, int first, portable::Row from,
                               int columns) {
  const u32 lane = lane_index();
#pragma unroll
  for (int column = 0; column < kColumns; column += 64) {
    const u32 offset =
        portable::Layout<kRows, kColumns>::offset(lane / 8 + first % 8, lane % 8, first / 8 * 8, column / 8);
    // The columns fill all panels but the last.
    copy_chunk(shared_address(tile.bytes) + offset, from.data + lane % 8 * 8 + column,
               from.exists && (column + 64 < kColumns || column + lane % 8 * 8 < columns));
  }
}

template <GatherPlan kPlan>
struct GatherStage {
  portable::Tile<kPlan.step_keys, kPlan.key_dim> keys;
  portable::Tile<kPlan.step_keys, kPlan.value_dim> values;
};

/// This warp's work. CTAs that run together have the same key head, whose keys can then stay in L2.
class HeadGroup {
 public:
  __device__ explicit HeadGroup(const ForwardParams& params) : params_(params) {
    const u32 groups = ceil_div(params.group, kWarpHeads);
    const u32 part = blockIdx.x % groups;
    const u32 local_head = blockIdx.x / groups / params.chunk.queries;
    local_query = blockIdx.x / groups % params.chunk.queries;
    local_group = local_head * groups + part;
    query = params.chunk.first_query + local_query;
    kv_head = params.chunk.first_head + local_head;
    first_head_ = kv_head * params.group + part * kWarpHeads;
    heads_ = params.group - part * kWarpHeads;
    keys = params.selections.totals[params.selections.index(query, kv_head)].keys;
  }

  /// Rows r and r + 8 of a product, which one thread holds, are neighbouring heads.
  __device__ portable::Row row_of(const HeadRows& tensor, int row) const {
    const int member = row % 8 * 2 + row / 8;
    return {tensor.row(query, first_head_ + member), member < heads_};
  }

  /// Of this thread's two rows.
  __device__ bool has_row(int half) const { return lane_index() / 4 * 2 + half < heads_; }
  __device__ int head(int half) const { return first_head_ + lane_index() / 4 * 2 + half; }

  template <int kColumns>
  __device__ void load_queries(Fragment<kColumns>& to) const {
#pragma unroll
    for (int i = 0; i < to.kSize; ++i) {
      const portable::Row from = row_of(params_.q, lane_index() / 4 + i % 2 * 8);
      const u32* own = reinterpret_cast<const u32*>(from.data + fragment_column());
      to.pairs[i] = from.exists && i / 2 * 8 < params_.key_dim ? __ldg(own + i / 2 * 4) : 0;
    }
  }

  /// Calls `use(position, stage)` for each step of the keys. Those past the last are zeros.
  template <GatherPlan kPlan, class Use>
  __device__ void stream_keys(GatherStage<kPlan> (&stages)[kPlan.stages], Use use) const {
    const Selections& selections = params_.selections;
    const int* first_keys = selections.first_keys + selections.index(query, kv_head) * selections.slots;
    // A lane reads the block of one key of a step, a step before it is needed.
    int block;
    int offset;
    const auto look_up = [&](int step) {
      const u32 position = step * kPlan.step_keys + lane_index() % kPlan.step_keys;
      block = position < keys ? __ldg(first_keys + position / selections.block_size) : -kTileKeys;
      offset = position % selections.block_size;
    };
    const auto load = [&](int step, GatherStage<kPlan>& stage) {
      const int own_key = block + offset;
      look_up(step + 1);
#pragma unroll
      for (int first = 0; first < kPlan.step_keys; first += 4) {
        const int key = __shfl_sync(kAllLanes, own_key, first + lane_index() / 8);
        copy_four_rows(stage.keys, first, {params_.k.row(key, kv_head), key >= 0}, params_.key_dim);
        copy_four_rows(stage.values, first, {params_.v.row(key, kv_head), key >= 0}, params_.value_dim);
      }
    };
    look_up(0);
    portable::stream(stages, ceil_div(keys, kPlan.step_keys), load,
                     [&](int step, const GatherStage<kPlan>& stage) { use(step * kPlan.step_keys, stage); });
  }

  int local_query;
  int local_group;
  int query;
  int kv_head;
  int keys;

 private:
  const ForwardParams& params_;
  int first_head_;
  int heads_;
};

template <class Element, GatherPlan kPlan>
__global__ __launch_bounds__(32) void gather_forward(const __grid_constant__ ForwardParams params) {
  struct Shared {
    GatherStage<kPlan> stages[kPlan.stages];
  };
  static_assert(sizeof(Shared) == kPlan.forward_bytes());
  Shared& shared = portable::held_shared_plan<Shared>();
  const HeadGroup work(params);

  Fragment<kPlan.key_dim> q;
  work.load_queries(q);
  Accumulator<kPlan.value_dim> out;
  out.clear();
  OnlineSoftmax<Element> softmax;
  work.stream_keys<kPlan>(shared.stages, [&](int position, const GatherStage<kPlan>& stage) {
    Accumulator<kPlan.step_keys> scores;
    scores.clear();
    portable::add_product<Element, kPlan.key_dim>(scores, q, stage.keys.rows());
    const int left = work.keys - position - fragment_column();
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      scores[i] = scores.column_of(i) < left ? __fmul_rn(scores[i], params.scale) : -kInfinity;
    float corrections[2];
    if (softmax.advance(scores, 1.f, corrections)) out.scale_rows(corrections);
    portable::add_product<Element, kPlan.step_keys>(out, to_fragment<Element>(scores),
                                                    stage.values.columns());
  });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool exists = work.has_row(half);
    const int head = work.head(half);
    const RowTotal total = softmax.finish(half, 1.f, exists && params.sink ? params.sink[head] : -kInfinity);
    store_row<Element>(out, half, total.factor, total.factor == 0.f,
                       exists ? params.out.row(work.query, head) : nullptr, params.value_dim);
    if (exists && fragment_column() == 0) params.lse[params.row(work.query, head)] = total.lse;
  }
}

/// Writes [head, key] values as [key, head].
template <class Element, int kKeys>
__device__ void store_weights(const Accumulator<kKeys>& weights, float factor, u32* to) {
  to += fragment_column() * (kWarpHeads / 2) + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < weights.kSize; ++i) {
    if (weights.half_of(i) != 0) continue;
    __stcs(to + weights.column_of(i) * (kWarpHeads / 2),
           Element::pack(weights[i] * factor, weights[i + 2] * factor));
  }
}

/// It leaves P and dS for `key_sums`.
template <class Element, GatherPlan kPlan>
__global__ __launch_bounds__(32) void gather_backward(const __grid_constant__ GatherBackwardParams params) {
  struct Shared {
    GatherStage<kPlan> stages[kPlan.stages];
    portable::Tile<kWarpHeads, kPlan.value_dim> dout;
  };
  static_assert(sizeof(Shared) == kPlan.backward_bytes());
  Shared& shared = portable::held_shared_plan<Shared>();
  const BackwardParams& backward = params.backward;
  const ForwardParams& forward = backward.forward;
  const HeadGroup work(forward);
  const Lifts<Element> lifts(backward, work.kv_head);

#pragma unroll
  for (int first = 0; first < kWarpHeads && work.keys > 0; first += 4)
    copy_four_rows(shared.dout, first, work.row_of(backward.dout, first + lane_index() / 8),
                   forward.value_dim);
  Fragment<kPlan.key_dim> q;
  work.load_queries(q);
  float lse[2];
  float delta[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const i64 row = forward.row(work.query, work.head(half));
    lse[half] = work.has_row(half) ? forward.lse[row] : kInfinity;
    delta[half] = work.has_row(half) ? backward.delta[row] : 0.f;
  }
  Accumulator<kPlan.key_dim> dq;
  dq.clear();
  const i64 first_word = params.weights.first_word(forward.chunk, work.local_group, work.local_query);

  work.stream_keys<kPlan>(shared.stages, [&](int position, const GatherStage<kPlan>& stage) {
    const i64 word = first_word + i64{position} * (kWarpHeads / 2);
    Accumulator<kPlan.step_keys> weights;
    Accumulator<kPlan.step_keys> grads;
    weights.clear();
    grads.clear();
    portable::add_product<Element, kPlan.key_dim>(weights, q, stage.keys.rows());
    portable::add_product<Element, kPlan.value_dim>(grads, shared.dout.rows(), stage.values.rows());
    const int left = work.keys - position - fragment_column();
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) {
      const int half = weights.half_of(i);
      weights[i] = weights.column_of(i) < left ? probability(weights[i], forward.scale, lse[half]) : 0.f;
      grads[i] = weights[i] * (grads[i] - delta[half]) * lifts.score_grads;
    }
    store_weights<Element>(weights, lifts.kProbabilities, params.weights.probabilities + word);
    store_weights<Element>(grads, 1.f, params.weights.score_grads + word);
    portable::add_product<Element, kPlan.step_keys>(dq, to_fragment<Element>(grads), stage.keys.columns());
  });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u16* row = work.has_row(half) ? backward.dq.row(work.query, work.head(half)) : nullptr;
    store_row<Element>(dq, half, lifts.unit(forward.scale), false, row, forward.key_dim);
  }
}

}  // namespace foveal::sparse
