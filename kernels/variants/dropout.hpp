// Which weights dropout keeps. Shared by the CPU and both GPU back ends, which therefore drop the same ones.
//
// The draws are Philox 2x32 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"). One call serves
// the eight pairs that a thread holds of 16 queries by 16 keys: the queries i and i + 8, by the keys j, j +
// 1, j + 8 and j + 9. Each pair gets 7 bits. They are compared with 128 p, which the call rounds up or down
// at random, so that the chance is p itself. Two pairs of one call thus have a covariance of at most 2^-16.
#pragma once

#include "base/integer.hpp"

namespace foveal {

inline constexpr u32 kEveryByte = 0x01010101;

/// 128 p, for the probability p of a drop.
struct DropoutRate {
  u32 whole;
  u32 fraction;  // in units of 2^-32

  static constexpr DropoutRate of(double p) {
    const auto fixed = static_cast<u64>(p * 0x1p39);
    return {static_cast<u32>(fixed >> 32), static_cast<u32>(fixed)};
  }
};

struct Dropout {
  const i64* seed;
  DropoutRate rate;
  float factor;  // on the weights that stay
};

/// The top bit of each byte is set if its weight is kept.
struct DropoutDraws {
  u32 words[2];  // for the keys j and j + 1, and for those 8 further

  /// Of a query's number and a key's, it reads only the bits in which the eight pairs differ.
  constexpr bool keeps(int query, int key) const {
    const u32 word = (key & 8) != 0 ? words[1] : words[0];
    return (word >> (16 * (key & 1) + (query & 8) + 7) & 1) != 0;
  }
};

/// The draws of one head of one sequence.
struct DropoutStream {
  u32 key;
  u32 salt;

  /// A call's streams are numbered head by head. Seeds that differ little, such as 1 and 2, are scattered
  /// first, so that they share no stream.
  static constexpr DropoutStream of(i64 seed, int sequence, int heads, int head) {
    u64 bits = static_cast<u64>(seed) * 0x9e3779b97f4a7c15;
    bits ^= bits >> 32;
    return {static_cast<u32>(bits) + static_cast<u32>(sequence) * heads + head, static_cast<u32>(bits >> 32)};
  }

  constexpr DropoutStream after(int heads) const { return {key + heads, salt}; }

  /// For the query i and the key j of the eight pairs.
  constexpr DropoutDraws draw(DropoutRate rate, u32 first_query, u32 first_key) const {
    constexpr int kRounds = 7;
    u32 left = first_key;
    u32 right = first_query ^ salt;
    u32 dither = 0;
    for (u32 round = 0; round < kRounds; ++round) {
      const u64 product = u64{left} * 0xd256d193;
      dither = right;
      left = static_cast<u32>(product >> 32) ^ (key + round * 0x9e3779b9) ^ right;
      right = static_cast<u32>(product);
    }
    // A byte's 7 bits carry into its top bit if they reach the threshold.
    const u32 lift = (128 - rate.whole) * kEveryByte;
    const u32 own_lift = dither < rate.fraction ? lift - kEveryByte : lift;
    return {{(left & 0x7f * kEveryByte) + own_lift, (right & 0x7f * kEveryByte) + own_lift}};
  }

  /// The draws of the call that serves a pair.
  constexpr DropoutDraws draw_around(DropoutRate rate, int query, int key_index) const {
    return draw(rate, query & ~8, key_index & ~9);
  }
};

}  // namespace foveal
