// cuBLASLt, opened on first use. The part of its interface that foveal calls is declared here, so that the
// build needs no cuBLAS.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "foveal/tensor.hpp"
#include "runtime/library.hpp"

namespace foveal::runtime::cublas {

using Status = int;

enum class Type : int { kFloat32 = 0, kFloat16 = 2, kBFloat16 = 14 };
enum class Compute : int { kFloat32 = 68 };
enum class LayoutKey : int { kBatches = 5, kBatchStride = 6 };
enum class OperationKey : int { kTransposeA = 3, kTransposeB = 4 };
enum class PreferenceKey : int {
  kWorkspaceBytes = 1,
  kReductions = 3,
  kAlignmentA = 5,
  kAlignmentB = 6,
  kAlignmentC = 7,
  kAlignmentD = 8
};

/// Lets a sum be split only if its parts are added afterwards, in fp32 and in a fixed order.
inline constexpr std::uint32_t kReduceInComputeType = 2;

struct Handle;
struct Layout;
struct Operation;
struct Preference;

struct Algorithm {
  std::array<std::uint64_t, 8> data;
};

struct Choice {
  Algorithm algorithm;
  std::size_t workspace_bytes;
  Status state;
  float waves;
  std::array<int, 4> reserved;
};

Status cublasLtCreate(Handle** handle);
const char* cublasLtGetStatusString(Status status);
std::size_t cublasLtGetVersion();
Status cublasLtMatrixLayoutCreate(Layout** layout, Type type, std::uint64_t rows, std::uint64_t columns,
                                  std::int64_t column_stride);
Status cublasLtMatrixLayoutSetAttribute(Layout* layout, LayoutKey key, const void* value, std::size_t bytes);
Status cublasLtMatrixLayoutDestroy(Layout* layout);
Status cublasLtMatmulDescCreate(Operation** operation, Compute compute, Type factors);
Status cublasLtMatmulDescSetAttribute(Operation* operation, OperationKey key, const void* value,
                                      std::size_t bytes);
Status cublasLtMatmulDescDestroy(Operation* operation);
Status cublasLtMatmulPreferenceCreate(Preference** preference);
Status cublasLtMatmulPreferenceSetAttribute(Preference* preference, PreferenceKey key, const void* value,
                                            std::size_t bytes);
Status cublasLtMatmulPreferenceDestroy(Preference* preference);
Status cublasLtMatmulAlgoGetHeuristic(Handle* handle, Operation* operation, Layout* a, Layout* b, Layout* c,
                                      Layout* d, Preference* preference, int wanted, Choice* choices,
                                      int* found);
Status cublasLtMatmul(Handle* handle, Operation* operation, const void* alpha, const void* a,
                      Layout* a_layout, const void* b, Layout* b_layout, const void* beta, const void* c,
                      Layout* c_layout, void* d, Layout* d_layout, const Algorithm* algorithm,
                      void* workspace, std::size_t workspace_bytes, void* stream);

#define FOVEAL_IMPORT_CUBLAS(name) \
  decltype(cublas::name)* const name = library.function<decltype(cublas::name)>(#name)

struct Functions {
  Library library =
      Library::of_toolkit("libcublasLt.so", "Matrix products on a GPU need cuBLAS", "nvidia-cublas");
  FOVEAL_IMPORT_CUBLAS(cublasLtCreate);
  FOVEAL_IMPORT_CUBLAS(cublasLtGetStatusString);
  FOVEAL_IMPORT_CUBLAS(cublasLtGetVersion);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatrixLayoutCreate);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatrixLayoutSetAttribute);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatrixLayoutDestroy);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulDescCreate);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulDescSetAttribute);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulDescDestroy);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulPreferenceCreate);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulPreferenceSetAttribute);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulPreferenceDestroy);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmulAlgoGetHeuristic);
  FOVEAL_IMPORT_CUBLAS(cublasLtMatmul);
};

/// Throws RuntimeError if the library is not found.
const Functions& functions();

/// The one handle of a device, for all threads and streams.
Handle* handle(Device device);

/// Throws RuntimeError("cuBLASLt cannot <action>: <its reason>") unless `status` is a success.
void check(Status status, std::string_view action);

}  // namespace foveal::runtime::cublas
