// The element tests that masks are made of. Each sets some of a tile's scores to -inf.
#pragma once

#include "base/fragment.cuh"

namespace foveal {

/// Sets to -inf the columns before `begin` in each of the thread's two rows.
template <int kColumns>
__device__ void mask_before(Accumulator<kColumns>& scores, const int (&begin)[2]) {
  const int own[2] = {begin[0] - fragment_column(), begin[1] - fragment_column()};
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    if (scores.column_of(i) < own[scores.half_of(i)]) scores[i] = -kInfinity;
  }
}

/// Sets to -inf the columns from `end` on.
template <int kColumns>
__device__ void mask_from(Accumulator<kColumns>& scores, const int (&end)[2]) {
  const int own[2] = {end[0] - fragment_column(), end[1] - fragment_column()};
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    if (scores.column_of(i) >= own[scores.half_of(i)]) scores[i] = -kInfinity;
  }
}

/// Sets to -inf each value `i` for which `is_selected(i)` is 0.
template <int kColumns, class IsSelected>
__device__ void mask_unselected(Accumulator<kColumns>& scores, IsSelected is_selected) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    if (!is_selected(i)) scores[i] = -kInfinity;
  }
}

/// Sets to -inf the columns before `begin` and from `end` on. One instruction turns several bits into
/// predicates, so this is cheaper than a comparison for each score. It leaves the columns before `kFirst`,
/// a multiple of 8, as they are.
template <int kFirst = 0, int kColumns>
__device__ void mask_outside(Accumulator<kColumns>& scores, const int (&begin)[2], const int (&end)[2]) {
  static_assert(kColumns <= 128, "a row's bits must fit in a word");
  const auto bits_from = [](int column) {
    const u32 own = larger(column - fragment_column(), 0);
    return __funnelshift_lc(0, ~0u, own / 8 * 2 + smaller(own % 8, 2u));
  };
  const u32 words[2] = {anew(bits_from(begin[0]) & ~bits_from(end[0])),
                        anew(bits_from(begin[1]) & ~bits_from(end[1]))};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int bit = kFirst / 4; bit < kColumns / 4; ++bit) {
      if (!(words[half] & 1u << bit)) scores[bit / 2 * 4 + 2 * half + bit % 2] = -kInfinity;
    }
  }
}

}  // namespace foveal
