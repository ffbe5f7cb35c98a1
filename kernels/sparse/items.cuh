// How the key-major kernels take the items of an inverted index, and add their sums to dK and dV.
//
// They are persistent. Each goes over all items in one or more passes, and draws them in order from a
// counter.
#pragma once

#include "base/block.cuh"
#include "base/fragment.cuh"
#include "sparse/params.hpp"

namespace foveal::sparse {

/// Sets the bits from `begin` to before `end`, of which either may lie outside the tile.
__device__ inline void add_keys(KeyMask& mask, int begin, int end) {
  const auto below = [](int bit) { return bit >= 32 ? ~0u : bit <= 0 ? 0u : (1u << bit) - 1; };
#pragma unroll
  for (int i = 0; i < kTileKeys / 32; ++i) mask.words[i] |= below(end - 32 * i) & ~below(begin - 32 * i);
}

__device__ inline int count_keys(const KeyMask& mask) {
  return __popc(mask.words[0]) + __popc(mask.words[1]) + __popc(mask.words[2]) + __popc(mask.words[3]);
}

/// A barrier for all warps, which may come to it in the code of different roles.
__device__ inline void meet_in_cta() {
  __syncwarp();
  asm volatile("barrier.sync 0;" ::: "memory");
}

/// The item that a CTA is working on, in its shared memory.
struct alignas(128) HeldItem {
  KeyMask masks[kMostItemVisits];
  Visit visits[kMostItemVisits];
  KeyMask seen;  // by any visit
  int ticket;
  int first_key;
  int count;
  int kv_head;
  int pass;      // among those of its key head
  bool follows;  // whether its tile overlaps that of the item before

  /// Returns false when no item is left. The whole CTA calls it.
  __device__ bool take_next(const ForwardParams& params, const InvertedIndex& index, int passes_per_head) {
    meet_in_cta();
    if (threadIdx.x == 0) {
      ticket = atomicAdd(&index.counters->tickets, 1);
      seen = {};
    }
    const int items = index.counters->items;
    const int heads_per_item = params.selections.per_query > 1 ? 1 : params.chunk.kv_heads;
    meet_in_cta();
    if (ticket >= items * heads_per_item * passes_per_head) return false;
    const int round = ticket / items;
    const Item* own = index.items + ticket % items;
    const Item item = *own;
    KeyMask any = {};
    for (int i = threadIdx.x; i < item.visits; i += blockDim.x) {
      visits[i] = index.visits[item.first_visit + i];
      const KeyMask mask = masks[i] = index.masks[item.first_visit + i];
#pragma unroll
      for (int word = 0; word < kTileKeys / 32; ++word) any.words[word] |= mask.words[word];
    }
#pragma unroll
    for (int word = 0; word < kTileKeys / 32; ++word) {
      const u32 bits = __reduce_or_sync(kAllLanes, any.words[word]);
      if (lane_index() == 0) atomicOr(&seen.words[word], bits);
    }
    if (threadIdx.x == 0) {
      first_key = item.first_key;
      count = item.visits;
      kv_head = params.chunk.first_head + item.selection + round / passes_per_head;
      pass = round % passes_per_head;
      const int span = params.selections.block_size;
      follows = index.finished && own != index.items && own[-1].selection == item.selection &&
                item.first_key - own[-1].first_key < (index.block_is_tile ? span : kTileKeys);
    }
    meet_in_cta();
    return true;
  }

  /// The first kItemThreads call it. In a deterministic run, `add()` follows that of every earlier item on
  /// these keys. Each warp waits and reports for itself.
  template <class Add>
  __device__ void in_turn(const InvertedIndex& index, Add add) const {
    if (follows) {
      if (lane_index() == 0) await_count(index.finished + ticket - 1, kItemThreads / 32);
      __syncwarp();
    }
    add();
    if (index.finished == nullptr) return;
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) increment_release(index.finished + ticket);
  }

  /// The bits of this warp's 16 keys.
  static __device__ u32 of_warp(const KeyMask& mask) {
    return mask.words[threadIdx.x / 64] >> threadIdx.x / 32 % 2 * 16 & 0xffff;
  }

  /// Adds this warp's 16 rows to `table`, [key, key head, column]. It leaves alone the keys that no visit
  /// saw.
  template <int kWidth>
  __device__ void add_rows(const Accumulator<kWidth>& sums, float factor, float* table, int kv_heads,
                           int columns) const {
    const bool is_odd = lane_index() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_index() / 4 + 8 * half;
      const bool is_seen = of_warp(seen) >> row & 1;
      const i64 key = first_key + threadIdx.x / 32 * 16 + row;
      // Two lanes trade pairs, so that each has four neighbouring columns out of sixteen.
      const int own_column = is_odd * 8 + lane_index() / 2 % 2 * 4;
      float* to = table + (key * kv_heads + kv_head) * columns + own_column;
#pragma unroll
      for (int column = 0; column < kWidth; column += 16) {
        float values[4];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float low = sums[column / 2 + 2 * half + j] * factor;
          const float high = sums[column / 2 + 2 * half + j + 4] * factor;
          const float received = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
          values[j] = is_odd ? received : low;
          values[j + 2] = is_odd ? high : received;
        }
        if (!is_seen || column + own_column >= columns) continue;
#if __CUDA_ARCH__ >= 900
        add_four_floats(to + column, {values[0], values[1], values[2], values[3]});
#else
#pragma unroll
        for (int j = 0; j < 4; ++j) add_float(to + column + j, values[j]);
#endif
      }
    }
  }
};

static_assert(sizeof(HeldItem) == kItemSharedBytes);

}  // namespace foveal::sparse
