// The work items of flash attention for wide heads (wide.hpp), and the weights that each pass makes.
//
// Every pass has one form. An item owns a tile of rows, and visits the tiles of the other side that it sees.
// A visit multiplies the two into scores, turns those into weights, and adds their product with the visited
// tile to the item's sums:
//
//   result   owns    visits   weights   sums
//   O        Q       K, V     P         P V
//   dV       K       Q, dO    Pᵀ        Pᵀ dO
//   dK       K, V    Q, dO    dSᵀ       dSᵀ Q
//   dQ       Q, dO   K, V     dS        dS K
//
// Four warps, the scorer, make the weights of 16 rows each. Two summers of four warps hold the sums, the
// first those of the even panels. A back end adds the loads, the products and the handover between these
// roles.
#pragma once

#include "flash/keys.cuh"
#include "flash/queries.cuh"
#include "flash/wide.hpp"

namespace foveal::wide {

inline constexpr int kRoleThreads = 128;
inline constexpr int kSummers = 2;

using Scores = Accumulator<kWideTile>;
using Weights = Fragment<kWideTile>;

/// A factor for each of a thread's two rows.
struct alignas(8) RowFactors {
  float of[2];
};

/// The thread's first row in the tile. It is the same in all roles.
__device__ inline int own_row() { return fragment_row(thread_index_anew()); }
/// Which of a role's 32 pairs of rows it has.
__device__ inline int own_quad() { return thread_index_anew() % kRoleThreads / 4; }

/// Where a tile begins in its sequence.
struct TilePlace {
  int head;
  int row;
};

/// The two tensors of the queries or of the keys.
template <class Input>
struct Operands {
  const Input& scored;  // Q or K
  const Input& valued;  // dO or V
};

/// What all items have. A negative number of visits means that the tickets have run out.
struct Item {
  Sequence sequence;
  TilePlace own;
  int visits;

  __device__ bool is_stop() const { return visits < 0; }
};

/// One head of a tile of queries.
template <class Traits>
struct QueryItem : Item, QueryTile<Traits> {
  using Input = typename Traits::Input;

  int key_head;

  __device__ void describe(const auto& params, u32 ticket) {
    const Placement placement = place<Side::kQueries, kWideTile>(params.sequences, params.schedule, ticket);
    visits = -1;
    if (placement.tiles == 0) return;
    sequence = placement.sequence;
    own = {placement.head, QueryTile<Traits>::describe(params, placement)};
    key_head = placement.head / params.heads_per_kv;
    visits = ceil_div(this->walk.key_end - this->walk.key_begin, kWideTile);
  }

  __device__ int step_of(int visit) const { return this->walk.key_begin + visit * kWideTile; }
  __device__ TilePlace visited(const auto& /*params*/, int visit) const {
    return {key_head, this->walk.key_at(step_of(visit))};
  }

  __device__ const Span& own_span() const { return sequence.queries; }
  __device__ const Span& visited_span() const { return sequence.keys; }
  static __device__ Operands<Input> visited_operands(const auto& params) { return {params.k, params.v}; }
  static __device__ Operands<Input> own_operands(const auto& params) {
    if constexpr (Traits::kMakesScoreGrads) {
      return {params.q, params.dout};
    } else {
      return {params.q, params.q};  // The forward has no dO, and asks for none.
    }
  }

  /// Writes the panel that begins at `column`. A row whose factor is 0 is all zeros.
  __device__ void write_panel(const auto& params, const Scores& sums, int column, RowFactors factors) const {
    const int columns = Traits::kMakesScoreGrads ? params.head_dim : params.value_dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row() + 8 * half;
      u16* to = row < this->rows ? this->out + row * params.out.token_stride + column : nullptr;
      store_row<typename Traits::Element>(sums, half, factors.of[half], factors.of[half] == 0.f, to,
                                          columns - column);
    }
  }
};

/// A tile of keys, for one head of the schedule.
template <class Traits>
struct KeyItem : Item, KeyTile<Traits> {
  using Input = typename Traits::Input;

  int first_head;  // of the queries

