#include "runtime/kernel_cache.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <functional>
#include <future>
#include <set>
#include <thread>

#include "foveal/error.hpp"
#include "runtime/cache_entry.hpp"
#include "runtime/file_lock.hpp"
#include "runtime/precompile.hpp"
#include "scoped_variable.hpp"

namespace foveal::runtime {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

const SourceFiles kSources{
    {"test/scale.cuh", R"(
  #include "test/factor.cuh"
  template <int N> __global__ void scale(float* x) {
    #pragma unroll
    for (int i = 0; i < N; ++i) x[i] = sinf(x[i]) * kFactor;
  })"},
    {"test/factor.cuh", "#pragma once\n  #  include \"two.hpp\"\nconstexpr float kFactor = kTwo;"},
    {"two.hpp", "#pragma once\n#include \"test/factor.cuh\"\nconstexpr int kTwo = 2;"},
    {"unrelated.cuh", ""},
    {"broken.cuh", "__global__ void broken() { no_such_function(); }"},
    {"spills.cuh", R"(
  __global__ void __maxnreg__(24) spills(volatile float* x) {
    float held[64];
    #pragma unroll
    for (int i = 0; i < 64; ++i) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
  }
  __global__ void frugal(float* x) { *x = 0; })"},
    {"serial.cuh", R"(
  #define WGMMA asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;" \
                             : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile))
  __global__ void serial(float* x, unsigned long long tile) {
    float d[4] = {x[0], x[1], x[2], x[3]};
    asm volatile("wgmma.fence.sync.aligned;");
    WGMMA;
    d[0] *= x[4];
    WGMMA;
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    *x = d[0] + d[1] + d[2] + d[3];
  })"}};

Program scale(int count, const SourceFiles& sources = kSources) {
  return make_program({"test/scale.cuh", "scale<" + std::to_string(count) + ">"}, "sm_90a", sources);
}

bool is_cubin(const Binary& binary) { return binary.image.starts_with("\177ELF"); }

// Runs `body` in a new process, which exits with its result.
pid_t start_process(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(body());
  } catch (...) {
    _exit(99);
  }
}

int exit_code(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

class KernelCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "foveal-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root = pattern;
    cache = root / "cache";
  }
  void TearDown() override { fs::remove_all(root); }

  fs::path file_of(const Program& program, const char* extension = kEntryExtension) const {
    return cache / (cache_key(program, compiler_version()) + extension);
  }
  std::ptrdiff_t count_files() const { return std::distance(fs::directory_iterator(cache), {}); }

  // In a process that `restrict` has kept from writing, the kernel is whole and is compiled only once.
  void expect_to_work_unstored(const std::function<bool()>& restrict) {
    ASSERT_TRUE(is_cubin(compile(scale(2))));  // NVRTC is now loaded, from wherever only we may read.
    EXPECT_EQ(0, exit_code(start_process([&] {
                if (!restrict()) return 2;
                const CacheResult first = find_or_compile(scale(1), cache);
                const CacheResult second = find_or_compile(scale(1), cache);
                return is_cubin(first.binary) && first.storage_error && is_cubin(second.binary) &&
                               !second.compiled
                           ? 0
                           : 1;
              })));
    EXPECT_EQ(count_files(), 0);
  }

  fs::path root;
  fs::path cache;
};

TEST_F(KernelCacheTest, CompilesOnceAndThenLoads) {
  const KernelStats before = kernel_stats();
  const CacheResult first = find_or_compile(scale(1), cache);
  const CacheResult second = find_or_compile(scale(1), cache);
  EXPECT_TRUE(is_cubin(first.binary));
  EXPECT_EQ(first.binary.symbol, "_Z5scaleILi1EEvPf");
  EXPECT_EQ(second.binary.image, first.binary.image);
  EXPECT_EQ(second.binary.symbol, first.binary.symbol);
  EXPECT_THAT(second.binary.log, HasSubstr("registers"));
  EXPECT_EQ(kernel_stats().compiled, before.compiled + 1);
  EXPECT_EQ(kernel_stats().loaded, before.loaded + 1);
  EXPECT_EQ(count_files(), 1);
}

