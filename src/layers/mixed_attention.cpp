#include <algorithm>

#include "backends/registry.hpp"
#include "foveal/layers/mla_core.hpp"
#include "layers/attention_routes.hpp"
#include "layers/mla_fields.hpp"
#include "ops/blocks.hpp"
#include "problem/chunk.hpp"
#include "runtime/memory.hpp"

namespace foveal {
namespace {

using namespace layers;

void describe_inputs(ops::Fields& fields, MlaCoreInputs& inputs, TensorView& indices, EarlyTokens& early,
                     MlaCoreOptions& options) {
  describe_core_inputs(fields, inputs, options);
  fields.read("indices", indices, "[T,K]", ops::kInt32);
  ops::describe_sequences(fields, early.sequences);
  fields.option("early", early.count);
  fields.option("longest", early.longest);
  if (!fields.checking()) return;

  const MlaShape shape = shape_of(inputs.scores);
  ops::check_shape({"kv", inputs.scores.kv}, {shape.queries, shape.row_width()}, "[T,C+R]");
  ops::check_between("the count of early tokens", early.count, 0, shape.queries);
  ops::check_between("the most early tokens in a sequence", early.longest, 0, ops::kMaxTokens);
  check_absorbed_limits(inputs, options);
  check_expanded_limits(inputs, options);
  fields.define("T-early", shape.queries - early.count);
}

void describe_forward(ops::Fields& fields, MlaCoreInputs& inputs, TensorView& indices, EarlyTokens& early,
                      MlaCoreOptions& options, MlaCoreOutputs& outputs, TensorView& latent_out,
                      std::optional<TensorView>& target) {
  describe_inputs(fields, inputs, indices, early, options);
  describe_core_outputs(fields, true, outputs);
  fields.write("latent_out", latent_out, "[T-early,H,C]", ops::like("q"));
  fields.write("target", target, "[T,K]", ops::kFloat32);
}

void describe_backward(ops::Fields& fields, MlaCoreInputs& inputs, TensorView& indices, EarlyTokens& early,
                       MlaCoreOptions& options, MlaCoreOutputs& outputs, TensorView& latent_out,
                       TensorView& dheads, MlaCoreInputGrads& grads) {
  describe_inputs(fields, inputs, indices, early, options);
  describe_core_outputs(fields, false, outputs);
  fields.read("latent_out", latent_out, "[T-early,H,C]", ops::like("q"));
  describe_core_grads(fields, dheads, grads);
}

// Beyond this mean length, in units of the early tokens, sequences have too few early tokens to repay
// running both routes over the whole batch.
constexpr std::int64_t kLongestSharedMean = 3;
// The expanded keys and values of the heads that then run together take at most this much memory.
constexpr std::int64_t kGpuExpandedBytes = std::int64_t{1280} << 20;
constexpr std::int64_t kCpuExpandedBytes = std::int64_t{16} << 20;

// The tokens that take each route. The host knows that the leading ones are early. Whether any others are is
// for the device to say, from the offsets, and then the two routes overlap.
class Routes {
 public:
  Routes(const Context& context, const MlaCoreInputs& inputs, const TensorView& indices,
         const EarlyTokens& tokens, bool has_target = false)
      : early{0, tokens.count},
        late{tokens.count, inputs.scores.q.size(0)},
        early_keys{tokens.sequences},
        late_keys{{late.of(indices)}},
        inputs_(inputs),
        shape_(shape_of(inputs.scores)),
        group_heads_(shape_.heads) {
    const std::int64_t sequences = tokens.sequences.cu_seqlens_q.size(0) - 1;
    const std::int64_t limit = std::min(tokens.count, tokens.longest);
    overlaps = sequences > 1 && late.begin < late.end && limit > 0 &&
               late.end / sequences <= kLongestSharedMean * limit;
    if (overlaps) early.end = late.end;
    early_keys.selected = {early.of(indices), limit};
    early_tokens = {
        .tokens = static_cast<int>(early.end), .limit = static_cast<int>(limit), .is_late = false};
    if (overlaps || has_target) find_positions(context, tokens.sequences);
    if (overlaps) divide(context, tokens.sequences);
  }

  /// Calls `visit(heads, inputs)` for each group of heads of the expanded route.
  template <class Visitor>
  void for_each_expansion(Visitor visit) const {
    for (const ops::Chunk heads : ops::chunks(shape_.heads, group_heads_)) {
      const auto& [q, kv, k_up, rotation] = inputs_.scores;
      visit(heads, MlaCoreInputs{{early_rows(q, heads), early.of(kv), heads.of(k_up), early.of(rotation)},
                                 heads.of(inputs_.v_up)});
    }
  }

  TensorView early_rows(const TensorView& rows, ops::Chunk heads) const {
    return early.of(rows).slice(1, heads.begin, heads.end);
  }

  MlaCoreOutputs early_rows(const MlaCoreOutputs& outputs, ops::Chunk heads) const {
    return {early_rows(outputs.heads, heads), early_rows(outputs.lse, heads)};
  }

  MlaCoreInputs inputs_of(ops::Chunk queries) const {
    const auto& [q, kv, k_up, rotation] = inputs_.scores;
    return {{queries.of(q), kv, k_up, queries.of(rotation)}, inputs_.v_up};
  }

  ops::Chunk early;
  ops::Chunk late;
  ExpandedKeys early_keys;     // the offsets of its sequences are clamped to the early tokens
  RouteTokens early_tokens{};  // complete only if the routes overlap or there is a target
  bool overlaps = false;
  AbsorbedKeys late_keys;