  __device__ void describe(const auto& params, u32 ticket) {
    const Placement placement =
        foveal::place<Side::kKeys, kWideTile>(params.sequences, params.schedule, ticket);
    visits = -1;
    if (placement.tiles == 0) return;
    sequence = placement.sequence;
    own = {placement.head / params.items_per_kv, placement.rank * kWideTile};
    first_head = placement.head * params.heads_per_item;
    KeyTile<Traits>::describe(params, placement.sequence, placement.head, own.row);
    this->walk.describe(params, placement.sequence, placement.head, placement.rank, params.heads_per_item);
    visits = this->walk.visits;
  }

  __device__ TilePlace visited(const auto& params, int number) const {
    const Visit visit(number, params.heads_per_item);
    return {first_head + visit.head, this->walk.top_row - this->walk.tiles_down(visit.tile) * kWideTile};
  }

  __device__ const Span& own_span() const { return sequence.keys; }
  __device__ const Span& visited_span() const { return sequence.queries; }
  static __device__ Operands<Input> own_operands(const auto& params) { return {params.k, params.v}; }
  static __device__ Operands<Input> visited_operands(const auto& params) { return {params.q, params.dout}; }

  __device__ void write_panel(const auto& params, const Scores& sums, int column, RowFactors) const {
    if constexpr (Traits::kMakesScoreGrads) {
      this->write_dk(params, sums, own_row(), column);
    } else {
      this->write_dv(params, sums, own_row(), column);
    }
  }
};

/// What hides keys from the queries of an item, in one visit.
template <class Traits>
class KeyMask {
 public:
  __device__ void read(const auto& params, const QueryItem<Traits>& item, int visit) {
    step_ = item.step_of(visit);
    bits_.find(item.walk, step_, own_row());
    bits_.read(params, item, step_, 0, own_row());
  }

  /// The first of the visited tile.
  __device__ int key() const { return bits_.key(step_); }

  __device__ void apply(Scores& scores, const Band& band, const QueryItem<Traits>& item) const {
    bits_.mask(scores);
    if (key() < item.walk.full_begin(band, kWideTile - 1))
      item.walk.hide_early_keys(scores, band, own_row(), key());
    if (key() + kWideTile > item.walk.full_end(band, 0))
      item.walk.hide_late_keys(scores, band, own_row(), key());
  }

 private:
  int step_;
  typename Traits::Mask::template TileBits<kWideTile> bits_;
};

// A weigher is the scorer's arithmetic for one item. In each visit, `read` starts its loads from global
// memory before the products, and `weigh` turns S, and dP if the pass has it, into weights. After the last,
// `finish` gives the factors for `write_panel`.

/// P, for O.
template <class Traits>
class OutWeigher {
 public:
  using Params = FlashForwardParams<typename Traits::Input>;
  using Work = QueryItem<Traits>;

  __device__ OutWeigher(const Params& params, const Work& item) : params_(params), item_(item) {}

  __device__ void read(int visit) { mask_.read(params_, item_, visit); }

  __device__ Weights weigh(Scores& scores, Scores& /*grads*/) {
    if constexpr (!Traits::Score::kIsPlain) item_.shape(scores, params_, own_row(), mask_.key());
    mask_.apply(scores, params_.band, item_);
    corrections_ = {1.f, 1.f};
    softmax_.advance(scores, params_.scales.outer, corrections_.of);
    if constexpr (Traits::Score::kDrops) item_.kept_weights(params_, own_row(), mask_.key()).apply(scores);
    return to_fragment<typename Traits::Element>(scores);
  }

  /// What the sums need before these weights are added.
  __device__ RowFactors corrections() const { return corrections_; }

  __device__ RowFactors finish() const {
    RowFactors factors;
    item_.end_rows(softmax_, params_, own_row(), factors.of);
    return factors;
  }

 private:
  const Params& params_;
  const Work& item_;
  KeyMask<Traits> mask_;
  OnlineSoftmax<typename Traits::Element> softmax_;
  RowFactors corrections_;
};

/// dS, for dQ.
template <class Traits>
class QueryGradWeigher {
 public:
  using Params = FlashQueryGradParams<typename Traits::Input>;
  using Work = QueryItem<Traits>;

