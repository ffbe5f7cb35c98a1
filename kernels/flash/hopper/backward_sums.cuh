// The two ways between the query warpgroup and the fp32 accumulation buffer of dQ in global memory.
//
// A block's visits are numbered as turns, and turn t belongs to writer t mod kSumWriters. If the visit hands
// its partial sum on, the query warpgroup calls `put` for each piece. The writer calls `deposit` once the sum
// may be changed, and that returns when the partial sum is in. A fresh one is stored, not added.
//
// If the visit ends the sum, the writer calls `fetch` once all other partial sums are in, and the query
// warpgroup calls `take` for each piece. A fresh sum is zero.
#pragma once

#include "arch/sm90/tma.cuh"
#include "flash/hopper/params.hpp"

namespace foveal::hopper::backward {

/// 64 rows of sums in the order of the registers that hold them: four at a time, thread by thread.
template <int kColumns>
struct alignas(128) SumPiece {
  using Piece = Accumulator<kColumns>;
  static constexpr int kQuads = Piece::kSize / 4;
  float4 quads[kQuads][kWarpgroupThreads];

  static __device__ auto& own(auto& of_threads) { return of_threads[threadIdx.x % kWarpgroupThreads]; }
  static __device__ float4 quad(const Piece& piece, int i) {
    return {piece[4 * i], piece[4 * i + 1], piece[4 * i + 2], piece[4 * i + 3]};
  }
  static __device__ void set_quad(Piece& piece, int i, float4 quad) {
    piece[4 * i] = quad.x, piece[4 * i + 1] = quad.y, piece[4 * i + 2] = quad.z, piece[4 * i + 3] = quad.w;
  }

  /// Reads what other blocks have written.
  __device__ void load(Piece& piece, bool is_fresh) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) set_quad(piece, i, is_fresh ? float4{} : __ldcg(&own(quads[i])));
  }

  __device__ void add(const Piece& piece, bool is_fresh) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 partial = quad(piece, i);
      if (is_fresh) {
        __stcg(&own(quads[i]), partial);
      } else {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&own(quads[i])), "f"(partial.x),
                     "f"(partial.y), "f"(partial.z), "f"(partial.w)
                     : "memory");
      }
    }
  }

  /// Spares L2 the writing of a dead sum to device memory. Each lane drops lines that its warp has loaded.
  __device__ void discard() {
    const u32 thread = thread_index_anew() % kWarpgroupThreads;
#pragma unroll
    for (u32 first = 0; first < kQuads; first += 8) {
      const u32 quad = first + thread % 8;
      if (quad < kQuads)
        asm volatile("discard.global.L2 [%0], 128;" ::"l"(&quads[quad][thread / 8 * 8]) : "memory");
    }
  }
};

/// Through `kSlots` pieces of shared memory and TMA, which is the faster way.
///
/// With a single slot, the query warpgroup would wait for TMA after every piece. It adds every second piece
/// from its registers instead, while TMA reads the one before.
template <class Sums, int kPieces, int kSlots>
class SumRoute {
 public:
  /// What a role remembers of the barriers that only some turns use: a bit for each writer.
  using Phases = u32;

  __device__ void init() {
    for (int use = 0; use < kUses; ++use) {
      Barriers& barriers = barriers_[use];
      barriers.vacated.init(kWarps);
      barriers.staged.init(kWarps);
      barriers.fetched.init(1);
      if (use < kSlots) barriers.vacated.arrive_for(kWarps);
    }
    if constexpr (kAlternates)
      for (Barrier& permit : permits_) permit.init(1);
  }

  __device__ void put(u32 turn, int piece, const Sums::Piece& partial, Sums* sum, bool is_fresh) {
    Barriers& barriers = of(turn, piece);
    if (is_direct(piece)) {
      if (piece == 1) permits_[turn % kSumWriters].wait(turn / kSumWriters);
      sum[piece].add(partial, is_fresh);
    } else {
      Sums& to = slot(turn, piece);
      barriers.vacated.wait(turn / kSumWriters);
#pragma unroll
      for (int i = 0; i < Sums::kQuads; ++i) Sums::own(to.quads[i]) = Sums::quad(partial, i);
      if constexpr (!kWriterFences) fence_shared_for_async();
    }
    __syncwarp();
    barriers.staged.arrive_as_warp();
  }