TEST_F(KernelCacheTest, KeyCoversAllThatDecidesTheBinaryAndNoMore) {
  const auto key_after_editing = [](const std::string& path) {
    SourceFiles sources = kSources;
    sources.at(path) += "\n";
    return cache_key(scale(1, sources), "1");
  };
  const std::string original = cache_key(scale(1), "1");
  EXPECT_EQ(key_after_editing("unrelated.cuh"), original);

  std::set keys{original,
                key_after_editing("test/scale.cuh"),
                key_after_editing("two.hpp"),
                cache_key(scale(2), "1"),
                cache_key(scale(1), "2"),
                cache_key(make_program(scale(1).kernel, "sm_80", kSources), "1")};
  const ScopedVariable flags("FOVEAL_NVRTC_FLAGS", "-DA -lineinfo");
  keys.insert(cache_key(scale(1), "1"));
  EXPECT_EQ(keys.size(), 7U);
  EXPECT_THAT(compiler_version(), testing::MatchesRegex("1[23]\\.[0-9]+\\.[0-9]+"));
}

TEST_F(KernelCacheTest, WorksAfterAMove) {
  find_or_compile(scale(1), cache);
  fs::rename(cache, root / "elsewhere");
  EXPECT_FALSE(find_or_compile(scale(1), root / "elsewhere").compiled);
}

TEST_F(KernelCacheTest, HealsDamage) {
  const std::string image = find_or_compile(scale(1), cache).binary.image;
  find_or_compile(scale(2), cache);
  const fs::path file = file_of(scale(1));
  const std::vector<std::function<void()>> damages{
      [&] { fs::resize_file(file, 0); }, [&] { fs::resize_file(file, fs::file_size(file) - 1); },
      [&] { fs::resize_file(file, fs::file_size(file) + 1); },
      [&] { std::fstream(file).seekp(-100, std::ios::end) << "junk"; },
      [&] { fs::copy_file(file_of(scale(2)), file, fs::copy_options::overwrite_existing); }};
  for (const auto& damage : damages) {
    damage();
    const CacheResult healed = find_or_compile(scale(1), cache);
    EXPECT_TRUE(healed.compiled);
    EXPECT_EQ(healed.binary.image, image);
    EXPECT_FALSE(find_or_compile(scale(1), cache).compiled);
  }
}

TEST_F(KernelCacheTest, OneOfManyProcessesAndThreadsCompiles) {
  const auto count_compilations = [&] {
    const auto ask = [&] { return find_or_compile(scale(8), cache); };
    auto other_thread = std::async(std::launch::async, ask);
    int count = 0;
    for (const CacheResult& result : {ask(), other_thread.get()})
      count += is_cubin(result.binary) ? result.compiled : 50;
    return count;
  };
  std::vector<pid_t> children(8);
  for (pid_t& child : children) child = start_process(count_compilations);
  int compilations = 0;
  for (const pid_t child : children) compilations += exit_code(child);
  EXPECT_EQ(compilations, 1);
  EXPECT_EQ(count_files(), 1);
}

TEST_F(KernelCacheTest, AKilledCompilationBlocksNobody) {
  const Program slow = scale(64);
  const pid_t child = start_process([&] { return find_or_compile(slow, cache).compiled; });
  while (!fs::exists(file_of(slow, ".lock"))) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  kill(child, SIGKILL);
  ASSERT_EQ(exit_code(child), -SIGKILL);

  testing::internal::CaptureStderr();
  const CacheResult result = find_or_compile(slow, cache);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::Not(HasSubstr("waiting")));
  EXPECT_TRUE(result.compiled && is_cubin(result.binary));
  EXPECT_EQ(count_files(), 1);
}

TEST_F(KernelCacheTest, ALongWaitIsAnnouncedAndHoldsUpNoOtherKernel) {
  fs::create_directory(cache);
  std::optional<FileLock> lock(file_of(scale(1), ".lock"));
  ASSERT_TRUE(lock->try_acquire());
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = start_process([&] {
    dup2(ends[1], STDERR_FILENO);
    auto waiting = std::async(std::launch::async, [&] { return find_or_compile(scale(1), cache); });
    return find_or_compile(scale(2), cache).compiled + waiting.get().compiled;
  });
  close(ends[1]);
  std::array<char, 512> message{};
  EXPECT_GT(read(ends[0], message.data(), message.size() - 1), 0);
  EXPECT_THAT(message.data(), HasSubstr("waiting for another process to compile scale<1>"));
  EXPECT_TRUE(fs::exists(file_of(scale(2))));
  lock.reset();
  EXPECT_EQ(exit_code(child), 2);
  close(ends[0]);
}

