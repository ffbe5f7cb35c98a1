// The floating-point formats, from and to their bits. Every NaN that they make is the GPU's.
#pragma once

#include <bit>
#include <cmath>

#include "kernel.hpp"

namespace foveal::simulator {

struct Double {
  static double decode(u64 bits) { return std::bit_cast<double>(bits); }
  static u64 encode(double x) { return std::isnan(x) ? ~u64{0} >> 1 : std::bit_cast<u64>(x); }
};

struct Single {
  static float decode(u64 bits) { return std::bit_cast<float>(static_cast<u32>(bits)); }
  static u64 encode(float x) { return std::isnan(x) ? 0x7fffffff : std::bit_cast<u32>(x); }
};

struct Half {
  static float decode(u64 bits) { return std::bit_cast<_Float16>(static_cast<u16>(bits)); }
  static u64 encode(float x) { return std::isnan(x) ? 0x7fff : std::bit_cast<u16>(static_cast<_Float16>(x)); }
};

struct BFloat {
  static float decode(u64 bits) { return Single::decode(bits << 16); }
  static u64 encode(float x) {
    const u32 bits = std::bit_cast<u32>(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct E4M3 {
  static float decode(u64 bits) {
    const int exponent = static_cast<int>(bits >> 3 & 15);
    const auto fraction = static_cast<float>(bits & 7);
    const float size = (bits & 0x7f) == 0x7f ? NAN
                       : exponent == 0       ? fraction / 512
                                             : std::ldexp(8 + fraction, exponent - 10);
    return (bits & 0x80) != 0 ? -size : size;
  }
  /// It saturates.
  static u64 encode(float x) {
    if (std::isnan(x)) return 0x7f;
    const float size = std::fmin(std::abs(x), 448.F);
    const int exponent = std::ilogb(std::fmax(size, 0x1p-6F));
    const auto steps = static_cast<u64>(std::nearbyint(std::ldexp(size, 3 - exponent)));
    return (std::signbit(x) ? 0x80 : 0) + u64{8} * (exponent + 6) + steps;
  }
};

/// For where speed does not matter. Of a pair, these take and give one half.
inline double decode_float(Type type, u64 bits) {
  if (type.kind == Type::kBFloat) return BFloat::decode(bits);
  if (type.bits == 16 || type.is_pair) return Half::decode(bits);
  return type.bits == 32 ? Single::decode(bits) : Double::decode(bits);
}

inline u64 encode_float(Type type, double x) {
  if (type.bits == 64) return Double::encode(x);
  const auto single = static_cast<float>(x);
  if (type.kind == Type::kBFloat) return BFloat::encode(single);
  return type.bits == 16 || type.is_pair ? Half::encode(single) : Single::encode(single);
}

/// Applies a function of doubles to values of any type, and to both halves of pairs.
template <class Function, class... Bits>
u64 apply_to_floats(Type type, Function function, Bits... bits) {
  const u64 low = encode_float(type, function(decode_float(type, bits)...));
  return type.is_pair ? low | encode_float(type, function(decode_float(type, bits >> 16)...)) << 16 : low;
}

}  // namespace foveal::simulator
