// Dropout's pattern for a tile of weights in registers.
#pragma once

#include "base/fragment.cuh"
#include "variants/dropout.hpp"

namespace foveal {

/// One bit for each of a thread's values of an accumulator. At first all are kept.
template <int kColumns, bool kRowsAreKeys>
class KeptWeights {
 public:
  __device__ KeptWeights() {
#pragma unroll
    for (u32& word : words_) word = ~0u;
  }

  /// The whole warp calls it, and the work is done here and not where the bits are used. `row` is the first
  /// of the thread's two, and `column` the tile's first; both count from the start of the sequence.
  __device__ KeptWeights(const DropoutStream& stream, DropoutRate rate, int row, int column) {
#pragma unroll
    for (u32& word : words_) word = 0;
    // A thread always draws for pairs as they lie in the forward, where the rows are queries.
    const int query = kRowsAreKeys ? column + row % 8 : row;
    const int key = (kRowsAreKeys ? row & ~15 : column) + fragment_column();
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      const DropoutDraws draws = kRowsAreKeys ? stream.draw(rate, query + 16 * block, key)
                                              : stream.draw(rate, query, key + 16 * block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int bit = 2 * (block % 4) + half;
        words_[block / 4] |= draws.words[half] >> (7 - bit) & kEveryByte << bit;
      }
    }
#pragma unroll
    for (u32& word : words_) word = anew(kRowsAreKeys ? transpose_pairs(word) : word);
  }

  __device__ bool has(int i) const { return words_[i / 32] >> (8 * byte_of(i) + bit_of(i)) & 1; }

  /// Zeroes the others.
  __device__ void apply(Accumulator<kColumns>& weights) const { merge(weights, {}); }

  /// The same once they are rounded, two at a time.
  __device__ void apply(Fragment<kColumns>& weights) const {
#pragma unroll
    for (int i = 0; i < 2 * weights.kSize; i += 2) weights.pairs[i / 2] &= mask(i, i + 1);
  }

  /// Replaces the others by those of `dropped`.
  __device__ void merge(Accumulator<kColumns>& values, const Accumulator<kColumns>& dropped) const {
    KeptWeights own = *this;
#pragma unroll
    for (u32& word : own.words_) word = anew(word);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) {
      const u32 mask = own.mask(i, i);
      values[i] = __uint_as_float(__float_as_uint(values[i]) & mask | __float_as_uint(dropped[i]) & ~mask);
    }
  }

 private:
  static constexpr int byte_of(int i) { return 2 * (i % 2) + (kRowsAreKeys ? i / 4 : i / 2) % 2; }
  static constexpr int bit_of(int i) { return 2 * (i / 8 % 4) + (kRowsAreKeys ? i / 2 : i / 4) % 2; }

  /// Its low half is all ones if value `low` is kept, and likewise its high half. Predicates would take more
  /// instructions, since there are only seven.
  __device__ u32 mask(int low, int high) const {
    constexpr u32 kSpreadsSign = 0x8888;
    u32 bits = words_[low / 32] << (7 - bit_of(low));
    asm("prmt.b32 %0, %0, 0, %1;"
        : "+r"(bits)
        : "r"(kSpreadsSign | 0x11 * byte_of(low) | 0x1100 * byte_of(high)));
    return bits;
  }

  u32 words_[ceil_div(kColumns, 64)];
};

}  // namespace foveal
