#include "layers/routed_tokens.hpp"

#include "ops/blocks.hpp"
#include "runtime/memory.hpp"

namespace foveal::layers {

std::optional<RouteTokens> part_of(const std::optional<RouteTokens>& tokens, ops::Chunk chunk) {
  if (!tokens) return std::nullopt;
  return RouteTokens{tokens->starts + chunk.begin, tokens->ends + chunk.begin,
                     static_cast<int>(chunk.end - chunk.begin), tokens->limit, tokens->is_late};
}

RoutedTokens::RoutedTokens(const Context& context, Device device, const std::optional<RouteTokens>& route,
                           const KeySelection& keys)
    : context_(context), route_(route), keys_(keys) {
  if (!route) return;
  const auto integers = [&](const Dims& shape) {
    return runtime::allocate_scratch(context, shape, DType::kInt32, device);
  };
  const int tiles = ceil_div(route->tokens, kLiveTileTokens);
  flags_ = integers({tiles + 1});
  live_ = flags_.slice(0, 0, tiles);
  any_ = flags_.slice(0, tiles, tiles + 1);
  runtime::fill(context, flags_, 0);
  ops::Staging staging(context);
  RouteTable table{.route = *route, .live = live_->data_as<int>(), .any = any_->data_as<int>()};
  if (keys.indices) {
    keys_.indices = indices_ = integers(keys.indices->shape());
    table.given = staging.elements<int>(keys.indices, DType::kInt32);
    table.slots = static_cast<int>(indices_.size(1));
    table.selection = indices_.data_as<int>();
  }
  ops::write_table(context, device, table);
}

TensorView RoutedTokens::result(const TensorView& rows) {
  if (!route_) return rows;
  Tensor scratch = runtime::allocate_scratch(context_, rows.shape(), rows.dtype(), rows.device());
  results_.emplace_back(scratch, rows);
  return scratch;
}

void RoutedTokens::write_back() const {
  if (!route_) return;
  ops::Staging staging(context_);
  for (const auto& [scratch, rows] : results_) {
    if (rows.numel() == 0) continue;
    const TensorView to = staging.contiguous_update(rows, rows.dtype());
    const std::int64_t row_bytes = rows.numel() / rows.size(0) * size_of(rows.dtype());
    const auto address = [](const TensorView& each) { return reinterpret_cast<std::uintptr_t>(each.data()); };
    ops::write_table(context_, rows.device(),
                     RouteCopyTable{*route_, scratch.data_as<unsigned char>(), to.data_as<unsigned char>(),
                                    row_bytes, (address(scratch) | address(to) | row_bytes) % 16 == 0});
  }
  staging.write_back();
}

}  // namespace foveal::layers
