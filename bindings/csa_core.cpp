#include "foveal/layers/csa_core.hpp"

#include "call.hpp"

namespace foveal::bindings {
namespace {

CausalRanges read_tokens(Call& call) {
  return {.starts = call.tensor("starts"), .ends = call.tensor("ends")};
}

// What both directions of a pair begin with. Members are read in their order.

struct CompressorArguments {
  explicit CompressorArguments(Call& call)
      : inputs{.values = call.tensor("values"),
               .gates = call.tensor("gates"),
               .bias = call.tensor("bias"),
               .weight = call.tensor("weight"),
               .rotation = call.tensor("rotation"),
               .tokens = read_tokens(call)},
        options{.epsilon = call.value<double>()} {}

  CompressorInputs inputs;
  CompressorOptions options;
};

struct HybridArguments {
  explicit HybridArguments(Call& call)
      : inputs{.q = call.tensor("q"),
               .kv = call.tensor("kv"),
               .sink = call.tensor("sink"),
               .o_group = call.tensor("o_group"),
               .rotation = call.tensor("rotation"),
               .tokens = read_tokens(call),
               .indices = call.optional_tensor("indices")},
        options{.softmax_scale = call.value<double>(),
                .window = call.value<std::int64_t>(),
                .ratio = call.value<std::int64_t>(),
                .deterministic = call.value<bool>()},
        outputs{.groups = call.tensor("groups"), .lse = call.tensor("lse"), .heads = call.tensor("heads")} {}

  CsaCoreInputs inputs;
  CsaCoreOptions options;
  CsaCoreOutputs outputs;  // in the backward, `groups` is their gradient
};

ffi::Any write_entry_ranges(Call& call) {
  const CausalRanges tokens = read_tokens(call);
  const auto ratio = call.value<std::int64_t>();
  const auto [starts, ends] = read_tokens(call);
  entry_ranges(call.context(), tokens, ratio, starts, ends);
  return {};
}

ffi::Any compress_forward(Call& call) {
  const auto [inputs, options] = CompressorArguments(call);
  const TensorView entries = call.tensor("entries");
  compressor_forward(call.context(), inputs, options, entries);
  return {};
}

ffi::Any compress_backward(Call& call) {
  const auto [inputs, options] = CompressorArguments(call);
  const TensorView dentries = call.tensor("dentries");
  const CompressorInputGrads grads{.dvalues = call.tensor("dvalues"),
                                   .dgates = call.tensor("dgates"),
                                   .dbias = call.optional_tensor("dbias"),
                                   .dweight = call.optional_tensor("dweight")};
  compressor_backward(call.context(), inputs, options, dentries, grads);
  return {};
}

ffi::Any hybrid_forward(Call& call) {
  const auto [inputs, options, outputs] = HybridArguments(call);
  hybrid_attention_forward(call.context(), inputs, options, outputs);
  return {};
}

ffi::Any hybrid_backward(Call& call) {
  const auto [inputs, options, outputs] = HybridArguments(call);
  const CsaCoreInputGrads grads{.dq = call.tensor("dq"),
                                .dkv = call.tensor("dkv"),
                                .dsink = call.optional_tensor("dsink"),
                                .do_group = call.optional_tensor("do_group")};
  hybrid_attention_backward(call.context(), inputs, options, outputs.heads, outputs.lse, outputs.groups,
                            grads);
  return {};
}

}  // namespace

FOVEAL_EXPORT(entry_ranges, write_entry_ranges)
FOVEAL_EXPORT(compressor_forward, compress_forward)
FOVEAL_EXPORT(compressor_backward, compress_backward)
FOVEAL_EXPORT(hybrid_attention_forward, hybrid_forward)
FOVEAL_EXPORT(hybrid_attention_backward, hybrid_backward)

}  // namespace foveal::bindings