TEST_F(KernelCacheTest, WorksInAReadOnlyFolder) {
  fs::create_directory(cache);
  fs::permissions(root, fs::perms(0755));
  fs::permissions(cache, fs::perms(0555));
  constexpr uid_t kNobody = 65534;  // Permissions do not bind root.
  expect_to_work_unstored([] { return geteuid() != 0 || setuid(kNobody) == 0; });
}

TEST_F(KernelCacheTest, WorksInAFullFolder) {
  expect_to_work_unstored([] {
    const rlimit room{100, 100};
    return std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &room) == 0;
  });
}

TEST_F(KernelCacheTest, ACompileErrorCarriesTheLogAndLeavesNothing) {
  EXPECT_THAT(
      [&] {
        find_or_compile(make_program({"broken.cuh", "broken"}, "sm_90a", kSources), cache);
      },
      ThrowsMessage<CompileError>(testing::AllOf(HasSubstr("broken.cuh(1)"), HasSubstr("no_such_function"))));
  EXPECT_THAT(
      [&] {
        find_or_compile(make_program({"absent.cuh", "absent"}, "sm_90a", kSources), cache);
      },
      ThrowsMessage<CompileError>(HasSubstr("absent.cuh")));
  EXPECT_EQ(count_files(), 0);
}

TEST_F(KernelCacheTest, IsListedWithoutBeingCreated) {
  const ScopedVariable directory("FOVEAL_CACHE_DIR", cache);
  EXPECT_TRUE(kernel_cache_contents().empty());
  EXPECT_FALSE(fs::exists(cache));

  for (const int count : {3, 2, 1}) find_or_compile(scale(count), kernel_cache_directory());
  fs::resize_file(file_of(scale(2)), 40);
  const std::vector<CachedKernel> kernels = kernel_cache_contents();
  ASSERT_EQ(kernels.size(), 2U);
  EXPECT_EQ(kernels[0].name, "scale<1>");
  EXPECT_EQ(kernels[1].arch, "sm_90a");
  EXPECT_EQ(kernels[1].bytes, static_cast<std::int64_t>(fs::file_size(file_of(scale(3)))));
}

TEST_F(KernelCacheTest, LiesInTheUsersCacheByDefault) {
  const ScopedVariable directory("FOVEAL_CACHE_DIR", "");
  const ScopedVariable user_cache("XDG_CACHE_HOME", root);
  EXPECT_EQ(kernel_cache_directory(), root / "foveal");
}

TEST_F(KernelCacheTest, PrecompileReportsWhatTheAssemblerSaid) {
  const std::vector programs{make_program({"spills.cuh", "spills"}, "sm_90a", kSources),
                             make_program({"spills.cuh", "frugal"}, "sm_90a", kSources),
                             make_program({"serial.cuh", "serial"}, "sm_90a", kSources)};
  for (const bool cached : {false, true}) {
    const std::vector<KernelReport> reports = precompile(programs, cache);
    EXPECT_EQ(reports[0].name, "spills");
    EXPECT_EQ(reports[0].cached, cached);
    EXPECT_EQ(reports[0].registers, 24);
    EXPECT_GT(reports[0].spill_bytes, 0);
    EXPECT_GT(reports[0].stack_bytes, 0);
    EXPECT_EQ(reports[1].spill_bytes + reports[1].stack_bytes, 0);
    EXPECT_FALSE(reports[1].serialized_wgmma);
    EXPECT_TRUE(reports[2].serialized_wgmma) << reports[2].log;
  }
}

TEST_F(KernelCacheTest, PrecompileFailsIfNothingCanBeKept) {
  std::ofstream(cache) << "a file in the way";
  EXPECT_THAT([&] { precompile({scale(1)}, cache); },
              ThrowsMessage<RuntimeError>(HasSubstr("FOVEAL_CACHE_DIR")));
}

TEST(PrecompileTest, RefusesWhatNoKernelServes) {
  EXPECT_THROW(precompile_flash_attention(DType::kFloat32, 64, 64, false), TypeError);
  EXPECT_THROW(precompile_flash_attention(DType::kBFloat16, 0, 64, false), ValueError);
  EXPECT_THROW(precompile_flash_attention(DType::kBFloat16, 64, 520, false), ValueError);
}

}  // namespace
}  // namespace foveal::runtime
