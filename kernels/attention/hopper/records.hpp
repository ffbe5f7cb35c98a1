// What latent attention's forward can leave of its probabilities, for the indexer's target. Shared by host
// and device.
#pragma once

#include "base/integer.hpp"

namespace foveal::hopper {

/// One tile of a work item. An item's record 0 has only
/// the factors that normalise O. Its tiles follow, from the last to the first.
struct alignas(128) MlaRecord {
  static constexpr int kHeads = 64;
  static constexpr int kKeys = 64;

  u16 weights[kHeads][kKeys];    // P, not normalised, and swizzled as in shared memory
  float factors[kHeads / 2][2];  // on all earlier tiles' weights, for the two heads of each quad of lanes
};

struct MlaRecords {
  MlaRecord* all;
  int per_item;

  constexpr MlaRecord* of(i64 item) const { return all + item * per_item; }
};

}  // namespace foveal::hopper
