// The gradient of the indexer's keys, from the queries that see a large share of their span of keys.
//
// A CTA takes 128 queries. It keeps dK of 256 keys in registers while it visits those queries whose spans
// meet the keys, and adds G Q for each, where G[s,j] = dloss · dscore[s] · weight[j] · [X > 0]. The last
// factor is a bit that `indexer_query_grads` has left. The bits of a key that the query does not see are
// zero.
//
//   4 loader warps        take the visits in turn, and put each key's bits and dscore in the key's place
//   2 compute warpgroups  make G in registers and multiply, for 128 keys each
#pragma once

#include "arch/sm90/scatter.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/hopper/gather.cuh"
#include "indexer/hopper/params.hpp"

namespace foveal::hopper {
namespace key_tiles {

inline constexpr int kKeys = KeyTilesPlan::kKeys;
inline constexpr int kQueries = KeyTilesPlan::kQueries;
inline constexpr int kMostGroups = 8;
inline constexpr int kLoaders = 4;
inline constexpr int kComputeWarps = 8;
/// A stage always has the same loader, which therefore cannot run two phases ahead of its barriers.
inline constexpr int kStages = 2 * kLoaders;

/// The factors of G for one query.
struct alignas(16) Factors {
  KeySigns signs[kKeys];
  float dscores[kKeys];          // anything, where there are no signs
  float weights[kIndexerHeads];  // times dloss
};

template <int kDepth>
struct SharedPlan {
  Tile<kIndexerHeads, kDepth> q[kStages];
  Factors factors[kStages];
  RowScatter<kDepth> scatters[kComputeWarps];
  KeySpan spans[kQueries];
  unsigned char visited[kLoaders][kQueries / kLoaders];  // the queries of each loader
  Ring<kStages> ring;
};

struct Item {
  int first_query;
  int share;

  __device__ explicit Item(const IndexerBackwardParams& params)
      : first_query((gridDim.x - 1 - blockIdx.x) / params.shares * kQueries),
        share(blockIdx.x % params.shares) {}
};

/// A tile of keys, with those of the CTA's queries whose number is `group` modulo `groups`.
struct Piece {
  int first_key;
  int group;
  int groups;  // a power of two
};

/// Calls `visit(piece)` for the CTA's share of the tiles of keys that the spans cover. If those are too few
/// to fill the GPU, the queries are divided as well.
template <class Visitor>
__device__ __forceinline__ void for_each_piece(const IndexerBackwardParams& params, const Item& item,
                                               const KeySpan (&spans)[kQueries], Visitor visit) {
  int begin = params.visible.keys;
  int end = 0;
  for (int query = lane_index(); query < kQueries; query += 32) {
    if (spans[query].keys == 0) continue;
    begin = smaller(begin, spans[query].begin);
    end = larger(end, spans[query].end);
  }
  const int first_tile = __reduce_min_sync(kAllLanes, begin) / kKeys;
  const int tiles = ceil_div(__reduce_max_sync(kAllLanes, end), kKeys) - first_tile;
  int groups = 1;
  while (groups < kMostGroups && 2 * groups * tiles <= params.enough_pieces) groups *= 2;
  for (int piece = item.share; piece < tiles * groups; piece += params.shares)
    visit(Piece{(first_tile + piece / groups) * kKeys, piece % groups, groups});
}

/// Counts a piece's queries whose spans meet its keys. One lane calls `note(visit, query)` for each.
template <class Note>
__device__ int list_visits(const KeySpan (&spans)[kQueries], const Piece& piece, Note note) {
  int visits = 0;
  for (int query = lane_index(); query < kQueries; query += 32) {
    const bool meets = spans[query].begin < piece.first_key + kKeys && piece.first_key < spans[query].end &&
                       (query & (piece.groups - 1)) == piece.group;
    const u32 meeting = __ballot_sync(kAllLanes, meets);
    if (meets) note(visits + __popc(meeting & ((1u << lane_index()) - 1)), query);
    visits += __popc(meeting);
  }
  return uniform(visits);
}

template <int kDepth>
class Loader {
 public:
  __device__ Loader(const IndexerBackwardParams& params, SharedPlan<kDepth>& shared, const Item& item,
                    int warp)
      : params_(params), shared_(shared), first_query_(item.first_query), warp_(warp), use_(warp) {}

