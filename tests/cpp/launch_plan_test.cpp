// Every launch plan, against the limits of every architecture. No GPU is needed.
#include <gmock/gmock.h>

#include <limits>

#include "foveal/runtime.hpp"
#include "ops/dry_steps.hpp"
#include "scoped_variable.hpp"

namespace foveal {
namespace {

using ops::DryFlashAttention;
using ops::DryMlaAttention;
using ops::DrySparseAttention;
using runtime::DryRun;
using testing::HasSubstr;

constexpr std::int64_t kMiB = 1 << 20;
constexpr auto kTypes = {DType::kBFloat16, DType::kFloat16};

class LaunchPlans : public testing::TestWithParam<int> {
  ScopedVariable backend_{"FOVEAL_GPU_BACKEND", ""};

 protected:
  /// Checks the launches of `step`, and returns the most scratch that it holds at once.
  template <class Step>
  static std::int64_t check(const Step& step) {
    DryRun run(runtime::reference_gpu(GetParam()));
    step(run);
    EXPECT_FALSE(run.launches().empty());
    for (const auto& [kernel, shape] : run.launches()) {
      const bool fits = shape.blocks >= 1 && shape.blocks <= std::numeric_limits<int>::max() &&
                        shape.blocks % shape.cluster_blocks == 0 && shape.threads % 32 == 0 &&
                        shape.threads >= 32 && shape.threads <= 1024 &&
                        shape.shared_bytes <= run.gpu().max_shared_bytes;
      const bool needs_hopper = shape.cluster_blocks > 1 || kernel.header.find("hopper") != std::string::npos;
      if (!fits || (needs_hopper && GetParam() != 90)) {
        ADD_FAILURE() << kernel.name() << ": " << shape.blocks << " CTAs of " << shape.threads
                      << " threads and " << shape.shared_bytes << " bytes";
      }
    }
    return run.peak_scratch_bytes();
  }

