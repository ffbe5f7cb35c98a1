// What the warpgroups of the latent attention backward share.
#pragma once

#include "base/residues.cuh"
#include "mla/hopper/pacing.cuh"
#include "mla/hopper/scatter.cuh"
#include "mla/range.cuh"

namespace foveal::hopper::mla_backward_roles {

/// P and then dS of every tile pass through one buffer. In that order:
enum NamedBarrier {
  kBufferFree = 1,    // everyone is done with the dS before
  kWeightsToScatter,  // for the scatterer
  kWeightsTaken,      // by the scatterer
  kGradientsWritten,  // for the two products of dQ
  kGradientsToScatter,
  kDeltasWritten,  // once, by the summer
  kFirstOwnBarrier,
};
inline constexpr int kTwoWarpgroups = 2 * kWarpgroupThreads;

/// The keys are loaded, and dQ is summed, in parts of this many panels.
inline constexpr int kPartPanels = 2;

template <class Traits>
struct SharedPlan {
  static constexpr int kParts = ceil_div(Traits::kKeyPanels, kPartPanels);

  Tile<kMlaHeads, Traits::kKeyDim> q;
  Tile<kMlaHeads, Traits::kValueDim> dout;
  Tile<kMlaKeys, Traits::kKeyDim> kv;
  MlaPanel buffer;                                                           // [head, key]
  Residues<typename Traits::Element, kMlaKeys> residues[kWarpgroupThreads];  // of P
  StripSlot inbox[4][2];                                                     // for each warp of the scatterer
  int keys[2][4][kMlaWarpKeys];    // [tile mod 2, warp]; they come with P
  float deltas[kMlaHeads / 2][2];  // for each quad's two heads
  GradScales own_scales;
  Pacer pacer;
  Barrier received[4][2];
  Barrier q_filled;
  Barrier dout_filled;
  Barrier kv_filled[kParts];

  __device__ GradScales scales() const { return scales_at<typename Traits::Element>(&own_scales); }
  __device__ auto& warp_keys(u32 tile) { return keys[tile % 2][threadIdx.x / 32 % 4]; }
};

}  // namespace foveal::hopper::mla_backward_roles
