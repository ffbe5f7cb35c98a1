// The tokens that take one route of a mixed attention, where only the device knows which they are.
//
// The route then runs over all tokens. The others get no keys, its GEMMs skip the tiles that hold none of its
// own, and only its own rows of a result are kept.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "foveal/context.hpp"
#include "ops/layout.hpp"
#include "ops/matmul.hpp"
#include "problem/chunk.hpp"
#include "rowwise/routes.hpp"

namespace foveal::layers {

/// The part of `tokens` in a chunk.
std::optional<RouteTokens> part_of(const std::optional<RouteTokens>& tokens, ops::Chunk chunk);

class RoutedTokens {
 public:
  /// Without a `route`, all tokens take it, and this passes everything on as it is. With one, `keys` has
  /// indices or is empty.
  RoutedTokens(const Context& context, Device device, const std::optional<RouteTokens>& route,
               const KeySelection& keys = {});

  const KeySelection& keys() const { return keys_; }
  const ops::LiveFlags& live() const { return live_; }
  /// int32 [1]: whether the route has a token at all.
  const std::optional<TensorView>& any() const { return any_; }

  /// Where to write the rows of a result, which `write_back` then completes.
  TensorView result(const TensorView& rows);
  void write_back() const;

 private:
  const Context& context_;
  std::optional<RouteTokens> route_;
  KeySelection keys_;
  ops::LiveFlags live_;
  std::optional<TensorView> any_;
  Tensor indices_;
  Tensor flags_;
  std::vector<std::pair<Tensor, TensorView>> results_;  // each in scratch, and its place
};

}  // namespace foveal::layers