  __device__ void load(const Piece& piece) {
    // Visit v is use `uses_ + v` of the ring. Lane i prepares this warp's i-th.
    const int first_visit = use_ - uses_;
    const int visits = list_visits(shared_.spans, piece, [&](int visit, int query) {
      if (visit % kLoaders == first_visit) shared_.visited[warp_][visit / kLoaders] = query;
    });
    uses_ += visits;
    const int own_visits = (visits - first_visit + kLoaders - 1) / kLoaders;
    __syncwarp();
    int query = 0;
    Range columns{};
    if (lane_index() < own_visits) {
      query = shared_.visited[warp_][lane_index()];
      columns = columns_of(query, piece.first_key);
    }
    __syncwarp();

    Visit next = read(query, columns, 0);
    for (int i = 0; i < own_visits; ++i, use_ += kLoaders) {
      const Visit visit = next;
      next = read(query, columns, smaller(i + 1, own_visits - 1));
      start(visit, piece.first_key);
    }
  }

 private:
  static constexpr int kLaneKeys = kKeys / 32;

  struct Visit {
    int query;
    int column;           // this lane's first
    int keys[kLaneKeys];  // in every 32nd column from there, or -1
    float weights[kIndexerHeads / 32];
    float dloss;
  };

  __device__ const int* indices_of(int query) const {
    return params_.visible.indices + i64{query} * params_.visible.slots;
  }

  /// Those of a query's columns that hold a key of the tile.
  __device__ Range columns_of(int query, int first_key) const {
    const KeySpan span = shared_.spans[query];
    if (params_.visible.indices == nullptr)
      return {larger(span.begin, first_key), smaller(span.end, first_key + kKeys)};
    const int* first =
        params_.first_slots_of(first_query_ + query) + (first_key / kKeys - span.begin / kKeys);
    return {__ldg(first), __ldg(first + 1)};
  }

  /// Starts the reads for the visit that `lane` has prepared.
  __device__ Visit read(int query, Range columns, int lane) const {
    Visit visit{.query = first_query_ + __shfl_sync(kAllLanes, query, lane),
                .column = __shfl_sync(kAllLanes, columns.begin, lane) + lane_index()};
    const int end = __shfl_sync(kAllLanes, columns.end, lane);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int column = visit.column + 32 * i;
      visit.keys[i] = column < end ? column : -1;
      if (column < end && params_.visible.indices != nullptr)
        visit.keys[i] = __ldg(indices_of(visit.query) + column);
    }
#pragma unroll
    for (int i = 0; i < kIndexerHeads / 32; ++i) {
      const int head = lane_index() + 32 * i;
      if (head < params_.heads)
        visit.weights[i] = __ldg(params_.weights + i64{visit.query} * params_.heads + head);
    }
    visit.dloss = __ldg(params_.dloss + visit.query);
    return visit;
  }

  __device__ void start(const Visit& visit, int first_key) {
    const u32 stage = shared_.ring.stage(use_);
    Factors& factors = shared_.factors[stage];
    Barrier& filled = shared_.ring.filled(use_);
    shared_.ring.wait_free(use_);
#pragma unroll
    for (int i = 0; i < kKeys / 64; ++i) reinterpret_cast<uint4*>(factors.signs)[32 * i + lane_index()] = {};
#pragma unroll
    for (int i = 0; i < kIndexerHeads / 32; ++i)
      factors.weights[lane_index() + 32 * i] = visit.weights[i] * visit.dloss;
    __syncwarp();
    if (elect_one()) {
      filled.arrive_expecting(shared_.q[stage].kBytes);
      load_tile<Reads::kMany>(shared_.q[stage], filled, params_.q_map, 0, visit.query, 0);
    }
    const KeySigns* signs = params_.signs_of(visit.query) + visit.column;
    const float* dscores = params_.dscores.row(visit.query) + visit.column;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if (visit.keys[i] < 0) continue;
      copy_two_words(shared_address(&factors.signs[visit.keys[i] - first_key]), signs + 32 * i);
      copy_word(shared_address(&factors.dscores[visit.keys[i] - first_key]), dscores + 32 * i, true);
    }
    arrive_after_gathers(filled);
  }

  const IndexerBackwardParams& params_;
  SharedPlan<kDepth>& shared_;
  const int first_query_;
  const int warp_;
  u32 use_;       // this warp's next
  u32 uses_ = 0;  // of the earlier pieces
};

