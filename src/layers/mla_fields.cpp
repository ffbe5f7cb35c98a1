#include "layers/mla_fields.hpp"

#include "foveal/error.hpp"
#include "runtime/memory.hpp"

namespace foveal::layers {

using namespace ops;

Tensor MlaShape::scratch(const Context& context, const Dims& shape) const {
  return runtime::allocate_scratch(context, shape, dtype, device);
}

MlaShape shape_of(const MlaScoreInputs& inputs) {
  const auto& [q, kv, k_up, rotation] = inputs;
  return {q.size(0),    kv.size(0),       q.size(1), k_up.size(2),
          k_up.size(1), rotation.size(1), q.dtype(), q.device()};
}

void describe_scores(Fields& fields, MlaScoreInputs& inputs, MlaCoreOptions& options) {
  fields.read("q", inputs.q, "[T,H,N+R]", kCompute);
  fields.read("k_up", inputs.k_up, "[H,N,C]", like("q"));
  fields.read("rotation", inputs.rotation, "[T,R]", kFloat32);
  if (fields.checking()) {
    const MlaShape shape = shape_of(inputs);
    check_between("the number of heads", shape.heads, 1, kMaxTokens);
    check_between("the latent width", shape.latent, 1, kMaxTokens);
    if (shape.rotated != 0) check_multiple("the width of rotation", shape.rotated, 2, inputs.q.size(2));
    check_shape({"q", inputs.q}, {shape.queries, shape.heads, shape.plain + shape.rotated}, "[T,H,N+R]");
    check_between("chunk_queries", options.chunk_queries, 0, kMaxTokens);
    fields.define("C+R", shape.row_width());
  }
  fields.read("kv", inputs.kv, "[S,C+R]", like("q"));
  fields.option("softmax_scale", options.softmax_scale);
  fields.option("interleaved", options.interleaved);
  fields.option("deterministic", options.deterministic);
  fields.option("q_is_rotated", options.q_is_rotated);
}

void describe_core_inputs(Fields& fields, MlaCoreInputs& inputs, MlaCoreOptions& options) {
  describe_scores(fields, inputs.scores, options);
  fields.read("v_up", inputs.v_up, "[H,V,C]", like("q"));
}

void describe_core_outputs(Fields& fields, bool written, MlaCoreOutputs& outputs) {
  fields.tensor(written, "heads", outputs.heads, "[T,H,V]", like("q"));
  fields.tensor(written, "lse", outputs.lse, "[T,H]", kFloat32);
}

void describe_core_grads(Fields& fields, TensorView& dheads, MlaCoreInputGrads& grads) {
  fields.read("dheads", dheads, "[T,H,V]", like("q"));
  fields.write("dq", grads.dq, "[T,H,N+R]", like("q"));
  fields.write("dkv", grads.dkv, "[S,C+R]", like("q"));
  fields.write("dk_up", grads.dk_up, "[H,N,C]", kAnyFloat);
  fields.write("dv_up", grads.dv_up, "[H,V,C]", kAnyFloat);
}

void check_chunkable(const KeySelection& keys) {
  if (!keys.indices && !keys.ranges.ends)
    throw ValueError("neither indices nor ends are given; a layer needs one of them");
}

}  // namespace foveal::layers
