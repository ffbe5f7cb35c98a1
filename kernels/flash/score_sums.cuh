// The gradients of a bias and of the floats that a score function reads, on every GPU.
//
// Each is a sum of dS = P (dP - delta), times a derivative, over the pairs that read the same number. A
// kernel of its own forms S and dP again, and gives each sum to one CTA, so it needs no atomic additions of
// floats and leaves the main backward's registers alone. It walks through a head's channels, so one kernel
// serves every head size. Each back end has that kernel in its score_grads.cuh, and it takes one of these
// policies:
//
//   SumsByPair    a bias with both token axes: a work item is one tile, summed over batch and heads
//   SumsByToken   what belongs to a query, or to a key: a work item sums over the other side
//   SumsByEntry   a table
//
// A policy gives the `walk` of an item. It is told to `add` each block of each tile, and then to `write`.
#pragma once

#include "flash/score_terms.cuh"

namespace foveal::score_grads {

template <class Score_, class Mod, bool kByKey, int kTileBlocks>
struct SumPolicy {
  using Score = Score_;
  using Tiles = Walk<kByKey, kTileBlocks>;
  using Block = Terms<Score, Mod, kByKey>;
  static constexpr bool kRowsAreKeys = kByKey;
  static constexpr int kBlocks = kTileBlocks;

  static __device__ Tiles walk(const ScoreGradParams& params, u32 item) {
    return Tiles::along_rows(params, item);
  }
};

/// `Type` is that of the result.
template <class Score, class Mod, class Type, int kTileBlocks>
class SumsByPair : public SumPolicy<Score, Mod, false, kTileBlocks> {
 public:
  static __device__ auto walk(const ScoreGradParams& params, u32 item) {
    return Walk<false, kTileBlocks>::across_heads(params, item);
  }

  __device__ __forceinline__ void add(int block, const auto& terms, const auto&... bias) {
    terms.differentiate(
        [&]<int kAt>(int i, float gradient, i64) {
          if constexpr (Mod::kInstructions[kAt].op == Op::kScore) sums_[block][i] += gradient;
        },
        bias...);
  }

  __device__ void write(const ScoreGradParams& params, const Place& first) const {
    const int queries = params.visible.queries;
    const int keys = params.visible.keys;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first.row + own_row() + 8 * half;
      const i64 row = ((i64{first.batch} * params.bias_heads + first.head) * queries + query) * keys;
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        const int key = first.column + block * kScoreGradColumns;
        write_row(params, sums_[block], half, row + key, query < queries ? keys - key : 0);
      }
    }
  }

 private:
  static __device__ void write_row(const ScoreGradParams& params, const Scores& sums, int half, i64 offset,
                                   int count) {
    constexpr bool kIsFloat = sizeof(Type) == sizeof(float);
    if constexpr (!kIsFloat) {
      if (params.visible.keys % 8 == 0 && reinterpret_cast<u64>(params.bias) % 16 == 0)
        return store_row<Type>(sums, half, 1.f, false, static_cast<u16*>(params.bias) + offset, count);
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const int column = fragment_column() + Scores::column_of(i);
      if (Scores::half_of(i) != half || column >= count) continue;
      if constexpr (kIsFloat) {
        static_cast<float*>(params.bias)[offset + column] = sums[i];
      } else {
        static_cast<u16*>(params.bias)[offset + column] = Type::pack(sums[i], 0.f);
      }
    }
  }

  Scores sums_[kTileBlocks] = {};
};

template <class Score, class Mod, bool kByKey>
class SumsByToken : public SumPolicy<Score, Mod, kByKey, 1> {
 public:
  __device__ __forceinline__ void add(int, const auto& terms) {
    terms.differentiate(
        [&]<int kAt>(int i, float gradient, i64) { sums_[kAt][Scores::half_of(i)] += gradient; });
  }

  __device__ void write(const ScoreGradParams& params, const Place& first) const {
    const int rows = kByKey ? params.visible.keys : params.visible.queries;
    const i64 head = i64{first.batch} * params.variant.heads + first.head;
    const auto add_to = [&](void* result, int features, int feature, const float(&own)[2]) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = lanes_sum<4>(own[half]);
        const int row = first.row + own_row() + 8 * half;
        if (result == nullptr || row >= rows || lane_index() % 4 != 0) continue;
        static_cast<float*>(result)[(head * features + feature) * rows + row] += sum;
      }
    };
    for_each_index<0, Mod::kCount>([&]<int kAt>() {
      constexpr Op kOp = Mod::kInstructions[kAt].op;
      constexpr int kFeature = Mod::kInstructions[kAt].operands[0];
      if constexpr (kOp == Op::kScore) add_to(params.bias, 1, 0, sums_[kAt]);
      if constexpr (kOp == Op::kHeadFloat && !kByKey)
        add_to(params.head_floats, params.head_features, kFeature, sums_[kAt]);
      if constexpr (kOp == (kByKey ? Op::kKeyFloat : Op::kQueryFloat))
        add_to(params.token_floats, params.token_features, kFeature, sums_[kAt]);
    });
  }

 private:
  float sums_[Mod::kCount][2] = {};  // The compiler keeps only those that are written out.
};

/// The power of two that turns an addend into units, such that no sum passes 2^61.
__device__ inline double units_per_one(const TableSums& table, int entry) {
  const i64 exponent = 61 - table.count_bits - exponent_above(__int_as_float(table.bounds[entry]));
  return __longlong_as_double((exponent + 1023) << 52);
}

/// Neighbouring pairs often read the same entry, as those in one bucket of distances do. A thread adds them
/// up before it touches memory.
struct TableRun {
  int entry = -1;
  float sum = 0.f;

  __device__ void add(const TableSums& table, i64 index, float gradient) {
    if (gradient == 0.f || static_cast<u64>(index) >= static_cast<u64>(table.size)) return;
    if (index != entry) {
      flush(table);
      *this = {static_cast<int>(index)};
    }
    sum += gradient;
  }

  __device__ void flush(const TableSums& table) const {
    if (entry < 0) return;
    if (table.finds_bounds) {
      atomicMax(table.bounds + entry, __float_as_int(sum) & 0x7fffffff);
    } else {
      atomicAdd(reinterpret_cast<u64*>(table.units + entry),
                static_cast<u64>(__double2ll_rn(sum * units_per_one(table, entry))));
    }
  }
};

template <class Score, class Mod>
class SumsByEntry : public SumPolicy<Score, Mod, false, 1> {
 public:
  __device__ __forceinline__ void add(int, const auto& terms) {
    terms.differentiate([&]<int kAt>(int, float gradient, i64 index) {
      if constexpr (Mod::kInstructions[kAt].op == Op::kTableFloat)
        runs_[kAt].add(terms.params.table, index, gradient);
    });
  }

  __device__ void write(const ScoreGradParams& params, const Place&) const {
    for_each_index<0, Mod::kCount>([&]<int kAt>() { runs_[kAt].flush(params.table); });
  }

 private:
  TableRun runs_[Mod::kCount];
};

/// A thread for each entry.
__global__ __launch_bounds__(kScoreGradThreads) void settle_table_sums(const TableSums table) {
  const int entry = blockIdx.x * kScoreGradThreads + threadIdx.x;
  if (entry >= table.size) return;
  const bool are_finite = is_finite(__int_as_float(table.bounds[entry]));
  table.grads[entry] =
      are_finite ? static_cast<float>(table.units[entry] / units_per_one(table, entry)) : kNaN;
}

}  // namespace foveal::score_grads