  __device__ QueryGradWeigher(const Params& params, const Work& item) : params_(params), item_(item) {
    const Sequence& sequence = item.sequence;
    const i64 tile = sequence.queries.first_tile + item.own.row / kWideTile;
    const QueryTileStats& stats = params.stats[tile * params.schedule.heads + item.own.head];
    grad_lift_ =
        sequence.keys.length > 0 ? score_grad_lift<Element>(params.bounds, sequence, item.key_head) : 0;
    has_large_lse_ = stats.has_large_lse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lse_.values[half] = stats.lse[own_row() + 8 * half] - lse_shift<Element>(grad_lift_, has_large_lse_);
      minus_delta_.values[half] = stats.minus_delta[own_row() + 8 * half];
    }
  }

  __device__ void read(int visit) { mask_.read(params_, item_, visit); }

  __device__ Weights weigh(Scores& scores, Scores& grads) const {
    Scores slopes;
    if constexpr (!Score::kIsPlain) item_.shape(scores, slopes, params_, own_row(), mask_.key());
    to_exponents<Traits>(scores, params_, lse_, has_large_lse_, grad_lift_,
                         item_.sites(params_, own_row(), mask_.key()));
    mask_.apply(scores, params_.band, item_);
    if constexpr (Score::kDrops) item_.kept_weights(params_, own_row(), mask_.key()).apply(grads);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i)
      grads[i] =
          (grads[i] + minus_delta_.of(i)) * KeyTile<Traits>::times_slope(fast_exp2(scores[i]), slopes[i]);
    return to_fragment<Element>(grads);
  }

  __device__ RowFactors finish() const {
    const float unit = grad_unit<Element>(params_, grad_lift_);
    return {lse_.values[0] == kInfinity ? 0.f : unit, lse_.values[1] == kInfinity ? 0.f : unit};
  }

 private:
  using Element = typename Traits::Element;
  using Score = typename Traits::Score;

  /// As ColumnValues, for the thread's two rows.
  struct RowValues {
    float values[2];

    __device__ float of(int i) const { return values[Scores::half_of(i)]; }
  };

  const Params& params_;
  const Work& item_;
  KeyMask<Traits> mask_;
  int grad_lift_;
  bool has_large_lse_;
  RowValues lse_;
  RowValues minus_delta_;
};

/// Pᵀ for dV, or dSᵀ for dK.
template <class Traits>
class KeyGradWeigher {
 public:
  using Params = FlashBackwardParams<typename Traits::Input>;
  using Work = KeyItem<Traits>;

  __device__ KeyGradWeigher(const Params& params, const Work& item) : params_(params), item_(item) {}

  __device__ void read(int visit) {
    queries_ = item_.visited(params_, visit);
    is_full_ = item_.walk.is_full(visit);
    const int tile = item_.sequence.queries.first_tile + static_cast<u32>(queries_.row) / kWideTile;
    const QueryTileStats& stats =
        params_.stats[i64{tile} * (params_.schedule.heads * params_.heads_per_item) + queries_.head];
    has_large_lse_ = stats.has_large_lse;
    head_value_ = stats.head_value;
    lse_.read(stats.lse);
    if constexpr (Traits::kMakesScoreGrads) minus_delta_.read(stats.minus_delta);
    if constexpr (Traits::Mask::kHasBits) read_bits(visit, tile);
  }

