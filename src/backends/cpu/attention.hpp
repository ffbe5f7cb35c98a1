// Tiled softmax attention, of which flash attention and latent attention are both cases.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/key_list.hpp"
#include "backends/cpu/rows.hpp"
#include "foveal/context.hpp"
#include "problem/flash_attention.hpp"
#include "problem/score_function.hpp"

namespace foveal::cpu {

/// What one query token sees, in every batch entry and head.
struct TokenKeys {
  KeyRange range;
  /// The key from which its tiles of keys are counted, whatever other tokens share its block. Not above the
  /// range.
  int origin = 0;
  int own_key = 0;         // aligned with it; may be outside the keys
  int sequence = 0;        // in a packed batch
  int position = 0;        // in its sequence
  bool is_padding = true;  // it does not even see the sink
};

/// As in FlashAttentionProblem. None of them comes with indices.
struct Variant {
  std::optional<MaskCells> mask;
  std::optional<TensorView> bias;
  std::optional<ops::CheckedExpression> score_mod;
  std::optional<Dropout> dropout;

  bool modifies_scores() const { return bias || score_mod; }
  bool is_plain() const { return !mask && !modifies_scores() && !dropout; }
};

struct Attention {
  std::int64_t batches = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::vector<TokenKeys> tokens;
  std::optional<TensorView> indices;  // [T,K]: of its range, a token sees only these
  int block_size = 0;                 // if not 0, the indices are of blocks: see `KeyList`
  Rows q;
  Rows k;
  Rows v;  // absent if the value is the start of the key
  Rows out;
  Rows lse;
  const float* sink = nullptr;
  ops::ScoreFunction scores;
  Variant variant;
  float* max_logits = nullptr;  // of each head; the forward raises them
};

struct AttentionGrads {
  Rows dout;
  Rows dlse;  // may be absent
  Rows dq;
  Rows dk;                 // fp32, added to
  Rows dv;                 // likewise; absent with `v`
  float* dsink = nullptr;  // added to
  ops::ScoreInputGrads score_inputs;
};

void attend(const Context& context, const Attention& attention);
void attend_backward(const Context& context, const Attention& attention, const AttentionGrads& grads);

}  // namespace foveal::cpu
