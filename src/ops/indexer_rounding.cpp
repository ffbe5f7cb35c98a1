#include "ops/indexer_rounding.hpp"

#include <bit>
#include <cmath>

#include "backends/registry.hpp"
#include "foveal/error.hpp"
#include "ops/fields.hpp"
#include "ops/layout.hpp"
#include "problem/rowwise.hpp"

namespace foveal {
namespace {

void describe(ops::Fields& fields, TensorView& rows, Recipe& recipe, bool& rotates, TensorView& rounded) {
  fields.read("rows", rows, "[R,W]", ops::kCompute);
  fields.option("recipe", recipe);
  fields.option("rotates", rotates);
  fields.write("rounded", rounded, "[R,W]", ops::like("rows"));
  if (!fields.checking()) return;

  const std::int64_t width = rows.size(1);
  ops::check_between("the number of the recipe", static_cast<int>(recipe), 0,
                     static_cast<int>(Recipe::kMxfp4));
  ops::check_between("the width of rows", width, kRoundingLeastChannels, kRoundingMostChannels);
  if (!std::has_single_bit(static_cast<std::uint64_t>(width)))
    throw ValueError("the width of rows is " + std::to_string(width) + "; expected a power of two");
}

}  // namespace

void ops::round_rows(const Context& context, const TensorView& rows, Recipe recipe, bool rotates,
                     const TensorView& rounded) {
  if (!check(context, describe, rows, recipe, rotates, rounded) || rows.numel() == 0) return;

  Staging staging(context);
  const TensorView from = staging.rows(rows);
  const RoundRowsParams params{.from = from.data_as<u16>(),
                               .stride = from.stride(0),
                               .to = staging.aligned_result(rounded).data_as<u16>(),
                               .rows = rows.size(0),
                               .width = static_cast<int>(rows.size(1)),
                               .recipe = recipe,
                               .rotates = rotates,
                               .normaliser = static_cast<float>(std::pow(rows.size(1), -0.5))};
  backends::run(context, rows.device(), RowwiseProblem{params, rows.dtype()});
  staging.write_back();
}

FOVEAL_ENTRY(round_rows, describe, ops::round_rows)

}  // namespace foveal
