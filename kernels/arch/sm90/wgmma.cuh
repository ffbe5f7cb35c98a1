// Asynchronous matrix products of a warpgroup.
#pragma once

#include "arch/sm90/tile.cuh"
#include "arch/sm90/wgmma_instructions.cuh"

namespace foveal::hopper {

/// Keeps the compiler from moving uses of these registers across this point.
template <int kColumns>
__device__ void pin(Accumulator<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kSize>
__device__ void pin(u32 (&words)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

template <int kColumns>
__device__ void pin(Fragment<kColumns>& fragment) {
  pin(fragment.pairs);
}

__device__ inline void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

enum class Sum { kReplace, kAdd };

/// Starts `sums` (+)= a b over `kDepth` terms. The result is there after `wait_products`.
template <class Element, int kDepth, int kWidth, int kRowsA, bool kTransposeA, int kRowsB, bool kTransposeB>
__device__ void start_product(Accumulator<kWidth>& sums, SharedOperand<kRowsA, kTransposeA> a,
                              SharedOperand<kRowsB, kTransposeB> b, Sum sum) {
  if (sum == Sum::kAdd) pin(sums);
  open_product();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    const bool adds = step > 0 || sum == Sum::kAdd;
    if constexpr (kIsFloat8<Element>) {
      static_assert(!kTransposeA && !kTransposeB);
      Wgmma<kWidth>::from_shared_fp8(sums.values, a.descriptor(step), b.descriptor(step), adds);
    } else {
      Wgmma<kWidth>::template from_shared<Element, kTransposeA, kTransposeB>(sums.values, a.descriptor(step),
                                                                             b.descriptor(step), adds);
    }
  }
  commit_product();
}

/// The same with `a` in registers, which must not change until the product has ended.
template <class Element, int kDepth, int kWidth, int kRowsB, bool kTransposeB>
__device__ void start_product(Accumulator<kWidth>& sums, Fragment<kDepth>& a,
                              SharedOperand<kRowsB, kTransposeB> b, Sum sum) {
  if (sum == Sum::kAdd) pin(sums);
  pin(a);
  open_product();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma<kWidth>::template from_registers<Element, kTransposeB>(
        sums.values, a.pairs + 4 * step, b.descriptor(step), step > 0 || sum == Sum::kAdd);
  }
  commit_product();
}

/// Starts `sums` += a [left, right] with narrower instructions; `left` has `kLeftWidth` columns.
template <class Element, int kLeftWidth, int kDepth, int kWidth, int kRowsB>
__device__ void start_split_product(Accumulator<kWidth>& sums, Fragment<kDepth>& a,
                                    SharedOperand<kRowsB, true> left, SharedOperand<kRowsB, true> right) {
  pin(sums);
  pin(a);
  open_product();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    const u32* pairs = a.pairs + 4 * step;
    Wgmma<kLeftWidth>::template from_registers<Element, true>(sums.values, pairs, left.descriptor(step),
                                                              true);
    Wgmma<kWidth - kLeftWidth>::template from_registers<Element, true>(sums.values + kLeftWidth / 2, pairs,
                                                                       right.descriptor(step), true);
  }
  commit_product();
}

/// Waits for all but the last `kPending` products. `results` are the accumulators that this makes readable.
template <int kPending, class... Results>
__device__ void wait_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace foveal::hopper
