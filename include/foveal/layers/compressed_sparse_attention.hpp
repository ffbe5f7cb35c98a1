// DeepSeek-V4's attention as a whole layer. The weights that it is given decide its kind: a sliding window
// alone; with a compressor, all entries too (HCA); with an indexer as well, the selected ones (CSA).
//
// The weights give the sizes: D (hidden), Rq (query latent), and H, W, G and O as in csa_core.hpp. The
// indexer has J heads of width E.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/layers/layer.hpp"
#include "foveal/loss_weights.hpp"
#include "foveal/norm_rope.hpp"

namespace foveal {

/// For blocks of r tokens. With 2·W rows in place of W, the pools overlap; see compressor.hpp.
struct CompressorWeights {
  Parameter wkv;    ///< [W,D] or [2·W,D]
  Parameter wgate;  ///< likewise
  Parameter bias;   ///< [r,W] or [r,2·W]
  Parameter norm;   ///< [W]
};

struct CsaIndexerWeights {
  Parameter wq_b;                ///< [J·E,Rq]
  Parameter weights_proj;        ///< [J,D]
  CompressorWeights compressor;  ///< of width E, with the ratio of the layer's
};

/// All have the type of the activations, except that norms, biases and the sink may have any.
struct CsaWeights {
  QueryLatentWeights q_latent;
  Parameter q_up;     ///< [H·W,Rq]
  Parameter kv;       ///< [W,D]
  Parameter kv_norm;  ///< [W]
  Parameter sink;     ///< [H]
  Parameter o_group;  ///< [G,O,H·W/G]
  Parameter proj;     ///< [D,G·O]
  std::optional<CompressorWeights> compressor;
  std::optional<CsaIndexerWeights> indexer;
};

struct CsaOptions {
  /// A query sees so many tokens, itself included.
  std::int64_t window = 128;
  /// So many trailing channels of a head are rotated.
  std::int64_t rotated = 64;
  double norm_epsilon = 1e-6;
  RopeOptions rope;
  std::int64_t topk = 512;
  /// With 0, the indexer's loss is not computed.
  double loss_coefficient = 0;
  Reduction loss_reduction = Reduction::kMean;
  /// Makes the weight gradient of each linear wait for `backward_dw`. Its value stays the same.
  bool delay_weight_grads = false;
  bool deterministic = false;
};

/// It is called as `AbsorbedMla` is. A selection holds slots of entries; see compressor.hpp.
class CompressedSparseAttention : public Layer {
 public:
  struct Saved;
  using Forward = LayerForward<Saved>;

  CompressedSparseAttention(const CsaWeights& weights, const CsaOptions& options);

  Forward forward(const Context& context, const MlaBatch& batch) const;

  /// With the delay, it adds only to the gradients of the norms, the biases, `sink` and `o_group`.
  void backward(const Context& context, const Saved& saved, const TensorView& dout,
                const std::optional<TensorView>& dhidden, double loss_scale = 1);

 private:
  CsaWeights weights_;
  CsaOptions options_;
};

}  // namespace foveal
