// DeepSeek's latent attention as a whole layer, dense or with its sparse attention (DSA).
//
// The weights give the sizes: D (hidden), Rq (query latent), H heads, and C, N, R and V as in mla_core.hpp.
// The indexer has J heads of width E.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/layers/layer.hpp"
#include "foveal/loss_weights.hpp"
#include "foveal/norm_rope.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct IndexerWeights {
  Parameter wq_b;          ///< [J·E,Rq]
  Parameter wk;            ///< [E,D]
  Parameter k_norm;        ///< [E]
  Parameter k_norm_bias;   ///< [E]
  Parameter weights_proj;  ///< [J,D]
};

/// All have the type of the activations, except that those of a norm may have any.
struct MlaWeights {
  std::optional<QueryLatentWeights> q_latent;  ///< without it, Rq = D
  Parameter q_up;                              ///< [H·(N+R),Rq]
  Parameter kv_down;                           ///< [C+R,D]
  Parameter kv_norm;                           ///< [C]
  Parameter k_up;                              ///< [H,N,C]; it and `v_up` may be slices of one [H,N+V,C]
  Parameter v_up;                              ///< [H,V,C]
  Parameter proj;                              ///< [D,H·V]
  std::optional<IndexerWeights> indexer;
};

/// The value of `DsaOptions::expanded_tokens` that leaves the number to `choose_mla_route`.
inline constexpr std::int64_t kAutomaticExpandedTokens = -1;

struct DsaOptions {
  std::int64_t topk = 2048;
  double norm_epsilon = 1e-6;
  bool interleaved = false;
  bool relu = true;
  /// With 0, the loss is not computed.
  double loss_coefficient = 0;
  Reduction loss_reduction = Reduction::kMean;
  /// So many leading tokens of a sequence attend to their selection in expanded form; see
  /// `mixed_attention_forward`. The default is the fastest: none on the CPU, and about four times `topk` on a
  /// GPU at DeepSeek's sizes.
  std::int64_t expanded_tokens = kAutomaticExpandedTokens;
};

struct MlaOptions {
  /// By default 1/√(N+R). YaRN models multiply that by the square of their `mscale`.
  std::optional<double> softmax_scale;
  double norm_epsilon = 1e-6;
  RopeOptions rope;
  bool interleaved = true;
  /// Whether dense attention absorbs too. Expanding is faster, but on a GPU needs heads of at most 512.
  bool absorb_dense = false;
  DsaOptions dsa;
  /// Makes the weight gradient of each linear wait for `backward_dw`. Its value stays the same.
  bool delay_weight_grads = false;
  bool deterministic = false;
};

class AbsorbedMla : public Layer {
 public:
  struct Saved;
  using Forward = LayerForward<Saved>;

  AbsorbedMla(const MlaWeights& weights, const MlaOptions& options);

  /// Its results and what it saves come from the context's allocator.
  Forward forward(const Context& context, const MlaBatch& batch) const;

  /// The backward of Σ out·dout + loss_scale·indexer_loss. It overwrites `dhidden` and adds to the weights'
  /// gradients, though with the delay only to those of the norms, `k_up` and `v_up`. It is done with `dout`.
  void backward(const Context& context, const Saved& saved, const TensorView& dout,
                const std::optional<TensorView>& dhidden, double loss_scale = 1);

 private:
  MlaWeights weights_;
  MlaOptions options_;
};

}  // namespace foveal
