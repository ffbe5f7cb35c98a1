// Exchanges between the blocks of a cluster, through one another's shared memory.
#pragma once

#include "arch/sm90/sync.cuh"

namespace foveal::hopper {

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// 1 in a launch without clusters.
__device__ inline int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

/// Every thread of a cluster calls this once its block's barriers are initialised, and may then use those of
/// the other blocks. It orders nothing else, and so does not wait for earlier accesses to global memory.
__device__ inline void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/// Another block of the cluster. Its objects are named by the addresses of this block's own.
class Peer {
 public:
  __device__ explicit Peer(int rank) : rank_(rank) {}

  /// Writes 16 bytes, which count towards those that `received` expects.
  __device__ void send(u32 address, const uint4& words, const Barrier& received) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::
            "r"(map(address)),
        "r"(map(received.address())), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  }

  /// One arrival for a whole warp. It is no fence, but it cannot leave before `zero` has been computed.
  __device__ void arrive_as_warp(const Barrier& barrier, u32 zero = 0) const {
    const u32 address = map(barrier.address() + zero);
    if constexpr (Barrier::kParts > 1) {  // Each lane makes one of the parts.
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
              "r"(address)
          : "memory");
    }
  }

 private:
  __device__ u32 map(u32 address) const {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_));
    return address;
  }

  int rank_;
};

}  // namespace foveal::hopper