  __device__ Weights weigh(Scores& scores, Scores& grads) {
    Scores slopes;
    if constexpr (!Traits::Score::kIsPlain)
      item_.shape(scores, slopes, params_, head_value_, queries_.head, own_row(), queries_.row);
    if constexpr (kHasNarrowRange<Element>) lse_.subtract(item_.lse_shift(has_large_lse_));
    item_.to_exponents(scores, params_, lse_, has_large_lse_, queries_.head, own_row(), queries_.row);
    if constexpr (Traits::Mask::kHasBits)
      mask_unselected(scores, [&](int i) { return bits_[i / 16] >> i % 16 & 1; });
    if (!is_full_ || item_.has_stray_queries(params_, queries_.row))
      item_.mask(scores, params_, own_row(), queries_.row);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = fast_exp2(scores[i]);

    const auto kept = item_.kept_weights(params_, queries_.head, own_row(), queries_.row);
    if constexpr (Traits::kMakesScoreGrads) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i)
        grads[i] =
            ((kept.has(i) ? grads[i] : 0.f) + minus_delta_.of(i)) * item_.times_slope(scores[i], slopes[i]);
      return to_fragment<Element>(grads);
    } else {
      return item_.round_weights(scores, item_.lifts_weights(), kept);
    }
  }

  /// A tile of keys knows its own factors.
  __device__ RowFactors finish() const { return {}; }

 private:
  using Element = typename Traits::Element;

  __device__ void read_bits(int visit, int query_tile) {
    const SelectionTile* tile;
    u32 thread = thread_index_anew() % kRoleThreads;
    if constexpr (Traits::Mask::kIsListed) {
      tile = item_.walk.bits(params_, Visit(visit, params_.heads_per_item).tile);
      thread += item_.walk.first_thread();
    } else {
      tile = params_.selection.of(query_tile, item_.own.row / kWideTile);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bits_[half] = ~0u;
      if (tile != nullptr)
        bits_[half] =
            __ldg(reinterpret_cast<const u16*>(tile->words) + half * SelectionTile::kWords + thread);
    }
  }

  const Params& params_;
  const Work& item_;
  TilePlace queries_;
  bool is_full_;
  int has_large_lse_;
  float head_value_;
  u32 bits_[2];  // for each 32 queries
  ColumnValues<kWideTile> lse_;
  ColumnValues<kWideTile> minus_delta_;
};

template <class Traits, WideResult kResult>
struct WeigherFor {
  using Type = KeyGradWeigher<Traits>;
};
template <class Traits>
struct WeigherFor<Traits, WideResult::kOut> {
  using Type = OutWeigher<Traits>;
};
template <class Traits>
struct WeigherFor<Traits, WideResult::kDq> {
  using Type = QueryGradWeigher<Traits>;
};

template <class Input_, class Element_, class Score_, class Mask_, WidePlan kPlan>
struct Traits {
  using Input = Input_;
  using Element = Element_;
  using Score = Score_;
  using Mask = Mask_;
  static constexpr int kQueries = kWideTile;
  static constexpr int kKeys = kWideTile;
  static constexpr int kStepRows = kWideTile;

  static constexpr WideResult kResult = kPlan.result;
  static constexpr bool kCorrectsSums = kResult == WideResult::kOut;
  static constexpr bool kMakesScoreGrads = kResult == WideResult::kDk || kResult == WideResult::kDq;

  /// The panels of the products for S, for dP, and of the sums.
  static constexpr int kScorePanels = kPlan.head_dim / kWideTile;
  static constexpr int kGradPanels = kMakesScoreGrads ? kPlan.value_dim / kWideTile : 0;
  static constexpr int kSumPanels = (kMakesScoreGrads ? kPlan.head_dim : kPlan.value_dim) / kWideTile;
};

template <class Traits>
using Weigher = typename WeigherFor<Traits, Traits::kResult>::Type;
template <class Traits>
using Params = typename Weigher<Traits>::Params;
template <class Traits>
using Work = typename Weigher<Traits>::Work;

/// A summer's panels of the result. It may have none.
template <class Traits, int kSummer>
struct Sums {
  static constexpr int kPanels = (Traits::kSumPanels + kSummers - 1 - kSummer) / kSummers;

  Scores panels[larger(kPanels, 1)] = {};

  /// The number of its `i`-th panel in the result.
  static constexpr int panel_of(int i) { return kSummers * i + kSummer; }

  __device__ void correct(RowFactors factors) {
    if (!__any_sync(kAllLanes, factors.of[0] != 1.f || factors.of[1] != 1.f)) return;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) panels[i].scale_rows(factors.of);
  }

  __device__ void write(const Params<Traits>& params, const Work<Traits>& item, RowFactors factors) const {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) item.write_panel(params, panels[i], panel_of(i) * kWideTile, factors);
  }
};

}  // namespace foveal::wide
