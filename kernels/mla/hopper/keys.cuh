// The widths of latent attention, and the loading of a tile of its keys.
#pragma once

#include "arch/sm90/tma.cuh"
#include "attention/hopper/gather.cuh"
#include "mla/hopper/params.hpp"

namespace foveal::hopper {

template <class Element_, int kKeyDim_, int kValueDim_>
struct MlaTraits {
  using Element = Element_;
  static constexpr int kKeyDim = kKeyDim_;
  static constexpr int kValueDim = kValueDim_;
  static constexpr int kKeyPanels = ceil_div(kKeyDim, kPanelColumns);
  static constexpr int kValuePanels = ceil_div(kValueDim, kPanelColumns);
};

/// Each four lanes of a warpgroup hold two heads of an accumulator.
__device__ inline int quad_index() { return threadIdx.x % kWarpgroupThreads / 4; }

using foveal::anew;

/// Like `anew` of a number, for the addresses within a tile.
template <int kRows, int kColumns>
__device__ Tile<kRows, kColumns>& anew(Tile<kRows, kColumns>& tile) {
  return (&tile)[anew(0)];
}

/// A panel of any of the tiles: they all have 64 rows.
using MlaPanel = Tile<kMlaKeys, kPanelColumns>;

template <int kColumns>
__device__ MlaPanel& panel_of(Tile<kMlaKeys, kColumns>& tile, int panel) {
  return reinterpret_cast<MlaPanel*>(&tile)[panel];
}

/// The rows of a panel that belong to this warp.
__device__ inline Tile<kMlaWarpKeys, kPanelColumns>& warp_rows(MlaPanel& panel,
                                                               int warp = threadIdx.x / 32 % 4) {
  return reinterpret_cast<Tile<kMlaWarpKeys, kPanelColumns>*>(&panel)[warp];
}

/// Lets the compiler keep a query's keys in uniform registers.
__device__ inline UsedKeys read_used_keys(const UsedKeys& stored) {
  const UsedKeys used = stored;
  // Only a reduction puts its result there at once.
  const auto move = [](u32 word) { return __reduce_or_sync(kAllLanes, word); };
  const u64 list = reinterpret_cast<u64>(used.list);
  return {reinterpret_cast<const int*>(u64{move(list >> 32)} << 32 | move(list)),
          static_cast<int>(move(used.first)), static_cast<int>(move(used.count))};
}

/// A warp's 16 keys of one tile: those of its rows in an accumulator. Slots past the last have key -1.
class WarpKeys {
 public:
  WarpKeys() = default;

  /// The row of the tile whose key a thread holds.
  static __device__ int row(u32 thread = threadIdx.x) {
    return thread / 32 % 4 * kMlaWarpKeys + thread % kMlaWarpKeys;
  }

  /// Starts to read the keys of the tile from `slot`. They are first needed by a copy, so it can run ahead.
  __device__ WarpKeys(const UsedKeys& used, int slot, u32 thread = threadIdx.x) {
    slot += row(thread);
    key_ = slot < used.count ? used.first + slot : -1;
    // A branch here would make the compiler take its callers' loops for divergent.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.s32 %0, [%1]; }"
                 : "+r"(key_)
                 : "l"(used.list + slot), "r"(u32{slot < used.count && used.list != nullptr}));
  }

  /// Slots past the last get the warp's first key, which is -1 only if it has none.
  __device__ WarpKeys padded() const {
    WarpKeys keys;
    const int first = (*this)[0];
    keys.key_ = key_ >= 0 ? key_ : first;
    return keys;
  }

  /// That of the thread's `row`.
  __device__ int own() const { return key_; }

  /// The whole warp calls it.
  __device__ int operator[](int row) const { return __shfl_sync(kAllLanes, key_, row); }

  /// Starts to fill the warp's rows of the panels from `kBegin` to `kEnd`; `arrive_after_gathers(filled)`
  /// must follow. What the table lacks becomes zeros, so that no other key's NaN can reach a product.
  template <class Traits, int kBegin, int kEnd, int kColumns>
  __device__ void load(Tile<kMlaKeys, kColumns>& tile, Barrier& filled, const MlaParams& params,
                       bool is_range, u32 thread = threadIdx.x) const {
    if (is_range && __all_sync(kAllLanes, key_ >= 0)) {
      using Box = Tile<kMlaWarpKeys, kPanelColumns>;
      const int first_key = (*this)[0];
      const int warp = warp_index() % 4;
      if (elect_one()) {
        filled.expect((kEnd - kBegin) * Box::kBytes);
#pragma unroll
        for (int panel = kBegin; panel < kEnd; ++panel) {
          load_tile<Reads::kMany>(warp_rows(panel_of(tile, panel), warp), filled, params.kv_map, 0, 0,
                                  first_key, panel * kPanelColumns);
        }
      }
      __syncwarp();
      return;
    }

    // Eight lanes copy each row. Four rows further down, the swizzle flips one bit of the address.
    const u32 chunk = thread % 8;
    const u32 row = thread % 32 / 8;
    const u32 first_to =
        tile.panel_address(0) + (thread / 32 % 4 * kMlaWarpKeys + row) * 128 + (chunk ^ row) * 16;
    const char* table = reinterpret_cast<const char*>(params.kv.data) + 16 * chunk;
#pragma unroll
    for (int i = 0; i < kMlaWarpKeys / 4; ++i) {
      const int key = (*this)[row + 4 * i];
      const u16* from =
          reinterpret_cast<const u16*>(table + static_cast<u32>(key) * u64(2 * params.kv.stride));
      const u32 to = (first_to ^ i % 2 * 64) + 4 * i * 128;
#pragma unroll
      for (int panel = kBegin; panel < kEnd; ++panel) {
        const int column = panel * kPanelColumns;
        const bool is_inside =
            column + kPanelColumns <= Traits::kKeyDim || column + 8 * chunk < Traits::kKeyDim;
        copy_chunk(to + panel * MlaPanel::kBytes, from + column, key >= 0 && is_inside);
      }
    }
  }

 private:
  int key_;  // of row `lane mod 16`
};

}  // namespace foveal::hopper