  template <class Call>
  static std::int64_t check_step(const Call& call) {
    return check([&](DryRun& run) { ops::dry_step(run, call); });
  }
};

TEST_P(LaunchPlans, FlashAttentionAtEveryHeadSize) {
  for (int head_dim = 8; head_dim <= 512; head_dim += head_dim < 256 ? 8 : 32) {
    for (int value_dim = 16; value_dim <= 512; value_dim += value_dim < 256 ? 16 : 64) {
      DryFlashAttention call{.dtype = DType::kBFloat16, .head_dim = head_dim, .value_dim = value_dim};
      check_step(call);
      call.options.softcap = 30;
      check_step(call);
      call.alibi = true;
      check_step(call);
      call.options.softcap = 0;
      check_step(call);
      check_step(DryFlashAttention{.dtype = DType::kFloat16,
                                   .head_dim = head_dim,
                                   .value_dim = value_dim,
                                   .packed_sequences = 3,
                                   .selected_keys = 64});
    }
  }
}

TEST_P(LaunchPlans, VariantsAtEveryHeadSize) {
  for (int head_dim = 4; head_dim <= 512; head_dim += head_dim < 256 ? 12 : 60) {
    for (int value_dim = 16; value_dim <= 512; value_dim += value_dim < 256 ? 48 : 128) {
      for (const VariantKind kind : {VariantKind{.mask = true}, {.dropout = true}, {true, true, true, true}})
        check_step(DryFlashAttention{
            .dtype = DType::kFloat16, .head_dim = head_dim, .value_dim = value_dim, .variant = kind});
    }
  }
}

TEST_P(LaunchPlans, AMaskTakesScratchForTheCellsThatItSees) {
  DryFlashAttention call{.dtype = DType::kBFloat16, .head_dim = 128, .value_dim = 128, .tokens = 1 << 20};
  const std::int64_t plain = check_step(call);
  call.variant.mask = true;
  call.seen_cells = 1 << 20;
  EXPECT_LE(check_step(call), plain + 17 * kMiB);
}

TEST_P(LaunchPlans, FlashAttentionTakesScratchLikeItsGradients) {
  for (const DType dtype : kTypes) {
    for (const std::int64_t tokens : {1, 129, 8192, 1 << 22}) {
      for (const std::int64_t sequences : {0, 1, 70'000}) {
        const DryFlashAttention call{.dtype = dtype,
                                     .head_dim = 128,
                                     .value_dim = 128,
                                     .tokens = tokens,
                                     .heads = 32,
                                     .key_heads = 4,
                                     .packed_sequences = sequences,
                                     .options = {.causal = true, .deterministic = true}};
        // fp32 dQ with padded tiles, at most as much for dK and for dV, and statistics for each sequence.
        const std::int64_t query_bytes = call.heads * call.head_dim * 4;
        EXPECT_LE(check_step(call),
                  4 * (tokens + 64) * query_bytes + std::min(sequences, tokens) * call.heads * 600);
      }
    }
  }
}

TEST_P(LaunchPlans, WideHeadsTakeNoScratchForDq) {
  const DryFlashAttention call{.dtype = DType::kBFloat16,
                               .head_dim = 512,
                               .value_dim = 512,
                               .tokens = 1 << 16,
                               .heads = 16,
                               .key_heads = 2};
  EXPECT_LE(check_step(call), 9 * call.tokens * call.heads);
}

TEST_P(LaunchPlans, SparseAttentionAtEveryHeadSize) {
  for (int head_dim = 8; head_dim <= 256; head_dim += 40) {
    for (int value_dim = 16; value_dim <= 256; value_dim += 48) {
      for (const int block_size : {1, 128})
        check_step(DrySparseAttention{DType::kFloat16, head_dim, value_dim, block_size, true});
    }
  }
}

TEST_P(LaunchPlans, SparseAttentionTakesScratchLikeItsInputs) {
  for (const std::int64_t tokens : {1, 5000, 1 << 15, 1 << 20}) {
    for (const DrySparseAttention& call :
         {DrySparseAttention{DType::kBFloat16, 256, 256, 4, true, tokens, 12, 1, 512},
          {DType::kFloat16, 128, 128, 128, true, tokens, 64, 4, 16}}) {
      // The chunks, dK and dV in fp32, and the lists of blocks.
      const std::int64_t token_bytes =
          5 * call.heads * call.head_dim + call.key_heads * (8 * call.head_dim + 4 * call.slots);
      EXPECT_LE(check_step(call), tokens * token_bytes + 650 * kMiB);
    }
  }
}

TEST_P(LaunchPlans, LatentAttentionTakesBoundedScratchBesideItsKeys) {
  for (const DType dtype : kTypes) {
    for (const auto& [key_dim, value_dim] : {std::pair{8, 8}, {160, 128}, {512, 512}, {576, 512}}) {
      for (const std::int64_t heads : {1, 64, 65, 128, 200}) {
        for (const auto& [tokens, slots] : {std::pair{1, 0}, {3000, 0}, {3000, 100}, {1 << 17, 2048}}) {
          for (const bool deterministic : {false, true}) {
            const DryMlaAttention call{dtype, key_dim, value_dim, heads, tokens, slots, deterministic};
            // dKV in fp32, and if deterministic its twin or its bounds.
            const std::int64_t key_bytes = 4 * key_dim + 4 + (deterministic ? 8 * key_dim + 132 : 0);
            EXPECT_LE(check_step(call), tokens * key_bytes + 400 * kMiB);
          }
        }
      }
    }
  }
}

TEST_P(LaunchPlans, TheIndexerTakesBoundedScratchBesideItsKeys) {
  for (const auto& [index_heads, index_dim] : {std::pair{1, 8}, {24, 64}, {64, 128}}) {
    for (const auto& [heads, key_dim] : {std::pair{1, 8}, {16, 160}, {128, 576}, {200, 72}}) {
      for (const auto& [tokens, slots] : {std::pair{1, 0}, {5000, 0}, {1 << 16, 0}, {1 << 20, 2048}}) {
        const DryMlaAttention attention{DType::kBFloat16, key_dim, key_dim, heads, tokens, slots, true};
        const auto step = [&, j = index_heads, e = index_dim](DryRun& run) {
          ops::dry_indexer_step(run, attention, j, e);
        };
        EXPECT_LE(check(step), std::int64_t{12} * tokens * index_dim + 600 * kMiB);
      }
    }
  }
}

TEST_P(LaunchPlans, ALayersOwnStepsTakeBoundedScratch) {
  for (const std::int64_t tokens : {1, 5000, 1 << 17}) {
    for (const std::int64_t heads : {1, 128, 200}) {
      const DryMlaAttention call{DType::kBFloat16, 576, 512, heads, tokens, 2048};
      EXPECT_LE(check([&](DryRun& run) { ops::dry_target_step(run, call); }), 640 * kMiB);
    }
    EXPECT_LE(check([&](DryRun& run) { ops::dry_served_steps(run, DType::kFloat16, tokens, 64, 128); }),
              132 * tokens + 600 * kMiB);
    if (GetParam() != 90) continue;  // Only Hopper has kernels for these.
    check([&](DryRun& run) { ops::dry_expanded_target(run, DType::kBFloat16, tokens, 192, 64); });
    check([&](DryRun& run) { ops::dry_routed_products(run, DType::kBFloat16, tokens); });
  }
}

TEST_P(LaunchPlans, MaskPlanningTakesLittleBesideItsCells) {
  for (const std::int64_t batch : {1, 300}) {
    for (const std::int64_t tokens : {1, 4097, 1 << 20}) {
      const std::int64_t cell_bytes = batch * (tokens / 64 + 1) * (tokens / 4096 + 1) * 16;
      EXPECT_LE(check([&](DryRun& run) { ops::dry_mask_steps(run, batch, tokens, "query;key;le 1 0"); }),
                cell_bytes + batch * tokens + 4096 * batch);
    }
  }
}

TEST_P(LaunchPlans, FewQueries) {
  for (int head_dim = 32; head_dim <= 256; head_dim += 16) {
    for (const int value_dim : {8, 128, 144, head_dim, 256}) {
      for (const int heads : {1, 7, 128}) {
        for (const int num_splits : {0, 1, 1 << 20}) {
          const DryFlashAttention call{.dtype = DType::kBFloat16,
                                       .head_dim = head_dim,
                                       .value_dim = value_dim,
                                       .tokens = 1 << 20,
                                       .heads = heads,
                                       .options = {.num_splits = num_splits}};
          EXPECT_LT(check([&](DryRun& run) { ops::dry_decoding_step(run, call, 2); }), 160 * kMiB);
        }
      }
    }
  }
}

TEST_P(LaunchPlans, RowwiseOperations) {
  for (const int width : {1, 8, 7168})
    check([&](DryRun& run) { ops::dry_rowwise_steps(run, DType::kBFloat16, width); });
}

INSTANTIATE_TEST_SUITE_P(Architectures, LaunchPlans, testing::Values(80, 86, 89, 90, 100, 120),
                         testing::PrintToStringParamName());

TEST(DryRunTest, NamesKernelsReadablyAndMovesNoCounter) {
  const KernelStats before = kernel_stats();
  const ScopedVariable backend("FOVEAL_GPU_BACKEND", "");
  DryRun run(runtime::reference_gpu(80));
  ops::dry_step(run,
                DryFlashAttention{
                    .dtype = DType::kBFloat16, .head_dim = 40, .value_dim = 64, .options = {.softcap = 1}});
  EXPECT_EQ(run.launches().front().kernel.name(),
            "portable::flash_forward<BFloat16, ScorePolicy<Prescale, Softcap>, BandMask, "
            "portable::FlashForwardPlan{head_dim=64, value_dim=64, warps=4, tile_keys=64}>");
  EXPECT_EQ(kernel_stats(), before);
}

TEST(DryRunTest, AScaleThatIsNotPositiveHasAForwardOfItsOwn) {
  const ScopedVariable backend("FOVEAL_GPU_BACKEND", "");
  DryRun run(runtime::reference_gpu(80));
  ops::dry_step(
      run, DryFlashAttention{
               .dtype = DType::kBFloat16, .head_dim = 64, .value_dim = 64, .options = {.softmax_scale = 0}});
  EXPECT_THAT(run.launches().front().kernel.name(),
              HasSubstr("flash_forward<BFloat16, ScorePolicy<Prescale>"));
  EXPECT_THAT(run.launches().at(2).kernel.name(), HasSubstr("flash_backward<BFloat16, ScorePolicy<>"));
}

}  // namespace
}  // namespace foveal
