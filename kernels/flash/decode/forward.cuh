// The flash attention forward for few queries, on every GPU. It is bound by the reads of K and V.
//
// The rows of a tile are the pairs of a query and a head that share one key head, so each key is read once.
// If there are at most 16, the warps divide the keys for S = Q Kᵀ, all take the same softmax, and divide the
// channels for P V. Otherwise each warp has 16 rows to itself. Either way a row takes the steps of the
// training forward, on the same tiles of keys, and unless the keys are split it gets the same bits.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/online_softmax.cuh"
#include "flash/decode/item.cuh"
#include "variants/hide_scores.cuh"
#include "variants/score_policy.cuh"

namespace foveal::decode {

using portable::kWarpRows;
using portable::Tile;

/// A thread's scores as they pass between the warps, in its own order.
template <int kKeys, bool kIsUsed>
struct ScoreExchange {
  float4 values[kKeys / 8][32];
};
template <int kKeys>
struct ScoreExchange<kKeys, false> {};

template <Plan kPlan>
struct SharedPlan : ScoreExchange<kPlan.tile_keys, kPlan.shares_rows()> {
  struct Stage {
    Tile<kPlan.tile_keys, kPlan.head_dim> k;
    Tile<kPlan.tile_keys, kPlan.value_dim> v;
  };

  Tile<kPlan.rows, kPlan.head_dim> q;
  Stage stages[kMostStages];  // Only those that the launch asks for exist.
};

/// The sites of a thread's scores, whose two rows may differ in both query and head.
struct RowSites {
  int lags[2];  // of the tile's first key
  const float (&head_values)[2];

  template <int kColumns>
  __device__ ScoreSite<float> of(const Accumulator<kColumns>& scores, int i) const {
    const float first = lags[scores.half_of(i)] - fragment_column();
    return {first - scores.column_of(i), head_values[scores.half_of(i)]};
  }
};

/// A warp's share of `kWhole` columns. Where they do not divide evenly, the last shares overlap.
template <int kWhole, int kParts>
struct Share {
  static constexpr int kWidth = round_up(ceil_div(kWhole, kParts), 16);

  int due = threadIdx.x / 32 % kParts * kWidth;  // the columns before it belong to other warps
  int first = smaller(due, kWhole - kWidth);
};

/// The keys that a warp copies into one tile of K, and into one of V: four in each round, by eight lanes
/// each. Every lane finds the address of one, and hands it to those that copy it.
template <int kKeys>
class KeyPlaces {
 public:
  /// The entries of the table of pages are not needed until `copy`, so their loads can run ahead.
  __device__ KeyPlaces(const Params& params, const Item<kKeys>& item, int first_key)
      : params_(params), head_(item.kv_head), has_keys_(first_key < item.key_end) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const int key =
          first_key + i * kThreads + lane_index() / 4 * 16 + threadIdx.x / 32 * 4 + lane_index() % 4;
      const bool exists = key >= item.first_seen && key < item.key_end;
      const u32 token = item.keys.start + key;
      entries_[i] = item.keys.row;
      tokens_[i] = exists ? static_cast<int>(token) : -1;
      if (params.cache.pages != nullptr && exists) {
        entries_[i] = params.cache.entry(item.keys.row, token / params.cache.page_tokens);
        tokens_[i] = token % params.cache.page_tokens;
      }
    }
  }

  /// Starts a group of copies, which is empty past the item's last tile. Unseen keys become zeros.
  template <int kColumns>
  __device__ void copy(Tile<kKeys, kColumns>& tile, const HeadTensor& from, int columns) const {
    static_assert(kWarps == 4 && Tile<kKeys, kColumns>::template kLanes<kThreads> == 8);
    if (has_keys_) {
      u64 addresses[kOwnKeys];  // 0 for an absent key
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const i64 offset = from.offset(params_.cache.page_of(entries_[i]), tokens_[i], head_);
        addresses[i] =
            tokens_[i] < 0 ? 0 : reinterpret_cast<u64>(static_cast<const u16*>(from.data) + offset);
      }
      const auto row_of = [&](int round, int) {
        const u64 address = __shfl_sync(kAllLanes, addresses[round / 8], round % 8 * 4 + lane_index() / 8);
        return portable::Row{reinterpret_cast<const u16*>(address), address != 0};
      };
      tile.template gather<kThreads>(row_of, 0, columns);
    }
    commit_copies();
  }

 private:
  static constexpr int kOwnKeys = ceil_div(kKeys, kThreads);

  const Params& params_;
  int head_;
  bool has_keys_;
  int entries_[kOwnKeys];
  int tokens_[kOwnKeys];
};

