// Norms and rotations. A few lanes of a warp take a row, and read it again from L1 for each pass.
#pragma once

#include "rowwise/lane_team.cuh"
#include "rowwise/norm_rope.hpp"

namespace foveal {

template <class Element, int kPack, bool kBackward>
__global__ __launch_bounds__(kNormRopeThreads) void norm_rope(const __grid_constant__ NormRopeParams params) {
  using Access = PackAccess<Element, kPack>;
  using Stored = typename Access::Stored;
  const LaneTeam team{params.lanes};
  const i64 part = (i64{blockIdx.x} * kNormRopeThreads + threadIdx.x) >> (__ffs(team.lanes) - 1);
  const i64 end = smaller((part + 1) * params.part_rows, params.rows);
  for (i64 index = part * params.part_rows; index < end; ++index) {
    const i64 token = index / params.heads;
    const auto row_of = [&](const StridedHeads& rows) {
      return static_cast<Stored*>(rows.data) + rows.offset(token, index - token * params.heads);
    };
    const auto reader = [&](const StridedHeads& rows) {
      return [row = row_of(rows)](int column) { return Access::load(row + column); };
    };
    const auto store = [row = row_of(params.result)](int column, const Pack<kPack>& values) {
      Access::store(row + column, values);
    };

    if constexpr (kPack == kWidePack) {
      team.prefetch(row_of(params.x), params.width);
      if constexpr (kBackward) team.prefetch(row_of(params.dy), params.width);
    }
    NormRopeRow<kPack, LaneTeam> row(params, team, token);
    if (params.is_padding(token)) {
      for (int column = team.lane * kPack; column < params.width; column += team.lanes * kPack)
        store(column, {});
    } else if constexpr (kBackward) {
      row.backward(reader(params.x), reader(params.dy), store, part);
    } else {
      row.forward(reader(params.x), store);
    }
  }
}

/// A rotation alone, of many heads. A thread takes the same pack of a few of them, and that pack's partner,
/// so that it has several reads in flight and reads the angles once.
template <class Element>
__global__ __launch_bounds__(kRopeHeadsThreads) void rope_heads(
    const __grid_constant__ NormRopeParams params) {
  using Access = PackAccess<Element, kWidePack>;
  using Stored = typename Access::Stored;
  const u32 token_blocks = params.token_blocks();
  const u32 token = blockIdx.x / token_blocks;
  const u32 thread = blockIdx.x % token_blocks * kRopeHeadsThreads + threadIdx.x;
  const int first_head = thread / (params.width / kWidePack) * kRopeThreadHeads;
  const int column = thread % (params.width / kWidePack) * kWidePack;
  const LaneTeam alone{1};
  const NormRopeRow<kWidePack, LaneTeam> row(params, alone, token);
  const int partner = row.partner_of(column);
  if (first_head >= params.heads || partner < column) return;

  const auto row_of = [&](const StridedHeads& rows, int i) {
    return static_cast<Stored*>(rows.data) + rows.offset(token, smaller(first_head + i, params.heads - 1));
  };
  uint4 own[kRopeThreadHeads];
  uint4 other[kRopeThreadHeads] = {};
#pragma unroll
  for (int i = 0; i < kRopeThreadHeads; ++i) {
    own[i] = *reinterpret_cast<const uint4*>(row_of(params.x, i) + column);
    if (partner != column) other[i] = *reinterpret_cast<const uint4*>(row_of(params.x, i) + partner);
  }
  const bool is_padding = params.is_padding(token);
  const auto write = [&](int to) {
    const auto turn = row.turn_at(to, params.direction);
#pragma unroll
    for (int i = 0; i < kRopeThreadHeads; ++i) {
      const auto x = [&](int at) { return Access::unpack(at == column ? uint4{own[i]} : uint4{other[i]}); };
      const uint4 y = is_padding ? uint4{} : Access::pack(row.turned(x, to, turn));
      if (first_head + i < params.heads) *reinterpret_cast<uint4*>(row_of(params.result, i) + to) = y;
    }
  };
  write(column);
  if (partner != column) write(partner);
}

}  // namespace foveal
