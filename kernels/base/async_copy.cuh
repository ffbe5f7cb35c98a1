// Copies from global to shared memory that run in the background, 16 bytes a thread.
#pragma once

#include "base/integer.hpp"

namespace foveal {

/// If `exists` is false, it reads nothing and writes zeros.
__device__ inline void copy_chunk(u32 to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(u32{exists})
      : "memory");
}

/// The same for 4 bytes.
__device__ inline void copy_word(u32 to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(to),
      "l"(from), "r"(u32{exists})
      : "memory");
}

/// Copies 8 bytes that exist.
__device__ inline void copy_two_words(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

/// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the last `kPending` groups.
template <int kPending = 0>
__device__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace foveal
