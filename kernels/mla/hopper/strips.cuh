// How dKV passes, a panel at a time, from a warp of the scorer to the same warp of the summer.
//
// Additions travel best when neighbouring lanes cover a whole line, but an accumulator gives four lanes only
// 32 bytes of a row. A panel is therefore rounded to 16 bits and turned round in shared memory, as two
// strips.
#pragma once

#include "arch/sm90/cluster.cuh"
#include "mla/hopper/keys.cuh"

namespace foveal::hopper {

/// 128 bytes of the table's rows.
inline constexpr int kStripColumns = kPanelColumns / 2;

/// A lane's part of a warp's 16 rows of a strip, where `kRowLanes` neighbouring lanes, 8 or 16, share a row.
template <int kRowLanes>
struct TurnedStrip {
  static constexpr int kRows = kRowLanes / 2;
  static constexpr int kRowPairs = kStripColumns / 2 / kRowLanes;
  static constexpr int kSize = kRows * kRowPairs;

  u32 pairs[kSize];  // of neighbouring columns, row by row

  static __device__ int row(int i) { return 32 / kRowLanes * i + lane_index() / kRowLanes; }
  static __device__ int column() {
    return lane_index() % 4 * 8 + lane_index() % kRowLanes / 4 * 2 * kRowPairs;
  }
};

/// A warp's use of a ring of two panels. Each warp of the scorer has its own 16 rows of them, and its own
/// barriers. Both ends count the messages from 0.
///
/// A block on its own passes both strips of a panel. In a pair, strip i goes to block i, whose summer thus
/// gets the same columns from both scorers.
template <bool kPaired, int kRowLanes>
class Passage {
 public:
  using Turned = TurnedStrip<kRowLanes>;

  __device__ Passage(MlaPanel (&stages)[2], Ring<2> (&rings)[4])
      : start_(shared_address(&warp_rows(stages[0], warp_index() % 4))), ring_(rings[warp_index() % 4]) {}

  __device__ void await_room(u32 message) const { ring_.wait_free(message); }

  __device__ void put(u32 message, const Fragment<kPanelColumns>& panel) const {
    if constexpr (kPaired) {
      // A branch takes fewer instructions than to choose each word.
      if (cluster_rank() == 0) {
        send(message, panel, 1);
        store(message, panel, 0, 0);
      } else {
        send(message, panel, 0);
        store(message, panel, 1, 0);
      }
      __syncwarp();
      ring_.filled(message).arrive_expecting_as_warp(kStripBytes);
    } else {
      store(message, panel, 0, 0);
      store(message, panel, 1, 1);
      __syncwarp();
      ring_.filled(message).arrive_as_warp();
    }
  }

  /// Takes the place of `put` where the scorer has filled the stage with something else.
  __device__ void pass(u32 message) const { ring_.filled(message).arrive_as_warp(); }

  /// Takes the place of `read` for such a message, since every phase of a barrier must be waited for.
  __device__ void skip(u32 message) const { ring_.wait_filled(message); }

  /// Waits for a message, and starts to read it.
  __device__ void read(Turned (&strips)[2], u32 message) const {
    if constexpr (kPaired) {
      ring_.filled(message).wait_for_peer(message / 2);
    } else {
      ring_.wait_filled(message);
    }
    const u32 lane = lane_index();
    const u32 chunk = kRowLanes == 8 ? lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2 : lane;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load_matrices(strips[slot].pairs + 4 * half, address(message, slot, half, chunk));
    }
  }

  /// After the last two of all `messages` nobody waits for room, and the peer may have ended.
  ///
  /// An arrival at the peer can overtake the reads of `strips`, and a fence would wait for the additions too.
  /// Its address therefore depends on a word from each read. No compiler can know that blockIdx.y is 0.
  __device__ void release(u32 message, u32 messages, const Turned (&strips)[2] = {}) const {
    if (message + 2 >= messages) return;
    __syncwarp();
    if constexpr (kPaired) {
      const u32 words = strips[0].pairs[0] & strips[0].pairs[4] & strips[1].pairs[0] & strips[1].pairs[4];
      Peer(cluster_rank() ^ 1).arrive_as_warp(ring_.released(message), words & blockIdx.y);
    }
    ring_.release(message);
  }

 private:
  static constexpr u32 kStripBytes = kMlaWarpKeys * kStripColumns * 2;

  // A lane's four pairs of one row are a chunk of 16 bytes, so `ldmatrix` spreads them over four lanes. Where
  // a matrix takes every other chunk, the swizzle keeps it free of bank conflicts.
  __device__ u32 address(u32 message, int slot, int half, u32 chunk) const {
    const u32 swizzle = kRowLanes == 8 ? chunk / 8 % 2 : 0;
    return start_ + message % 2 * MlaPanel::kBytes + slot * kStripBytes + half * (kStripBytes / 2) +
           16 * (chunk ^ swizzle);
  }

  static __device__ uint4 chunk(const Fragment<kPanelColumns>& panel, int strip, int half) {
    const u32* pairs = panel.pairs + 8 * strip + half;
    return {pairs[0], pairs[2], pairs[4], pairs[6]};
  }

  __device__ void store(u32 message, const Fragment<kPanelColumns>& panel, int strip, int slot) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 words = chunk(panel, strip, half);
      asm volatile(
          "st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address(message, slot, half, lane_index())),
          "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
          : "memory");
    }
  }

  __device__ void send(u32 message, const Fragment<kPanelColumns>& panel, int strip) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Peer(strip).send(address(message, 1, half, lane_index()), chunk(panel, strip, half),
                       ring_.filled(message));
    }
  }

  u32 start_;
  Ring<2>& ring_;
};

}  // namespace foveal::hopper
