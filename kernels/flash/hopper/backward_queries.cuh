// The roles of the flash attention backward that make dQ and sum it over the tiles of keys.
#pragma once

#include "flash/hopper/backward_shared.cuh"

namespace foveal::hopper::backward {

/// The warpgroup that multiplies dS by K.
template <class Traits>
class QueryGradMaker {
 public:
  __device__ QueryGradMaker(const FlashBackwardParams& params, SharedPlan<Traits>& shared)
      : params_(params), shared_(shared) {}

  __device__ void run() {
    for (u32 item = 0;; ++item) {
      const Work<Traits>& work = shared_.work.receive(item);
      const int turns = uniform(work.turns);
      if (turns < 0) return;
      const int visits = uniform(work.walk.visits);
      const int handed_on = uniform(work.walk.handed_on);
      shared_.k_ring.wait_filled(item);
#pragma unroll 1
      for (int left = turns, visit = uniform(work.first_visit); left > 0; --left, ++turn_) {
        if (visit < handed_on) {
          hand_on(work, visit, left == 1, item);
        } else {
          finish(work, visit, left == 1, item);
        }
        if (++visit == visits) visit = 0;
      }
      if (turns == 0) shared_.k_ring.release(item);
      shared_.work.release(item);
    }
  }

 private:
  using Element = typename Traits::Element;
  using Piece = Traits::Sums::Piece;

  /// Leaves this visit's partial sum of dQ for a later item to finish.
  __device__ void hand_on(const Work<Traits>& work, int visit, bool is_last_visit, u32 item) {
#pragma unroll 1
    for (int piece = 0; piece < Traits::kPieces; ++piece) {
      Piece dq;
      multiply(dq, piece, Sum::kReplace, is_last_visit, item);
      shared_.sum_route.put(turn_, piece, dq, sums_of_visit(params_, work, visit),
                            work.walk.begins_sum(visit));
    }
  }

  /// Adds this visit's partial sum to those of the earlier items, and writes dQ.
  __device__ void finish(const Work<Traits>& work, int visit, bool is_last_visit, u32 item) {
    const bool is_fresh = uniform(work.walk.begins_sum(visit));
    const Visit place = visit_of(params_, visit);
#pragma unroll 1
    for (int piece = 0; piece < Traits::kPieces; ++piece) {
      Piece dq;
      auto* sums = sums_of_visit(params_, work, visit);
      shared_.sum_route.take(turn_, piece, dq, sums, is_fresh, phases_);
      multiply(dq, piece, Sum::kAdd, is_last_visit, item);
      if (!is_fresh) sums[piece].discard();
      write(dq, work, place, piece * Traits::kPieceColumns);
    }
  }

  __device__ void multiply(Piece& dq, int piece, Sum sum, bool is_last_visit, u32 item) {
    if (piece == 0) shared_.score_grad_ring.wait_filled(turn_);
    const auto& score_grads = shared_.score_grads[shared_.score_grad_ring.stage(turn_)];
    start_product<Element, kBackwardKeys>(dq, score_grads.columns(), shared_.k.columns(piece), sum);
    wait_products<0>(dq);
    if (piece < Traits::kPieces - 1) return;
    shared_.score_grad_ring.release(turn_);
    if (is_last_visit) shared_.k_ring.release(item);
  }

  __device__ void write(const Piece& dq, const Work<Traits>& work, Visit visit, int column) const {
    const int first_row =
        work.walk.top_row - work.walk.tiles_down(visit.tile) * kQueryTileRows + fragment_row();
    u16* to = work.dq + params_.dq.offset(0, first_row, visit.head) + column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half;
      store_row<Element>(dq, half, work.grad_unit(params_), row >= work.real_query_rows,
                         row < work.query_rows ? to + 8 * half * params_.dq.token_stride : nullptr,
                         params_.head_dim - column);
    }
  }

  const FlashBackwardParams& params_;
  SharedPlan<Traits>& shared_;
  u32 turn_ = 0;  // the visits so far, in all items
  Traits::Route::Phases phases_ = {};
};

/// One of the threads that take turns to add partial sums to the accumulation buffer, or to fetch a sum for
/// its last. There are several because each addition is waited for before it is counted.
template <class Traits>
__device__ void write_sums(const FlashBackwardParams& params, SharedPlan<Traits>& shared, u32 writer) {
  u32 turn = writer;
  typename Traits::Route::Phases phases = {};
  shared.work.for_each([&](u32, const Work<Traits>& work) {
    for (; static_cast<int>(turn - work.visits_before) < work.turns; turn += kSumWriters) {
      int visit = turn - work.visits_before + work.first_visit;
      if (visit >= work.walk.visits) visit -= work.walk.visits;
      const bool is_fresh = work.walk.begins_sum(visit);
      const bool is_last = visit >= work.walk.handed_on;
      const Visit place = visit_of(params, visit);
      int* arrivals = arrivals_of(params, work, place);
      if (!is_fresh && work.walk.has_order(params))
        await_count(arrivals,
                    larger(work.walk.earlier_sums(place.tile) - (is_last ? 0 : params.order_slack), 1));
      if (is_last) {
        shared.sum_route.fetch(turn, sums_of_visit(params, work, visit), is_fresh);
      } else {
        shared.sum_route.deposit(turn, sums_of_visit(params, work, visit), is_fresh, phases);
        if (work.walk.has_order(params)) increment_release(arrivals);
      }
    }
  });
}

}  // namespace foveal::hopper::backward
