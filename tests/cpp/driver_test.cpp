#include "runtime/driver.hpp"

#include <gmock/gmock.h>

#include <future>

#include "device_allocator.hpp"
#include "foveal/error.hpp"
#include "runtime/compiler.hpp"
#include "runtime/tensor_map.hpp"

namespace foveal::runtime {
namespace {

// Each block reports the size of its cluster, by way of the last word of its shared memory.
const SourceFiles kProbe{{"probe.cuh", R"(
  struct Params { int* out; int shared_words; };
  __global__ void probe(Params params) {
    extern __shared__ volatile int shared[];
    int cluster_blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster_blocks));
    shared[params.shared_words - 1] = cluster_blocks;
    params.out[blockIdx.x] = shared[params.shared_words - 1];
  })"}};

CUcontext current_context() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "read the context");
  return context;
}

TEST(Support, NamesAnOldGpuOrDriver) {
  const auto refuses = [](const char* reason) {
    return testing::ThrowsMessage<RuntimeError>(testing::HasSubstr(reason));
  };
  EXPECT_NO_THROW(check_support({.name = "A100", .compute_capability = 80}, 12080));
  EXPECT_THAT([] { check_support({.name = "Tesla T4", .compute_capability = 75}, 13000); },
              refuses("8.0 (Ampere) or later, but the Tesla T4 has 7.5"));
  EXPECT_THAT([] { check_support({.name = "A100", .compute_capability = 80}, 12060); },
              refuses("CUDA 12.8 (release 570 or later), but this one is for CUDA 12.6"));
  EXPECT_NO_THROW(check_loadable("12.9.86", 12080, ""));
  EXPECT_NO_THROW(check_loadable("12.8.93", 13000, ""));
  EXPECT_THAT(
      [] { check_loadable("13.0.88", 12080, "go back"); },
      refuses(
          "CUDA 12.8, and cannot load kernels that NVRTC 13.0.88 has compiled. Update the driver, or go"));
}

class HopperTest : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_devices().empty() || cuda_devices().back().compute_capability != 90)
      GTEST_SKIP() << "no Hopper GPU";
    device = Device::cuda(static_cast<int>(cuda_devices().size()) - 1);
  }

  Device device;
  DeviceAllocator allocator;
};

TEST_F(HopperTest, LaunchesFromAThreadWithoutAContextAndLeavesItSo) {
  const Tensor out = allocator.allocate({4}, DType::kInt32, device);
  const int shared_bytes = device_properties(device).max_shared_bytes;
  const struct {
    int* out;
    int shared_words;
  } params{out.data_as<int>(), shared_bytes / 4};
  const Binary binary = compile(make_program({"probe.cuh", "probe"}, "sm_90a", kProbe));

  auto context_afterwards = std::async(std::launch::async, [&] {
    launch_function({}, device, load_function(device, binary.image.data(), binary.symbol.c_str()), "probe",
                    {.blocks = 4, .shared_bytes = shared_bytes, .cluster_blocks = 2}, &params);
    make_tensor_map(out, {4}, 0);
    return current_context();
  });
  EXPECT_EQ(context_afterwards.get(), nullptr);
  EXPECT_THAT(DeviceAllocator::download<int>(out), testing::Each(2));
}

TEST_F(HopperTest, TensorMapsTakeExpandedAxesAndNameWhatTheyRefuse) {
  const Tensor memory = allocator.allocate({4096}, DType::kBFloat16, device);
  const auto map_with = [&](const Dims& strides) {
    make_tensor_map(TensorView(memory.data(), memory.dtype(), device, {1, 4, 8, 64}, strides), {1, 1, 8, 64});
  };
  EXPECT_NO_THROW(map_with({3, 0, 64, 1}));
  EXPECT_THAT(
      [&] {
        map_with({0, 0, 65, 1});
      },
      testing::ThrowsMessage<RuntimeError>(testing::HasSubstr("65")));
}

TEST(DriverTest, AnAbsentGpuIsAnError) {
  EXPECT_THROW(device_properties(Device::cuda(static_cast<int>(cuda_devices().size()))), RuntimeError);
}

TEST(LibraryTest, AnAbsentLibraryIsNamedWithAdvice) {
  EXPECT_THAT([] { Library("libabsent.so.1", "Install it."); },
              testing::ThrowsMessage<RuntimeError>(testing::HasSubstr("libabsent.so.1. Install it.")));
}

}  // namespace
}  // namespace foveal::runtime
