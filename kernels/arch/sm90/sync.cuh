// Barriers, and the rings of buffers that warps hand to one another through them.
#pragma once

#include "base/block.cuh"

namespace foveal::hopper {

/// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

/// An mbarrier. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals * kParts));
  }

  __device__ void arrive() {
    pad_arrival();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_for(int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals * kParts)
                 : "memory");
  }

  /// One arrival for a whole warp.
  __device__ void arrive_as_warp() {
    pad_arrival_by_lanes();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address())
        : "memory");
  }

  /// Announces bytes without arriving.
  __device__ void expect(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    pad_arrival();
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting_as_warp(u32 bytes) {
    pad_arrival_by_lanes();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], "
        "%1; }" ::"r"(address()),
        "r"(bytes)
        : "memory");
  }

  /// Waits for the end of phase number `phase`, which is the current phase or the one before it.
  __device__ void wait(u32 phase) {
    spin_until([&] {
      u32 ended;
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
      return ended;
    });
  }

  /// The same, for bytes that another block of the cluster writes to this one's shared memory.
  __device__ void wait_for_peer(u32 phase) {
    spin_until([&] {
      u32 ended;
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
      return ended;
    });
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  }

  __device__ u32 address() const { return shared_address(&state_); }

  /// Makes all but the last part of one arrival.
  __device__ void pad_arrival(u32 parts = kParts - 1) {
    if constexpr (kParts > 1)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(parts) : "memory");
  }

 private:
  friend class Peer;

  // compute-sanitizer's racecheck does not see that an elected lane arrives for its whole warp. With
  // FOVEAL_RACECHECK defined, an arrival has 32 parts, so that each lane can make one.
#ifdef FOVEAL_RACECHECK
  static constexpr int kParts = 32;
#else
  static constexpr int kParts = 1;
#endif

  __device__ void pad_arrival_by_lanes() {
    if constexpr (kParts > 1) {
      if (!elect_one()) pad_arrival(1);
      __syncwarp();
    }
  }

  u64 state_;
};

/// The barriers of `kStages` buffers used in turn. Both sides count uses from 0; use `n` has stage(n).
template <int kStages>
class Ring {
 public:
  __device__ void init(int fill_arrivals, int release_arrivals) {
    for (int i = 0; i < kStages; ++i) {
      filled_[i].init(fill_arrivals);
      released_[i].init(release_arrivals);
    }
  }

  static __device__ u32 stage(u32 use) { return use % kStages; }

  __device__ void wait_free(u32 use) { released(use).wait(use / kStages + 1); }
  __device__ Barrier& filled(u32 use) { return filled_[stage(use)]; }
  __device__ void wait_filled(u32 use) { filled(use).wait(use / kStages); }
  __device__ Barrier& released(u32 use) { return released_[stage(use)]; }
  /// One arrival for a whole warp.
  __device__ void release(u32 use) { released(use).arrive_as_warp(); }

  /// Waits for the buffer, and returns the barrier for the copies of `bytes` that will fill it.
  __device__ Barrier& acquire(u32 use, u32 bytes) {
    wait_free(use);
    filled(use).arrive_expecting(bytes);
    return filled(use);
  }

 private:
  Barrier filled_[kStages];
  Barrier released_[kStages];
};

/// Messages to several warps. A message stays readable until every reader has released it.
template <class Message, int kSlots>
class Mailbox {
 public:
  /// Each of a message's `writers` threads sends it.
  __device__ void init(int reader_warps, int writers = 1) { ring_.init(writers, reader_warps); }

  /// The slot in which to write message `n` before `send(n)`.
  __device__ Message& draft(u32 n) {
    ring_.wait_free(n);
    return slots_[ring_.stage(n)];
  }
  __device__ void send(u32 n) { ring_.filled(n).arrive(); }

  __device__ const Message& receive(u32 n) {
    ring_.wait_filled(n);
    return (*this)[n];
  }
  __device__ const Message& operator[](u32 n) const { return slots_[ring_.stage(n)]; }
  __device__ void release(u32 n) {
    __syncwarp();
    ring_.release(n);
  }

  /// For a reader that is a single thread: calls `handle(n, message)` until a message `is_stop()`.
  template <class Handler>
  __device__ void for_each(Handler handle) {
    for (u32 n = 0; !receive(n).is_stop(); ++n) {
      handle(n, (*this)[n]);
      ring_.released(n).arrive();
    }
  }

 private:
  Message slots_[kSlots];
  Ring<kSlots> ring_;
};

/// Orders the writes to shared memory that this thread has made or waited for, those of `cp.async` among
/// them, before reads by the tensor cores or TMA.
__device__ inline void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders ordinary accesses to global memory with those of TMA, both ways.
__device__ inline void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Moves registers between the warpgroups of a block. Every thread of the warpgroup calls it.
template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace foveal::hopper
