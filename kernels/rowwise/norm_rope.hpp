// The arithmetic of a row's norm and rotation. Shared by host and device, which differ in how rows are read
// and in the `Team` that takes one: it has a `lane`, a number of `lanes`, and a `sum` over them.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "base/integer.hpp"

namespace foveal {

inline constexpr int kNormRopeThreads = 256;
/// Channels move in packs of so many if every boundary within a row allows it, and otherwise one by one.
inline constexpr int kWidePack = 8;

inline constexpr int kRopeHeadsThreads = 128;
/// The heads that each thread of `rope_heads` takes.
inline constexpr int kRopeThreadHeads = 4;

/// The rows of a tensor [T,H,W].
struct StridedHeads {
  void* data;
  i64 token_stride;
  i64 head_stride;

  i64 offset(i64 token, i64 head) const { return token * token_stride + head * head_stride; }
};

struct NormRopeParams {
  StridedHeads x;
  StridedHeads dy;      // of a backward
  StridedHeads result;  // y, or dx
  i64 rows;
  int heads;
  int width;
  const int* mask;  // may be null

  int norm_width;  // 0 for no norm
  bool centered;
  float epsilon;
  const float* weight;  // either may be null
  const float* bias;

  const float* rotation;
  int rope_start;
  int rope_pairs;  // 0 for no rotation
  bool interleaved;
  float direction;  // 1, or -1 to turn back
  float scale;

  // A team takes the rows of one part in order, and adds to that part's row of each table that is not null.
  i64 part_rows;
  float* dweight_parts;
  float* dbias_parts;
  int lanes;  // in a team on a GPU

  i64 parts() const { return ceil_div(rows, part_rows); }
  /// For each token, in `rope_heads`.
  i64 token_blocks() const {
    return ceil_div<i64>(ceil_div(heads, kRopeThreadHeads) * i64{width / kWidePack}, kRopeHeadsThreads);
  }
  bool is_padding(i64 token) const { return mask != nullptr && mask[token] == 0; }
  bool has_wide_packs() const {
    return (width | norm_width | rope_start | (interleaved ? 2 * rope_pairs : rope_pairs)) % kWidePack == 0;
  }
};

template <int kSize>
struct Pack {
  float values[kSize];

  float& operator[](int i) { return values[i]; }
  float operator[](int i) const { return values[i]; }
};

/// One row of a token that is not padding. A `Read` maps a column to the pack there, and a `Store` takes
/// both.
template <int kPack, class Team>
class NormRopeRow {
 public:
  using Values = Pack<kPack>;

  NormRopeRow(const NormRopeParams& params, const Team& team, i64 token)
      : params_(params), team_(team), cosines_(params.rotation + token * 2 * params.rope_pairs) {}

  /// Without a norm, the result may take the place of x.
  template <class Read, class Store>
  void forward(const Read& x, const Store& y) {
    measure(x);
    const auto normed = [&](int column) {
      return column < params_.norm_width ? affine(x(column), column) : x(column);
    };
    for_each_pack(params_.width, [&](int column) {
      const int partner = partner_of(column);
      if (partner < column) return;
      const Values own = turned(normed, column, turn_at(column, params_.direction));
      if (partner != column) y(partner, turned(normed, partner, turn_at(partner, params_.direction)));
      y(column, own);
    });
  }

  template <class Read, class ReadGrad, class Store>
  void backward(const Read& x, const ReadGrad& dy, const Store& dx, i64 part) {
    measure(x);
    const auto dnormed = [&](int column) { return turned(dy, column, turn_at(column, -params_.direction)); };

    // The means of the gradient g of the standardised row u, and of g·u.
    float level = 0;
    float slope = 0;
    for_each_pack(params_.norm_width, [&](int column) {
      const Values u = standardised(x(column));
      const Values grads = dnormed(column);
      Values products;
      for (int i = 0; i < kPack; ++i) {
        products[i] = grads[i] * u[i];
        level += grads[i] * weight(column + i);
        slope += products[i] * weight(column + i);
      }
      add_to(params_.dweight_parts, part, column, products);
      add_to(params_.dbias_parts, part, column, grads);
    });
    level = params_.centered ? mean_of(level) : 0;
    slope = mean_of(slope);

    for_each_pack(params_.width, [&](int column) {
      Values grads = dnormed(column);
      if (column < params_.norm_width) {
        const Values u = standardised(x(column));
        for (int i = 0; i < kPack; ++i)
          grads[i] = (grads[i] * weight(column + i) - level - u[i] * slope) * inverse_deviation_;
      }
      dx(column, grads);
    });
  }