  __device__ void deposit(u32 turn, Sums* sum, bool is_fresh, Phases& phases) {
    begin(turn);
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const Sums* from = &slot(turn, piece);
      Barrier& vacated = next_in_slot(turn, piece).vacated;
      of(turn, piece).staged.wait(phases);
      if (!is_direct(piece)) {
        if constexpr (kWriterFences) fence_shared_for_async();
        if (is_fresh) {
          store_bytes(sum + piece, from, sizeof(Sums));
        } else {
          add_floats(sum + piece, from, sizeof(Sums));
        }
        commit_stores();
        wait_stores_read();
      }
      vacated.arrive_for(kWarps);
    }
    phases ^= 1;
    wait_stores_done();
    fence_global_for_async();
  }

  __device__ void fetch(u32 turn, const Sums* sum, bool is_fresh) {
    begin(turn);
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      Barriers& barriers = of(turn, piece);
      barriers.vacated.wait(turn / kSumWriters);
      barriers.fetched.arrive_expecting(is_fresh ? 0 : sizeof(Sums));
      if (!is_fresh) load_bytes(&slot(turn, piece), barriers.fetched, sum + piece, sizeof(Sums));
    }
  }

  __device__ void take(u32 turn, int piece, Sums::Piece& total, const Sums*, bool is_fresh, Phases& phases) {
    of(turn, piece).fetched.wait(phases >> turn % kSumWriters);
#pragma unroll
    for (int i = 0; i < Sums::kQuads; ++i)
      Sums::set_quad(total, i, is_fresh ? float4{} : Sums::own(slot(turn, piece).quads[i]));
    fence_shared_for_async();  // Without it, the next fetch does overtake these reads.
    __syncwarp();
    next_in_slot(turn, piece).vacated.arrive_as_warp();
    if (piece == kPieces - 1) phases ^= 1 << turn % kSumWriters;
  }

 private:
  static constexpr int kWarps = kWarpgroupThreads / 32;
  static constexpr int kUses = kSumWriters * kPieces;  // of a slot, in a round of the writers
  static_assert(kSlots <= kUses, "a writer could miss a phase");
  static constexpr bool kAlternates = kSlots == 1 && kPieces > 1;
  // Either side of `staged` may order the slot's writes before TMA's read. With many pieces, the query
  // warpgroup has less time for that than the writer.
  static constexpr bool kWriterFences = kPieces > 2;

  /// They belong to a writer's piece and not to a slot, of whose phases a writer would see too few.
  struct Barriers {
    Barrier vacated;
    Barrier staged;
    Barrier fetched;
  };

  static __device__ bool is_direct(int piece) { return kAlternates && piece % 2 == 1; }

  /// The writer has waited for the earlier partial sums.
  __device__ void begin(u32 turn) {
    if constexpr (kAlternates) permits_[turn % kSumWriters].arrive();
    fence_global_for_async();
  }

  __device__ Sums& slot(u32 turn, u32 piece) { return slots_[(turn * kPieces + piece) % kSlots]; }
  __device__ Barriers& of(u32 turn, u32 piece) { return barriers_[turn % kSumWriters * kPieces + piece]; }
  __device__ Barriers& next_in_slot(u32 turn, u32 piece) {
    return barriers_[(turn * kPieces + piece + kSlots) % kUses];
  }

  Sums slots_[kSlots];
  Barriers barriers_[kUses];
  Barrier permits_[kSumWriters];  // to add from the registers
};

/// Straight from the registers, where shared memory has no room.
template <class Sums, int kPieces>
class SumRoute<Sums, kPieces, 0> {
 public:
  struct Phases {};

  __device__ void init() { permits_.init(1, 4); }

  __device__ void put(u32 turn, int piece, const Sums::Piece& partial, Sums* sum, bool is_fresh) {
    if (piece == 0) permits_.wait_filled(turn);
    sum[piece].add(partial, is_fresh);
    __syncwarp();
    if (piece == kPieces - 1) permits_.release(turn);
  }

  __device__ void deposit(u32 turn, Sums* sum, bool is_fresh, Phases&) { fetch(turn, sum, is_fresh); }

  __device__ void fetch(u32 turn, const Sums*, bool) {
    permits_.filled(turn).arrive();
    permits_.released(turn).wait(turn / kSumWriters);
  }

  __device__ void take(u32 turn, int piece, Sums::Piece& total, const Sums* sum, bool is_fresh, Phases&) {
    if (piece == 0) {
      permits_.wait_filled(turn);
      __syncwarp();
      permits_.release(turn);
    }
    sum[piece].load(total, is_fresh);
  }

 private:
  Ring<kSumWriters> permits_;
};

}  // namespace foveal::hopper::backward
