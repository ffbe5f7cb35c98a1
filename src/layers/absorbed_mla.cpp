#include "foveal/layers/absorbed_mla.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "foveal/layers/mla_core.hpp"
#include "foveal/layers/mla_route.hpp"
#include "layers/indexer_branch.hpp"
#include "layers/layer_checks.hpp"
#include "layers/steps.hpp"
#include "layers/tensors.hpp"
#include "layers/tokens.hpp"

namespace foveal {

using namespace layers;

/// The activations of one micro-batch, in the order in which they are made.
struct AbsorbedMla::Saved {
  Origin origin;
  Tokens tokens;
  Tensor hidden;                           // with zeros for padding
  std::optional<NormedProjection> q_down;  // if there is a query latent
  Tensor query_latent;
  Tensor q;
  std::optional<NormedProjection> kv_down;
  Tensor kv;
  std::optional<IndexerBranch> indexer;  // kept only if it has a loss
  std::optional<Tensor> indices;
  Tensor heads;
  Tensor lse;
  MlaRoute route{};
  std::optional<Tensor> latent_out;  // of the tokens that were absorbed
};

namespace {

using Saved = AbsorbedMla::Saved;

// The steps from the hidden states to the heads, forward and backward.
class Trunk {
 public:
  Trunk(const Context& context, const MlaWeights& weights, const MlaOptions& options)
      : context_(context), weights_(weights), options_(options) {}

  std::int64_t heads() const { return weights_.k_up.value.size(0); }
  std::int64_t latent() const { return weights_.k_up.value.size(2); }
  std::int64_t rotated() const { return weights_.kv_down.value.size(0) - latent(); }

  bool is_frozen() const {
    const auto& q_latent = weights_.q_latent;
    return !(weights_.q_up.grad || weights_.kv_down.grad || weights_.kv_norm.grad || weights_.k_up.grad ||
             weights_.v_up.grad || (q_latent && (q_latent->down.grad || q_latent->norm.grad)));
  }

  Imitated attention(const Saved& saved) const {
    return {core_inputs(saved).scores, saved.lse, keys(saved), core_options()};
  }

  void project(Saved& saved) const {
    saved.query_latent = saved.hidden;
    if (weights_.q_latent) {
      const auto& [down, norm] = *weights_.q_latent;
      saved.query_latent = new_like(context_, saved.hidden, {saved.tokens.count(), down.value.size(0)});
      saved.q_down = NormedProjection(
          context_,
          {.linear = down, .scale = norm, .options = {.norm = Norm::kRms, .epsilon = options_.norm_epsilon}},
          saved.tokens, saved.hidden, saved.query_latent);
    }
    saved.q = split_heads(Linear(weights_.q_up).forward(context_, saved.query_latent), heads());
    saved.kv = new_like(context_, saved.hidden, {saved.tokens.count(), latent() + rotated()});
    saved.kv_down = NormedProjection(context_,
                                     {.linear = weights_.kv_down,
                                      .scale = weights_.kv_norm,
                                      .options = kv_norm_options(),
                                      .rotates = true},
                                     saved.tokens, saved.hidden, saved.kv);
  }

  void attend(Saved& saved, bool has_given_indices) const {
    saved.route = route(saved, has_given_indices);
    const std::int64_t tokens = saved.tokens.count();
    saved.heads = new_like(context_, saved.q, {tokens, heads(), weights_.v_up.value.size(1)});
    saved.lse = new_floats(context_, saved.q.device(), {tokens, heads()});
    std::optional<TensorView> target;
    if (saved.indexer && saved.indices) target = saved.indexer->new_target(context_, *saved.indices);
    if (saved.route.attention == MlaAttention::kMixed) {
      saved.latent_out = new_like(context_, saved.q, {tokens - early(saved).count, heads(), latent()});
      mixed_attention_forward(context_, core_inputs(saved), *saved.indices, early(saved), core_options(),
                              {saved.heads, saved.lse}, *saved.latent_out, target);
    } else if (saved.route.attention == MlaAttention::kAbsorbed) {
      saved.latent_out = new_like(context_, saved.q, {tokens, heads(), latent()});
      absorbed_attention_forward(context_, core_inputs(saved), keys(saved), core_options(),
                                 {saved.heads, saved.lse}, *saved.latent_out, target);
    } else {
      expanded_attention_forward(context_, core_inputs(saved), saved.tokens.sequences(), core_options(),
                                 {saved.heads, saved.lse});
    }
  }

  void backward(const Saved& saved, const TensorView& dheads, const std::optional<TensorView>& dhidden,
                WeightGrads& deferred) const {
    const Tensor dq = new_like(context_, saved.q);
    const Tensor dkv = new_like(context_, saved.kv);
    const MlaCoreInputGrads grads{dq, dkv, weights_.k_up.grad, weights_.v_up.grad};
    if (saved.route.attention == MlaAttention::kMixed) {
      mixed_attention_backward(context_, core_inputs(saved), *saved.indices, early(saved), core_options(),
                               {saved.heads, saved.lse}, *saved.latent_out, dheads, grads);
    } else if (saved.route.attention == MlaAttention::kAbsorbed) {
      absorbed_attention_backward(context_, core_inputs(saved), keys(saved), core_options(),
                                  *saved.latent_out, saved.lse, dheads, grads);
    } else {
      expanded_attention_backward(context_, core_inputs(saved), saved.tokens.sequences(), core_options(),
                                  {saved.heads, saved.lse}, dheads, grads);
    }
    const Upstream to_hidden{dhidden, Write::kOverwrite, deferred};
    if (saved.q_down) {
      const Tensor dlatent = new_like(context_, saved.query_latent);
      Upstream{dlatent, Write::kOverwrite, deferred}.from(context_, weights_.q_up, saved.query_latent,
                                                          join_heads(dq));
      saved.q_down->backward(context_, dlatent, to_hidden);
    } else {
      to_hidden.from(context_, weights_.q_up, saved.hidden, join_heads(dq));
    }
    saved.kv_down->backward(context_, dkv, {dhidden, Write::kAdd, deferred});
  }

