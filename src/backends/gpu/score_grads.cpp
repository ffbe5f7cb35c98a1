#include "backends/gpu/score_grads.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/tensor_map.hpp"
#include "runtime/memory.hpp"

namespace foveal::gpu {
namespace {

// By pair, by query, by key, and twice by entry.
constexpr int kMostLaunches = 5;

int features_in(const std::optional<TensorView>& sums) { return sums ? size(*sums, 2) : 0; }

// The base-2 logarithm of a bound on the addends of one entry of a table.
int count_bits_of(const ops::FlashAttentionProblem& problem) {
  const double pairs = static_cast<double>(problem.lse.numel()) * static_cast<double>(problem.k.size(1));
  const auto reads = std::ranges::count(problem.score_mod->instructions, Op::kTableFloat, &Instruction::op);
  return std::ilogb(pairs * static_cast<double>(reads + 1)) + 1;
}

std::int64_t tiles_of(const TensorView& bias, int blocks = 1) {
  return bias.size(0) * bias.size(1) * ceil_div(size(bias, 2), kScoreGradRows) *
         ceil_div(size(bias, 3), blocks * kScoreGradColumns);
}

// A small bias that many sequences share, as in windowed attention, would leave most SMs idle. Groups of
// sequences then get a sum each.
std::int64_t parts_of(const TensorView& bias, std::int64_t batch) {
  constexpr std::int64_t kEnoughBlocks = 512;
  return bias.size(0) == 1 ? std::min(batch, kEnoughBlocks / tiles_of(bias)) : 1;
}

/// One launch: a policy of flash/score_sums.cuh, and the shape of its work.
struct Sums {
  std::string policy;
  std::int64_t items;
  bool rows_are_keys = false;
  int blocks = 1;
  bool stages_bias = false;
};

std::string policy_of(const ops::FlashAttentionGradProblem& problem, const char* name, bool stages_bias,
                      const auto&... more_arguments) {
  FlashVariant variant(problem, 1);
  variant.stages_bias = stages_bias;
  return instantiate(std::string("foveal::score_grads::") + name,
                     variant.score_policy(/*with_score_mod=*/false), score_mod_of(problem.forward),
                     more_arguments...);
}

/// One for each query head of each tile of the queries, or of the keys.
std::int64_t row_items(const ops::FlashAttentionProblem& problem, bool rows_are_keys) {
  return problem.q.size(0) * problem.q.size(2) *
         ceil_div(size(rows_are_keys ? problem.k : problem.q, 1), kScoreGradRows);
}

Sums by_pair(const ops::FlashAttentionGradProblem& problem, const ScoreSumKernel& kernel,
             const TensorView& sums) {
  const bool stages_bias = kernel.has_tma && can_stage_bias(problem.forward);
  // Two blocks read a third less from L2, and leave no registers for addresses or a score function.
  const int blocks = stages_bias && !problem.forward.score_mod ? 2 : 1;
  const std::string type = sums.dtype() == DType::kFloat32 ? "float" : bias_type_of(problem.forward);
  return {.policy = policy_of(problem, "SumsByPair", stages_bias, type, Named{"blocks", blocks}),
          .items = tiles_of(sums, blocks),
          .blocks = blocks,
          .stages_bias = stages_bias};
}

Sums by_token(const ops::FlashAttentionGradProblem& problem, bool by_key) {
  return {policy_of(problem, "SumsByToken", false, Named{"by_key", by_key}),
          row_items(problem.forward, by_key), by_key};
}

template <class Input>
ScoreSumParams<Input> with_operands(const ScoreGradParams& common,
                                    const ops::FlashAttentionGradProblem& problem, const Sums& sums,
                                    MakeInput<Input> make_input) {
  const ops::FlashAttentionProblem& inputs = problem.forward;
  ScoreSumParams<Input> params = {common};
  const auto set = [&](Input(&operands)[2], bool are_keys, int rows) {
    operands[0] = make_input(are_keys ? inputs.k : inputs.q, false, rows);
    operands[1] = make_input(are_keys ? inputs.v : problem.dout, false, rows);
  };
  set(params.rows, sums.rows_are_keys, kScoreGradRows);
  set(params.columns, !sums.rows_are_keys, sums.blocks * kScoreGradColumns);
  if (sums.stages_bias) params.staged_bias = bias_input(inputs, make_input, kScoreGradRows);
  params.items = checked_items(sums.items);
  return params;
}

}  // namespace

ScoreGrads::ScoreGrads(const Context& context, const ops::FlashAttentionGradProblem& problem,
                       const ScoreSumKernel& kernel)
    : context_(context), problem_(problem), kernel_(kernel) {
  if (const TensorView& lse = problem.forward.lse; is_unscaled(problem.forward)) {
    lse_remainders_ = runtime::allocate_scratch(context, lse.shape(), DType::kFloat32, lse.device());
    if (kernel.is_persistent)
      tickets_ = runtime::allocate_scratch(context, {kMostLaunches}, DType::kInt32, lse.device());
  }
  if (const auto& bias = problem.score_inputs.bias_by_pair) {
    Dims shape = bias->shape();
    shape[0] = parts_of(*bias, problem.forward.q.size(0));
    if (shape[0] > 1)
      bias_parts_ = runtime::allocate_scratch(context, shape, DType::kFloat32, bias->device());
  }
  if (const auto& table = problem.score_inputs.table_floats) {
    table_bounds_ = runtime::allocate_scratch(context, table->shape(), DType::kInt32, table->device());
    table_units_ = runtime::allocate_scratch(context, table->shape(), DType::kInt64, table->device());
  }
}

VariantInputs ScoreGrads::variant_inputs() const {
  VariantInputs inputs = variant_inputs_of(problem_.forward);
  inputs.lse_remainders = lse_remainders_.data_as<float>();
  return inputs;
}

ScoreGradParams ScoreGrads::params_of(const QueryTileStats* stats) const {
  const ops::FlashAttentionProblem& inputs = problem_.forward;
  return {.stats = stats,
          .visible = visible_cells_of(inputs),
          .scales = scales_of(inputs),
          .variant = variant_inputs(),
          .batch = size(inputs.q, 0),
          .heads_per_kv = size(inputs.q, 2) / size(inputs.k, 2),
          .head_dim = size(inputs.q, 3),
          .value_dim = size(inputs.v, 3)};
}

void ScoreGrads::find_lse_remainders(const QueryTileStats* stats, int persistent_blocks) const {
  const ops::FlashAttentionProblem& inputs = problem_.forward;
  if (!is_unscaled(inputs)) return;
  runtime::fill(context_, lse_remainders_, 0);
  const auto params =
      with_operands<HeadTensor>(params_of(stats), problem_, {.items = row_items(inputs, false)},
                                [](const TensorView& tensor, bool, int) { return head_tensor(tensor); });
  const std::string kernel =
      instantiate("foveal::portable::find_lse_remainders", inputs.q.dtype(),
                  policy_of(problem_, "SumPolicy", false, Named{"by_key", false}, Named{"blocks", 1}));
  runtime::launch(context_, inputs.q.device(), {kPortableScoreSums.header, kernel},
                  {std::min(params.items, persistent_blocks), kScoreGradThreads, kScoreGradSharedBytes},
                  &params);
}

template <class Input>
void ScoreGrads::run(const QueryTileStats* stats, MakeInput<Input> make_input, int persistent_blocks) const {
  const ops::FlashAttentionProblem& inputs = problem_.forward;
  if (!is_unscaled(inputs)) return;
  const ops::ScoreInputGrads& grads = problem_.score_inputs;
  ScoreGradParams params = params_of(stats);
  int launches = 0;
  const auto launch = [&](const Sums& sums) {
    ScoreSumParams<Input> all = with_operands(params, problem_, sums, make_input);
    int blocks = all.items;
    if (kernel_.is_persistent) {
      if (launches == 0) runtime::fill(context_, tickets_, 0);
      all.ticket = tickets_.data_as<int>() + launches++;
      blocks = std::min(blocks, persistent_blocks);
    }
    runtime::launch(context_, inputs.q.device(),
                    {kernel_.header, instantiate(kernel_.name, inputs.q.dtype(), sums.policy)},
                    {blocks, kernel_.threads, kernel_.shared_bytes}, &all);
  };
  if (const auto& bias = grads.bias_by_pair) {
    const TensorView& sums = bias_parts_ ? *bias_parts_ : *bias;
    params.bias = sums.data();
    params.bias_batches = size(sums, 0);
    params.bias_heads = size(sums, 1);
    launch(by_pair(problem_, kernel_, sums));
    if (bias_parts_)
      runtime::sum_last_axis(context_, sums.transpose(0, 3), bias->transpose(0, 3).select(-1, 0));
  }
  if (grads.bias_by_query || grads.head_floats || grads.query_floats) {
    params.bias = data_or_null<float>(grads.bias_by_query);
    params.head_floats = data_or_null<float>(grads.head_floats);
    params.head_features = features_in(grads.head_floats);
    params.token_floats = data_or_null<float>(grads.query_floats);
    params.token_features = features_in(grads.query_floats);
    launch(by_token(problem_, /*by_key=*/false));
  }
  if (grads.bias_by_key || grads.key_floats) {
    params.bias = data_or_null<float>(grads.bias_by_key);
    params.token_floats = data_or_null<float>(grads.key_floats);
    params.token_features = features_in(grads.key_floats);
    launch(by_token(problem_, /*by_key=*/true));
  }
  if (const auto& table = grads.table_floats; table && table->numel() > 0) {
    params.table = {table_bounds_.data_as<int>(), table_units_.data_as<i64>(), table->data_as<float>(),
                    size(*table, 0), count_bits_of(inputs)};
    runtime::fill(context_, table_bounds_, 0);
    runtime::fill(context_, table_units_, 0);
    for (const bool finds_bounds : {true, false}) {
      params.table.finds_bounds = finds_bounds;
      launch({policy_of(problem_, "SumsByEntry", false), row_items(inputs, false)});
    }
    runtime::launch(context_, table->device(),
                    {"flash/score_sums.cuh", "foveal::score_grads::settle_table_sums"},
                    {ceil_div(params.table.size, kScoreGradThreads), kScoreGradThreads}, &params.table);
  }
}

template void ScoreGrads::run(const QueryTileStats*, MakeInput<TensorMap>, int) const;
template void ScoreGrads::run(const QueryTileStats*, MakeInput<HeadTensor>, int) const;

}  // namespace foveal::gpu
