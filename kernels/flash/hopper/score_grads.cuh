// The Hopper kernel for the sums of flash/score_sums.cuh.
//
// A CTA stays resident. One thread draws the work items, and streams the operands of their tiles through a
// ring, 64 channels at a time. Two warpgroups have 64 rows each: they form S = Q Kᵀ and dP = dO Vᵀ, and hand
// them to the policy. One's exponentials run under the other's GEMMs. No operand is used twice, so L2 bounds
// the kernel.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "flash/hopper/bounded_rows.cuh"
#include "flash/hopper/params.hpp"
#include "flash/score_sums.cuh"

namespace foveal::hopper {

using ScoreSumParams = foveal::ScoreSumParams<TensorMap>;

namespace score_sums_roles {

using score_grads::Place;

template <class Sums>
struct Work {
  typename Sums::Tiles walk;
  bool is_past_end;
};

template <class Sums>
struct SharedPlan {
  static constexpr int kColumns = Sums::Tiles::kColumns;
  static constexpr bool kStagesBias = Sums::Score::kStagesBias;
  static constexpr int kStages = kStagesBias ? 5 : 8;

  struct Stage {
    Tile<kScoreGradRows, kScoreGradDepth> rows;
    Tile<kColumns, kScoreGradDepth> columns;
  } stages[kStages];
  Tile<kStagesBias ? kScoreGradRows : 8, kColumns> bias[2];  // All tiles of an item have the same.
  Ring<kStages> ring;
  Ring<2> bias_ring;
  Mailbox<Work<Sums>, 2> work;
};

template <class Sums>
__device__ void load_operands(const ScoreSumParams& params, SharedPlan<Sums>& shared, const Place& at,
                              u32& use) {
  const int key_head = at.head / params.heads_per_kv;
  const RowCoordinates rows = {at.batch, Sums::kRowsAreKeys ? key_head : at.head, at.row};
  const RowCoordinates columns = {at.batch, Sums::kRowsAreKeys ? at.head : key_head, at.column};
#pragma unroll
  for (int product = 0; product < 2; ++product) {
#pragma unroll 1
    for (int channel = 0; channel < (product == 0 ? params.head_dim : params.value_dim);
         channel += kScoreGradDepth, ++use) {
      auto& stage = shared.stages[shared.ring.stage(use)];
      Barrier& filled = shared.ring.acquire(use, sizeof(stage));
      load_rows(stage.rows, filled, params.rows[product], rows, channel);
      load_rows(stage.columns, filled, params.columns[product], columns, channel);
    }
  }
}

template <class Sums>
__device__ void draw_work_and_load(const ScoreSumParams& params, SharedPlan<Sums>& shared) {
  u32 use = 0;
  for (u32 item = 0;; ++item) {
    const u32 ticket = atomicAdd(params.ticket, 1);
    Work<Sums>& work = shared.work.draft(item);
    work = {Sums::walk(params, ticket), ticket >= static_cast<u32>(params.items)};
    shared.work.send(item);
    if (work.is_past_end) return;
    Place at = work.walk.first;
    if constexpr (Sums::Score::kStagesBias) {
      auto& tile = shared.bias[shared.bias_ring.stage(item)];
      load_rows(tile, shared.bias_ring.acquire(item, tile.kBytes), params.staged_bias,
                {at.batch, at.head, at.row}, at.column);
    }
    for (; work.walk.seek(params, at); at.column += shared.kColumns) load_operands(params, shared, at, use);
  }
}

template <class Element, class Sums>
class Summer {
 public:
  __device__ Summer(const ScoreSumParams& params, SharedPlan<Sums>& shared, int warpgroup)
      : params_(params), shared_(shared), first_row_(warpgroup * kWarpgroupRows) {}