 private:
  MlaRoute route(const Saved& saved, bool has_given_indices) const {
    MlaRouteInputs inputs{.latent = latent(),
                          .plain = weights_.k_up.value.size(1),
                          .rotated = rotated(),
                          .value = weights_.v_up.value.size(1),
                          .on_gpu = saved.q.device().is_cuda(),
                          .may_repeat = has_given_indices};
    if (saved.indices) inputs.topk = saved.indices->size(1);
    // `absorb_dense = false` asks for expanded dense attention, and says nothing about sparse attention.
    if (options_.absorb_dense || !saved.indices) inputs.absorb = options_.absorb_dense;
    if (options_.dsa.expanded_tokens != kAutomaticExpandedTokens)
      inputs.expanded_tokens = options_.dsa.expanded_tokens;
    return choose_mla_route(inputs);
  }

  NormRopeOptions kv_norm_options() const {
    return {.norm = Norm::kRms,
            .norm_width = latent(),
            .epsilon = options_.norm_epsilon,
            .rope_start = latent(),
            .interleaved = options_.interleaved};
  }

  MlaCoreInputs core_inputs(const Saved& saved) const {
    return {{saved.q, saved.kv, weights_.k_up.value, saved.tokens.rotation}, weights_.v_up.value};
  }
  MlaCoreOptions core_options() const {
    const double usual_scale = 1 / std::sqrt(weights_.k_up.value.size(1) + rotated());
    return {options_.softmax_scale.value_or(usual_scale), options_.interleaved, options_.deterministic};
  }
  static EarlyTokens early(const Saved& saved) {
    const std::int64_t count = std::min(saved.route.expanded_tokens, saved.tokens.count());
    return {saved.tokens.sequences(), count, count};
  }
  static KeySelection keys(const Saved& saved) { return {saved.indices, saved.tokens.ranges()}; }

  const Context& context_;
  const MlaWeights& weights_;
  const MlaOptions& options_;
};

}  // namespace

AbsorbedMla::AbsorbedMla(const MlaWeights& weights, const MlaOptions& options)
    : weights_(weights), options_(options) {
  check_weights(weights);
  if (weights.indexer) ops::check_between("topk", options.dsa.topk, 1, ops::kMaxTokens);
  if (options.dsa.expanded_tokens != kAutomaticExpandedTokens)
    ops::check_between("expanded_tokens", options.dsa.expanded_tokens, 0, ops::kMaxTokens);
}

AbsorbedMla::Forward AbsorbedMla::forward(const Context& context, const MlaBatch& batch) const {
  check_forward(context, batch.hidden, weights_.kv_down);

  const Trunk trunk(context, weights_, options_);
  Saved saved{{weights_.kv_down.value.data(), batch.hidden.size(0)},
              Tokens(context, batch, trunk.rotated(), options_.rope),
              new_like(context, batch.hidden)};
  saved.tokens.zero_padding(context, batch.hidden, saved.hidden);
  trunk.project(saved);

  const auto [given, selects, learns] = IndexerTasks(indexer_mode(), batch, options_.dsa.loss_coefficient);
  if (given) saved.indices = saved.tokens.visible_part(context, *given);
  if (weights_.indexer && (selects || learns)) {
    saved.indexer.emplace(context, *weights_.indexer, options_.dsa, saved.tokens, saved.hidden,
                          saved.query_latent);
    if (selects) saved.indices = saved.indexer->select(context, learns);
    if (!learns) saved.indexer.reset();
  }
  trunk.attend(saved, given.has_value());

  const Tensor out = Linear(weights_.proj).forward(context, join_heads(saved.heads));
  return finish_forward(context, out, saved, [&](const TensorView& loss) {
    saved.indexer->loss_forward(context, trunk.attention(saved), loss);
  });
}

void AbsorbedMla::backward(const Context& context, const Saved& saved, const TensorView& dout,
                           const std::optional<TensorView>& dhidden, double loss_scale) {
  check_backward(context, saved.origin, dout, dhidden, loss_scale * options_.dsa.loss_coefficient,
                 weights_.kv_down);

  const Trunk trunk(context, weights_, options_);
  const Linear proj(weights_.proj);
  const Tensor own_dout = new_like(context, dout);
  WeightGrads deferred;
  saved.tokens.zero_padding(context, dout, own_dout);
  proj.defer_weight_grad(join_heads(saved.heads), own_dout, deferred);
  if (dhidden || !trunk.is_frozen()) {
    const Tensor dheads = new_like(context, saved.heads);
    proj.backward(context, own_dout, join_heads(dheads));
    trunk.backward(saved, dheads, dhidden, deferred);
  }
  if (saved.indexer) saved.indexer->loss_backward(context, trunk.attention(saved), loss_scale, deferred);

  finish_backward(context, std::move(deferred), options_.delay_weight_grads);
}

}  // namespace foveal