 private:
  Tensor integers(const Context& context, std::int64_t count) const {
    return runtime::allocate_scratch(context, {count}, DType::kInt32, shape_.device);
  }

  void find_positions(const Context& context, const PackedSequences& sequences) {
    starts_ = integers(context, early.end);
    ends_ = integers(context, early.end);
    causal_ranges(context, sequences.cu_seqlens_q, starts_, ends_, sequences.seqused_q);
    early_tokens.starts = starts_.data_as<int>();
    early_tokens.ends = ends_.data_as<int>();
  }

  void divide(const Context& context, const PackedSequences& sequences) {
    early_keys.live = early_tiles_.emplace(context, shape_.device, early_tokens).live();
    RouteTokens late_tokens = early_tokens;
    late_tokens.is_late = true;
    late_keys.tokens = part_of(late_tokens, late);

    ops::Staging staging(context);
    lengths_ = integers(context, sequences.cu_seqlens_q.size(0) - 1);
    ops::write_table(
        context, shape_.device,
        EarlyLengthTable{staging.elements<int>(sequences.seqused_q, DType::kInt32),
                         static_cast<int>(lengths_.size(0)), early_tokens.limit, lengths_.data_as<int>()});
    early_keys.sequences.seqused_q = early_keys.sequences.seqused_k = lengths_;

    const std::int64_t width = shape_.plain + shape_.rotated + inputs_.v_up.size(1);
    const std::int64_t fit = (shape_.device.is_cuda() ? kGpuExpandedBytes : kCpuExpandedBytes) /
                             (shape_.queries * width * size_of(shape_.dtype));
    group_heads_ = ceil_div(shape_.heads, ceil_div(shape_.heads, std::max<std::int64_t>(fit, 1)));
  }

  const MlaCoreInputs& inputs_;
  MlaShape shape_;
  std::int64_t group_heads_;
  Tensor starts_;
  Tensor ends_;
  Tensor lengths_;
  std::optional<RoutedTokens> early_tiles_;
};

}  // namespace

void mixed_attention_forward(const Context& context, const MlaCoreInputs& inputs, const TensorView& indices,
                             const EarlyTokens& early, const MlaCoreOptions& options,
                             const MlaCoreOutputs& outputs, const TensorView& latent_out,
                             const std::optional<TensorView>& target) {
  if (!ops::check(context, describe_forward, inputs, indices, early, options, outputs, latent_out, target))
    return;
  // The expanded route goes first, since it writes zeros for the late tokens that it passes over.
  const Routes routes(context, inputs, indices, early, target.has_value());
  const MlaShape shape = shape_of(inputs.scores);
  ops::Staging staging(context);
  std::optional<ExpandedTarget> expanded_target;
  if (target && backends::has_expanded_target(shape.device, shape.plain, shape.rotated)) {
    expanded_target = {routes.early_tokens,
                       staging.contiguous_result(routes.early.of(*target), DType::kFloat32)};
    runtime::fill(context, expanded_target->head_sum, 0);
  }
  routes.for_each_expansion([&](ops::Chunk heads, const MlaCoreInputs& of_heads) {
    attend_expanded(context, of_heads, routes.early_keys, options, routes.early_rows(outputs, heads),
                    expanded_target);
  });
  staging.write_back();
  if (target && !expanded_target) {
    write_absorbed_target(
        context, routes.inputs_of(routes.early).scores, routes.early.of(outputs.lse),
        {{routes.early.of(indices)}, routes.overlaps ? std::optional(routes.early_tokens) : std::nullopt},
        options, routes.early.of(*target));
  }
  attend_absorbed(context, routes.inputs_of(routes.late), routes.late_keys, options,
                  {routes.late.of(outputs.heads), routes.late.of(outputs.lse)}, latent_out,
                  routes.late.of(target));
}

void mixed_attention_backward(const Context& context, const MlaCoreInputs& inputs, const TensorView& indices,
                              const EarlyTokens& early, const MlaCoreOptions& options,
                              const MlaCoreOutputs& outputs, const TensorView& latent_out,
                              const TensorView& dheads, const MlaCoreInputGrads& input_grads) {
  if (!ops::check(context, describe_backward, inputs, indices, early, options, outputs, latent_out, dheads,
                  input_grads))
    return;
  const Routes routes(context, inputs, indices, early);
  ops::Staging staging(context);
  const TensorView dkv = staging.zeroed_table(input_grads.dkv);
  routes.for_each_expansion([&](ops::Chunk heads, const MlaCoreInputs& of_heads) {
    attend_expanded_backward(context, of_heads, routes.early_keys, options, routes.early_rows(outputs, heads),
                             routes.early_rows(dheads, heads),
                             {routes.early_rows(input_grads.dq, heads), routes.early.of(dkv),
                              heads.of(input_grads.dk_up), heads.of(input_grads.dv_up)},
                             Write::kAdd);
  });
  attend_absorbed_backward(context, routes.inputs_of(routes.late), routes.late_keys, options, latent_out,
                           routes.late.of(outputs.lse), routes.late.of(dheads),
                           {routes.late.of(input_grads.dq), dkv, input_grads.dk_up, input_grads.dv_up},
                           Write::kAdd);
  staging.write_back();
}

FOVEAL_ENTRY(mixed_attention_forward, describe_forward, foveal::mixed_attention_forward)
FOVEAL_ENTRY(mixed_attention_backward, describe_backward, foveal::mixed_attention_backward)

}  // namespace foveal
