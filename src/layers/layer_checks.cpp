#include "layers/layer_checks.hpp"

#include <string>

#include "foveal/error.hpp"
#include "layers/tensors.hpp"

namespace foveal::layers {
namespace {

// Holds every weight to the type and device of one.
class WeightChecker {
 public:
  explicit WeightChecker(ops::Argument model) : model_(model) { ops::check_compute_dtype(model); }

  void norm(const char* name, const Parameter& parameter, const Dims& shape, const char* axes) const {
    check_parameter(name, parameter, shape, axes);
    ops::check_same_device({{name, parameter.value}}, model_);
  }

  void matrix(const char* name, const Parameter& parameter, const Dims& shape, const char* axes) const {
    norm(name, parameter, shape, axes);
    ops::check_same_dtype({{name, parameter.value}}, model_);
  }

 private:
  ops::Argument model_;
};

// The shape of a weight that defines sizes, none of which may be zero.
Dims sizes_of(const char* name, const Parameter& parameter, int rank, const char* axes) {
  ops::check_rank({name, parameter.value}, rank, axes);
  const std::string what = std::string("a size of ") + name;
  for (const std::int64_t size : parameter.value.shape())
    ops::check_between(what.c_str(), size, 1, ops::kMaxTokens);
  return parameter.value.shape();
}

void check_compressor(const WeightChecker& check, const std::string& path, const CompressorWeights& weights,
                      const Dims& sizes) {
  const std::int64_t ratio = sizes[0];
  const std::int64_t width = sizes[1];
  const std::int64_t hidden = sizes[2];
  const std::string wkv = path + ".wkv";
  const std::int64_t rows = sizes_of(wkv.c_str(), weights.wkv, 2, "[W,D] or [2·W,D]")[0];
  ops::check_multiple(("the number of rows of " + wkv).c_str(), rows, width, 2 * width);
  check.matrix(wkv.c_str(), weights.wkv, {rows, hidden}, "[W,D] or [2·W,D]");
  check.matrix((path + ".wgate").c_str(), weights.wgate, {rows, hidden}, "the shape of wkv");
  check.norm((path + ".bias").c_str(), weights.bias, {ratio, rows}, "[r, the rows of wkv]");
  check.norm((path + ".norm").c_str(), weights.norm, {width}, "[W]");
}

// For the hidden states, and for the gradients that have their shape.
void check_hidden(ops::Argument argument, std::int64_t tokens, const Parameter& input) {
  const ops::Argument model{"the weights", input.value};
  ops::check_shape(argument, {tokens, input.value.size(1)}, "[T,D]");
  ops::check_same_dtype({argument}, model);
  ops::check_same_device({argument}, model);
}

void check_runs(const Context& context) {
  if (context.validate_only)
    throw ValueError("validate_only is set; a layer allocates its results, and has no such mode");
}

}  // namespace

void check_weights(const MlaWeights& weights) {
  const Dims k_up = sizes_of("k_up", weights.k_up, 3, "[H,N,C]");
  const Dims kv_down = sizes_of("kv_down", weights.kv_down, 2, "[C+R,D]");
  const std::int64_t heads = k_up[0];
  const std::int64_t latent = k_up[2];
  const std::int64_t rotated = kv_down[0] - latent;
  const std::int64_t hidden = kv_down[1];
  const std::int64_t value = sizes_of("v_up", weights.v_up, 3, "[H,V,C]")[1];
  const std::int64_t rank =
      weights.q_latent ? sizes_of("q_latent.down", weights.q_latent->down, 2, "[Rq,D]")[0] : hidden;
  ops::check_between("the number of rows of kv_down", kv_down[0], latent, ops::kMaxTokens);

  const WeightChecker check({"kv_down", weights.kv_down.value});
  if (weights.q_latent) {
    check.matrix("q_latent.down", weights.q_latent->down, {rank, hidden}, "[Rq,D]");
    check.norm("q_latent.norm", weights.q_latent->norm, {rank}, "[Rq]");
  }
  check.matrix("q_up", weights.q_up, {heads * (k_up[1] + rotated), rank}, "[H·(N+R),Rq]");
  check.matrix("kv_down", weights.kv_down, kv_down, "[C+R,D]");
  check.norm("kv_norm", weights.kv_norm, {latent}, "[C]");
  check.matrix("k_up", weights.k_up, k_up, "[H,N,C]");
  check.matrix("v_up", weights.v_up, {heads, value, latent}, "[H,V,C]");
  check.matrix("proj", weights.proj, {hidden, heads * value}, "[D,H·V]");
  if (!weights.indexer) return;

  const IndexerWeights& indexer = *weights.indexer;
  const std::int64_t index_heads = sizes_of("weights_proj", indexer.weights_proj, 2, "[J,D]")[0];
  const std::int64_t width = sizes_of("wk", indexer.wk, 2, "[E,D]")[0];
  ops::check_between("the number of rows of wk", width, rotated, ops::kMaxTokens);
  check.matrix("wq_b", indexer.wq_b, {index_heads * width, rank}, "[J·E,Rq]");
  check.matrix("wk", indexer.wk, {width, hidden}, "[E,D]");
  check.norm("k_norm", indexer.k_norm, {width}, "[E]");
  check.norm("k_norm_bias", indexer.k_norm_bias, {width}, "[E]");
  check.matrix("weights_proj", indexer.weights_proj, {index_heads, hidden}, "[J,D]");
}

void check_weights(const CsaWeights& weights, const CsaOptions& options) {
  const Dims kv = sizes_of("kv", weights.kv, 2, "[W,D]");
  const Dims o_group = sizes_of("o_group", weights.o_group, 3, "[G,O,H·W/G]");
  const std::int64_t width = kv[0];
  const std::int64_t hidden = kv[1];
  const std::int64_t heads = sizes_of("sink", weights.sink, 1, "[H]")[0];
  const std::int64_t rank = sizes_of("q_latent.down", weights.q_latent.down, 2, "[Rq,D]")[0];
  ops::check_multiple("H·W", heads * width, o_group[0], heads * width);
  ops::check_between("window", options.window, 1, ops::kMaxTokens);
  if (options.rotated != 0) ops::check_multiple("rotated", options.rotated, 2, width);

  const WeightChecker check({"kv", weights.kv.value});
  check.matrix("q_latent.down", weights.q_latent.down, {rank, hidden}, "[Rq,D]");
  check.norm("q_latent.norm", weights.q_latent.norm, {rank}, "[Rq]");
  check.matrix("q_up", weights.q_up, {heads * width, rank}, "[H·W,Rq]");
  check.matrix("kv", weights.kv, kv, "[W,D]");
  check.norm("kv_norm", weights.kv_norm, {width}, "[W]");
  check.norm("sink", weights.sink, {heads}, "[H]");
  check.matrix("o_group", weights.o_group, {o_group[0], o_group[1], heads * width / o_group[0]},
               "[G,O,H·W/G]");
  check.matrix("proj", weights.proj, {hidden, o_group[0] * o_group[1]}, "[D,G·O]");
  if (!weights.compressor) {
    if (weights.indexer)
      throw ValueError("there is an indexer, but no compressor whose entries it could select");
    return;
  }
  const std::int64_t ratio = sizes_of("compressor.bias", weights.compressor->bias, 2, "[r,W] or [r,2·W]")[0];
  check_compressor(check, "compressor", *weights.compressor, {ratio, width, hidden});
  if (!weights.indexer) return;

  const CsaIndexerWeights& indexer = *weights.indexer;
  const std::int64_t index_heads = sizes_of("weights_proj", indexer.weights_proj, 2, "[J,D]")[0];
  const std::int64_t index_width = sizes_of("indexer.compressor.norm", indexer.compressor.norm, 1, "[E]")[0];
  ops::check_between("the length of indexer.compressor.norm", index_width, options.rotated, ops::kMaxTokens);
  ops::check_between("topk", options.topk, 1, ops::kMaxTokens);
  check.matrix("wq_b", indexer.wq_b, {index_heads * index_width, rank}, "[J·E,Rq]");
  check.matrix("weights_proj", indexer.weights_proj, {index_heads, hidden}, "[J,D]");
  check_compressor(check, "indexer.compressor", indexer.compressor, {ratio, index_width, hidden});
}

void check_forward(const Context& context, const TensorView& hidden, const Parameter& input) {
  check_runs(context);
  ops::check_rank({"hidden", hidden}, 2, "[T,D]");
  check_hidden({"hidden", hidden}, hidden.size(0), input);
}

void check_backward(const Context& context, Origin saved, const TensorView& dout,
                    const std::optional<TensorView>& dhidden, double loss_factor, const Parameter& input) {
  check_runs(context);
  if (saved.weight != input.value.data())
    throw ValueError("saved comes from another layer; expected what this one's forward returned");
  check_hidden({"dout", dout}, saved.tokens, input);
  check_hidden({"dhidden", dhidden}, saved.tokens, input);
  ops::check_results_apart({{"dhidden", dhidden}});
  ops::checked_float("loss_scale times the loss's coefficient", loss_factor);
}

}  // namespace foveal::layers
