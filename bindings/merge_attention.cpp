#include "foveal/merge_attention.hpp"

#include "call.hpp"

namespace foveal::bindings {
namespace {

ffi::Any merge(Call& call) {
  const TensorView total = call.tensor("total");
  const TensorView total_lse = call.tensor("total_lse");
  const TensorView part = call.tensor("part");
  const TensorView part_lse = call.tensor("part_lse");
  merge_attention(call.context(), part, part_lse, total, total_lse);
  return {};
}

}  // namespace

FOVEAL_EXPORT(merge_attention, merge)

}  // namespace foveal::bindings