  __device__ __forceinline__ void run() {
    for (u32 item = 0; !shared_.work.receive(item).is_past_end; ++item) {
      const auto& walk = shared_.work[item].walk;
      Sums sums;
      if constexpr (Sums::Score::kStagesBias) shared_.bias_ring.wait_filled(item);
      for (Place at = walk.first; uniform(walk.seek(params_, at)); at.column += kColumns)
        add_tile(sums, at, item);
      if constexpr (Sums::Score::kStagesBias) shared_.bias_ring.release(item);
      const Place first = walk.first;
      shared_.work.release(item);
      sums.write(params_, first);
    }
  }

 private:
  static constexpr int kColumns = Sums::Tiles::kColumns;
  using Blocks = score_grads::Scores[Sums::kBlocks];

  __device__ __forceinline__ void add_tile(Sums& sums, const Place& at, u32 item) {
    const score_grads::QueryStats<Sums::kRowsAreKeys> stats(params_, at);
    const auto block_at = [&](int block) {
      return Place{at.batch, at.head, at.row, at.column + block * kScoreGradColumns};
    };
    u32 seen[Sums::kBlocks];
#pragma unroll
    for (int block = 0; block < Sums::kBlocks; ++block)
      seen[block] = score_grads::seen_bits<Sums::kRowsAreKeys>(params_, block_at(block));
    Accumulator<kColumns> products;
    Accumulator<kColumns> weight_grads;
    multiply(products, params_.head_dim);
    multiply(weight_grads, params_.value_dim);
    for_each_index<0, Sums::kBlocks>([&]<int kBlock>() __attribute__((always_inline)) {
      const typename Sums::Block terms = {params_,
                                          block_at(kBlock),
                                          seen[kBlock],
                                          stats,
                                          reinterpret_cast<const Blocks&>(products)[kBlock],
                                          reinterpret_cast<const Blocks&>(weight_grads)[kBlock]};
      if constexpr (Sums::Score::kStagesBias) {
        Fragment<kScoreGradColumns> bias;
        shared_.bias[shared_.bias_ring.stage(item)].read(bias, first_row_, kBlock * kScoreGradColumns);
        sums.add(kBlock, terms, bias);
      } else {
        sums.add(kBlock, terms);
      }
    });
  }

  __device__ __forceinline__ void multiply(Accumulator<kColumns>& product, int channels) {
    multiply_step(product, Sum::kReplace);
#pragma unroll 1
    for (int channel = kScoreGradDepth; channel < channels; channel += kScoreGradDepth)
      multiply_step(product, Sum::kAdd);
  }

  __device__ __forceinline__ void multiply_step(Accumulator<kColumns>& product, Sum sum) {
    const auto& stage = shared_.stages[shared_.ring.stage(use_)];
    shared_.ring.wait_filled(use_);
    start_product<Element, kScoreGradDepth>(product, stage.rows.rows(first_row_), stage.columns.rows(), sum);
    wait_products<0>(product);
    shared_.ring.release(use_++);
  }

  const ScoreSumParams& params_;
  SharedPlan<Sums>& shared_;
  const int first_row_;
  u32 use_ = 0;
};

}  // namespace score_sums_roles

template <class Element, class Sums>
__global__ __launch_bounds__(kScoreSumThreads,
                             1) void score_sums(const __grid_constant__ ScoreSumParams params) {
  using namespace score_sums_roles;
  static_assert(sizeof(SharedPlan<Sums>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<Sums>>();
  if (threadIdx.x == 0) {
    constexpr int kSummingWarps = kScoreGradThreads / 32;
    shared.ring.init(1, kSummingWarps);
    shared.bias_ring.init(1, kSummingWarps);
    shared.work.init(kSummingWarps);
    fence_shared_for_async();
  }
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 2) {
    shrink_registers<40>();
    if (warp_index() % 4 == 0 && elect_one()) draw_work_and_load(params, shared);
  } else {
    grow_registers<232>();
    Summer<Element, Sums>(params, shared, warpgroup).run();
  }
}

}  // namespace foveal::hopper