  /// Where the channels lie that those at `column` are paired with: in the same pack, if nowhere else.
  int partner_of(int column) const {
    if (!is_rotated(column) || (params_.interleaved && kPack > 1)) return column;
    const int offset = column - params_.rope_start;
    if (params_.interleaved) return params_.rope_start + (offset ^ 1);
    return offset < params_.rope_pairs ? column + params_.rope_pairs : column - params_.rope_pairs;
  }

  /// The factors on the channels of a rotated pack, and on their partners.
  struct Turn {
    Values cosines;
    Values sines;
  };

  Turn turn_at(int column, float direction) const {
    Turn turn{};
    if (!is_rotated(column)) return turn;
    const int partner = partner_of(column);
    const int offset = smaller(column, partner) - params_.rope_start;
    const auto read = [&](const float* first, int channels_per_angle) {
      for (int i = 0; i < kPack; ++i) {
        const float* cosine = first + i / channels_per_angle;
        const bool is_first = partner == column ? i % 2 == 0 : column < partner;
        turn.cosines[i] = *cosine;
        turn.sines[i] = cosine[params_.rope_pairs] * (is_first ? -direction : direction);
      }
    };
    if (params_.interleaved) {
      read(cosines_ + offset / 2, 2);
    } else {
      read(cosines_ + offset, 1);
    }
    return turn;
  }

  /// The pack at `column` of the rotated and scaled row.
  template <class Read>
  Values turned(const Read& row, int column, const Turn& turn) const {
    Values values = row(column);
    if (is_rotated(column)) {
      const int partner = partner_of(column);
      Values others;
      if (partner == column) {
        for (int i = 0; i < kPack; ++i) others[i] = values[(i ^ 1) % kPack];
      } else {
        others = row(partner);
      }
      for (int i = 0; i < kPack; ++i) values[i] = values[i] * turn.cosines[i] + others[i] * turn.sines[i];
    }
    for (int i = 0; i < kPack; ++i) values[i] *= params_.scale;
    return values;
  }

 private:
  template <class Visit>
  void for_each_pack(int width, const Visit& visit) const {
    for (int column = team_.lane * kPack; column < width; column += team_.lanes * kPack) visit(column);
  }

  float mean_of(float partial_sum) const { return team_.sum(partial_sum) / params_.norm_width; }
  float weight(int channel) const { return params_.weight != nullptr ? params_.weight[channel] : 1; }

  // The mean of term(value) over the norm's channels.
  template <class Read, class Term>
  float mean_over(const Read& x, const Term& term) const {
    Values sums{};
    for_each_pack(params_.norm_width, [&](int column) {
      const Values values = x(column);
      for (int i = 0; i < kPack; ++i) sums[i] += term(values[i]);
    });
    for (int i = 1; i < kPack; ++i) sums[0] += sums[i];
    return mean_of(sums[0]);
  }

  template <class Read>
  void measure(const Read& x) {
    if (params_.norm_width == 0) return;
    if (params_.centered) mean_ = mean_over(x, [](float value) { return value; });
    const float variance = mean_over(x, [&](float value) { return (value - mean_) * (value - mean_); });
    inverse_deviation_ = 1 / sqrtf(variance + params_.epsilon);
  }

  Values standardised(Values values) const {
    for (int i = 0; i < kPack; ++i) values[i] = (values[i] - mean_) * inverse_deviation_;
    return values;
  }

  Values affine(const Values& x, int column) const {
    Values values = standardised(x);
    for (int i = 0; i < kPack; ++i) {
      values[i] = values[i] * weight(column + i) + (params_.bias != nullptr ? params_.bias[column + i] : 0);
    }
    return values;
  }

  void add_to(float* parts, i64 part, int column, const Values& terms) const {
    if (parts == nullptr) return;
    team_.add(parts + part * params_.norm_width + column, terms);
  }

  bool is_rotated(int column) const {
    return params_.rope_start <= column && column < params_.rope_start + 2 * params_.rope_pairs;
  }

  const NormRopeParams& params_;
  const Team& team_;
  const float* cosines_;
  float mean_ = 0;
  float inverse_deviation_ = 1;
};

}  // namespace foveal