/// For this thread's two heads in a byte of the signs: all ones in each 16 bits whose head passes.
__device__ inline u32 mask_of(const KeySigns& signs, int byte) {
  const u32 word = signs.words[byte / 4];
  u32 mask;  // A selector above 7 fills a byte with the highest bit of another.
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(mask)
      : "r"(word << (7 - fragment_column())), "r"(word << (6 - fragment_column())),
        "r"(0xcc88 + byte % 4 * 0x1111));
  return mask;
}

/// A compute warpgroup.
template <class Element, int kDepth, bool kDeterministic>
class Multiplier {
 public:
  __device__ Multiplier(const IndexerBackwardParams& params, SharedPlan<kDepth>& shared, int warpgroup)
      : params_(params), shared_(shared), first_row_(warpgroup * kParts * kWarpgroupRows + fragment_row()) {}

  __device__ __forceinline__ void sum(const Piece& piece) {
    const int visits = list_visits(shared_.spans, piece, [](int, int) {});
    if (visits == 0) return;
    Accumulator<kDepth> dk[kParts];
    for (auto& sums : dk) sums.clear();
    Fragment<kIndexerHeads> g[kParts];
#pragma unroll 1
    for (int visit = 0; visit < visits; ++visit, ++use_) {
      const u32 stage = shared_.ring.stage(use_);
      const Factors& factors = shared_.factors[stage];
      shared_.ring.wait_filled(use_);
      ColumnValues<kIndexerHeads> weights;
      weights.read(factors.weights);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        g[part] = make_g(factors, weights, first_row_ + part * kWarpgroupRows);
        start_product<Element>(dk[part], g[part], shared_.q[stage].columns(), Sum::kAdd);  // dK += G Q
        wait_products<kParts - 1>();
        if (part == 0 && visit > 0) shared_.ring.release(use_ - 1);
      }
    }
    wait_products<0>(dk[0], dk[1]);
    shared_.ring.release(use_ - 1);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int key = piece.first_key + first_row_ + part * kWarpgroupRows;
      shared_.scatters[warp_index() - kLoaders].template add<kDeterministic>(dk[part], 1.f, {key, key + 8},
                                                                             params_.dk);
    }
  }

 private:
  static constexpr int kParts = 2;

  static __device__ Fragment<kIndexerHeads> make_g(const Factors& factors,
                                                   const ColumnValues<kIndexerHeads>& weights, int row) {
    Fragment<kIndexerHeads> g;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dscore = factors.dscores[row + 8 * half];
      const KeySigns signs = factors.signs[row + 8 * half];
#pragma unroll
      for (int byte = 0; byte < kIndexerHeads / 8; ++byte) {
        const u32 pair = Element::pack(dscore * weights.pairs[byte].x, dscore * weights.pairs[byte].y);
        g.pairs[2 * byte + half] = pair & mask_of(signs, byte);
      }
    }
    return g;
  }

  const IndexerBackwardParams& params_;
  SharedPlan<kDepth>& shared_;
  const int first_row_;
  u32 use_ = 0;
};

}  // namespace key_tiles

template <class Element, int kDepth, bool kDeterministic>
__global__ __launch_bounds__(KeyTilesPlan::kThreads,
                             1) void indexer_key_tiles(const __grid_constant__ IndexerBackwardParams params) {
  using namespace key_tiles;
  static_assert(!kHasNarrowRange<Element>, "G is not scaled");
  static_assert(sizeof(SharedPlan<kDepth>) <= kMaxSharedBytes);
  auto& shared = shared_plan<SharedPlan<kDepth>>();
  const Item item(params);
  KeySpan span{};
  if (threadIdx.x < kQueries) {
    if (const int query = item.first_query + threadIdx.x; query < params.dk.sources)
      span = params.spans[query];
    shared.spans[threadIdx.x] = span;
  } else if (threadIdx.x == kQueries) {
    shared.ring.init(1 + 32, kComputeWarps);
    fence_shared_for_async();
  }
  if (!__syncthreads_or(span.keys > 0)) return;

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<72>();
    Loader<kDepth> loader(params, shared, item, warp_index());
    for_each_piece(params, item, shared.spans, [&](const Piece& piece) { loader.load(piece); });
    commit_copies();
    wait_copies();
  } else {
    grow_registers<216>();
    Multiplier<Element, kDepth, kDeterministic> multiplier(params, shared, warpgroup - 1);
    for_each_piece(params, item, shared.spans, [&](const Piece& piece) { multiplier.sum(piece); });
    wait_stores_read();
  }
}

}  // namespace foveal::hopper