template <class Element, class Score, Plan kPlan>
class Attender {
  static constexpr int kKeys = kPlan.tile_keys;
  static constexpr int kTeamWarps = kPlan.shares_rows() ? kWarps : 1;
  using Scores = Accumulator<kKeys>;
  using Channels = Share<kPlan.value_dim, kTeamWarps>;
  using Stage = typename SharedPlan<kPlan>::Stage;

 public:
  __device__ Attender(const Params& params, const Item<kKeys>& item, SharedPlan<kPlan>& shared)
      : params_(params), item_(item), shared_(shared) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_keys_[half] = item.own_key(query(half).position);
      if constexpr (Score::kReadsHeadValue)
        head_values_[half] = params.head_values.of(item.sequence.number, query(half).head);
    }
  }

  __device__ void run() {
    // A warp without rows only copies.
    const bool has_rows = first_row() < item_.tokens * params_.heads_per_item;
    if (item_.key_begin < item_.key_end) fill_stages();
    int stage = 0;
    for (int key = item_.key_begin; key < item_.key_end; key += kKeys) {
      Stage& tiles = shared_.stages[stage];
      stage = stage + 1 == params_.stages ? 0 : stage + 1;
      const KeyPlaces<kKeys> next(params_, item_, key + params_.stages * kKeys);

      Scores scores = {};
      await_oldest_tile();
      if (has_rows) multiply_keys(scores, tiles);
      __syncthreads();
      next.copy(tiles.k, params_.k, params_.head_dim);
      if (has_rows) weigh(scores, key);
      const Fragment<kKeys> weights = to_fragment<Element>(scores);

      await_oldest_tile();
      if (has_rows) portable::add_product<Element, kKeys>(out_, weights, tiles.v.columns(channels_.first));
      __syncthreads();
      next.copy(tiles.v, params_.v, params_.results.value_dim);
    }
    if (!has_rows || channels_.due >= params_.results.value_dim) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (params_.results.splits == 1) {
        write_result(half);
      } else {
        write_part(half);
      }
    }
  }

 private:
  static __device__ int first_row() { return threadIdx.x / 32 / kTeamWarps * kWarpRows; }
  __device__ Query query(int half) const {
    return item_.query(params_, first_row() + lane_index() / 4 + 8 * half);
  }
  __device__ int token_of(const Query& query) const { return item_.sequence.queries.start + query.position; }

  __device__ void fill_stages() {
    const auto query_row = [&](int row) {
      const Query query = item_.query(params_, row);
      const i64 offset = params_.q.offset(item_.sequence.batch, token_of(query), query.head);
      return portable::Row{static_cast<const u16*>(params_.q.data) + offset, query.is_real};
    };
    shared_.q.template load<kThreads>(query_row, 0, params_.head_dim);
#pragma unroll 1
    for (int stage = 0; stage < params_.stages; ++stage) {
      const KeyPlaces<kKeys> places(params_, item_, item_.key_begin + stage * kKeys);
      places.copy(shared_.stages[stage].k, params_.k, params_.head_dim);
      places.copy(shared_.stages[stage].v, params_.v, params_.results.value_dim);
    }
  }

  /// Each stage has two groups of copies under way.
  __device__ void await_oldest_tile() const {
    static_assert(kMostStages == 3);
    wait_copies<5>();
    if (params_.stages < 3) wait_copies<3>();
    if (params_.stages < 2) wait_copies<1>();
    __syncthreads();
  }

  /// Warps that share their rows leave the scores in shared memory.
  __device__ void multiply_keys(Scores& scores, const Stage& tiles) {
    if constexpr (kPlan.shares_rows()) {
      const Share<kKeys, kWarps> keys;
      Accumulator<keys.kWidth> own = {};
      portable::add_product<Element, kPlan.head_dim>(own, shared_.q.rows(), tiles.k.rows(keys.first));
#pragma unroll
      for (int i = 0; i < own.kSize; i += 4) {
        const int column = keys.first + own.column_of(i);
        if (column >= keys.due)
          shared_.values[column / 8][lane_index()] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
      }
    } else {
      portable::add_product<Element, kPlan.head_dim>(scores, shared_.q.rows(first_row()), tiles.k.rows());
    }
  }

  __device__ void weigh(Scores& scores, int key) {
    if constexpr (kPlan.shares_rows()) {
#pragma unroll
      for (int i = 0; i < scores.kSize; i += 4) {
        const float4 four = shared_.values[i / 4][lane_index()];
        scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
      }
    }
    const int lags[2] = {own_keys_[0] - key, own_keys_[1] - key};
    if constexpr (!Score::kIsPlain)
      shape_scores<Score>(scores, params_.scales, RowSites{{lags[0], lags[1]}, head_values_});

    const int left = params_.band.left;
    const int length = item_.keys.length - key;
    const int first_lag = item_.own_key(item_.first_query) - key;
    if (first_lag + item_.tokens - 1 > left) mask_before(scores, {lags[0] - left, lags[1] - left});
    const auto end_of = [&](int lag) { return smaller(lag + params_.band.right + 1, length); };
    if (end_of(first_lag) < kKeys) mask_from(scores, {end_of(lags[0]), end_of(lags[1])});

    float corrections[2];
    if (softmax_.advance(scores, params_.scales.outer, corrections)) out_.scale_rows(corrections);
  }

  __device__ int own_channels() const {
    return smaller(params_.results.value_dim - channels_.first, Channels::kWidth);
  }
  __device__ bool leads_row() const { return channels_.due == 0 && lane_index() % 4 == 0; }

  __device__ void write_result(int half) const {
    const Results& results = params_.results;
    const Query row = query(half);
    const int batch = item_.sequence.batch;
    const float sink = results.sink ? results.sink[row.head] : -kInfinity;
    const RowTotal total = softmax_.finish(half, params_.scales.outer, sink);
    if (row.is_written && leads_row())
      results.lse_of(batch, token_of(row), row.head) = row.is_real ? total.lse : -kInfinity;
    u16* out = results.out_of(batch, token_of(row), row.head) + channels_.first;
    store_row<Element>(out_, half, total.factor, !row.is_real || total.factor == 0.f,
                       row.is_written ? out : nullptr, own_channels());
  }

  __device__ void write_part(int half) const {
    const Results& results = params_.results;
    const Query row = query(half);
    const float sum = softmax_.sum(half);
    if (!row.is_written) return;
    const i64 token = i64{item_.sequence.batch} * results.query_tokens + token_of(row);
    const i64 part = (token * results.heads + row.head) * results.splits + item_.split;
    if (leads_row()) results.parts[part] = {softmax_.reference(half), row.is_real ? sum : -1.f};
    store_float_row(out_, half, softmax_.kUnlift, false,
                    results.part_values + part * results.value_dim + channels_.first, own_channels());
  }

  const Params& params_;
  const Item<kKeys>& item_;
  SharedPlan<kPlan>& shared_;
  const Channels channels_;

  int own_keys_[2];
  float head_values_[2] = {};
  Accumulator<Channels::kWidth> out_ = {};
  OnlineSoftmax<Element> softmax_;
};

template <class Element, class Score, Plan kPlan>
__global__ __launch_bounds__(kThreads, 1) void flash_decode(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedPlan<kPlan>) == kPlan.shared_bytes(kMostStages));
  auto& shared = portable::held_shared_plan<SharedPlan<kPlan>>();
  const Item<kPlan.tile_keys> item(params, blockIdx.x);
  if (item.tokens > 0) Attender<Element, Score, kPlan>(params, item, shared).run();
}

}  // namespace foveal::decode
