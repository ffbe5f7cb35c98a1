// The tables with which the device divides a packed batch between the two routes of latent attention. They
// are written as those of blocks.hpp are. Shared by host and device.
#pragma once

#include "base/integer.hpp"

namespace foveal {

/// A GEMM skips tokens in tiles of this many.
inline constexpr int kLiveTileTokens = 128;

/// The early tokens, which are among the first `limit` of their sequence, or the late ones. Padding is
/// neither.
struct RouteTokens {
  const int* starts;  // as `causal_ranges` writes them
  const int* ends;
  int tokens;
  int limit;
  bool is_late;

  bool holds(int token) const {
    const int keys = ends[token] - starts[token];
    return keys > 0 && (keys > limit) == is_late;
  }
};

/// A route's part of a selection, and the tiles in which it has tokens.
struct RouteTable {
  RouteTokens route;
  const int* given;  // [token, slot]
  int slots;
  int* selection;  // the other tokens get no keys
  int* live;       // [tile], zero at first
  int* any;        // likewise: whether the route has a token at all

  int rows() const { return route.tokens; }

  void write(int row, int lane, int lanes) const {
    const bool is_held = route.holds(row);
    if (is_held && lane == 0) live[row / kLiveTileTokens] = *any = 1;
    for (i64 at = i64{row} * slots + lane; at < (i64{row} + 1) * slots; at += lanes)
      selection[at] = is_held ? given[at] : -1;
  }
};

/// Copies the rows of a route's tokens. A row is divided into `parts`, each of which has a warp.
struct RouteCopyTable {
  static constexpr int kPartBytes = 4096;

  RouteTokens route;
  const unsigned char* from;
  unsigned char* to;
  i64 row_bytes;
  bool is_aligned;  // to 16 bytes: both pointers, and `row_bytes`

  int parts() const { return static_cast<int>(ceil_div<i64>(row_bytes, kPartBytes)); }
  int rows() const { return route.tokens * parts(); }

  void write(int row, int lane, int lanes) const {
    const int token = row / parts();
    if (!route.holds(token)) return;
    const i64 begin = token * row_bytes + i64{row % parts()} * kPartBytes;
    const i64 end = smaller(begin + kPartBytes, (token + 1) * row_bytes);
#ifdef __CUDA_ARCH__
    if (is_aligned) {
#pragma unroll 8
      for (i64 at = begin + 16 * lane; at < end; at += 16 * lanes)
        *reinterpret_cast<uint4*>(to + at) = __ldg(reinterpret_cast<const uint4*>(from + at));
      return;
    }
#endif
    for (i64 at = begin + lane; at < end; at += lanes) to[at] = from[at];
  }
};

/// How many early tokens each sequence has at most.
struct EarlyLengthTable {
  const int* used;  // may be null
  int sequences;
  int limit;
  int* lengths;

  int rows() const { return sequences; }

  void write(int row, int lane, int /*lanes*/) const {
    if (lane == 0) lengths[row] = used != nullptr ? smaller(used[row], limit) : limit;
  }
};

}  // namespace foveal
