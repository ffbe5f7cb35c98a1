// The wgmma instruction for every width that is a multiple of 16.
//
// Inline PTX must name each register, so the preprocessor spells the lists out. Operands in shared memory are
// given by the low word of their descriptor; the high word is 128-byte swizzle, 8 rows per 1024 bytes,
// unless `kHighA` gives the left operand another.
#pragma once

#include "base/integer.hpp"

namespace foveal::hopper {

template <int kWidth>
struct Wgmma;

// clang-format off
#define FOVEAL_EIGHT_SUMS(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

#define FOVEAL_SUMS_16 FOVEAL_EIGHT_SUMS(0)
#define FOVEAL_SUMS_32 FOVEAL_SUMS_16, FOVEAL_EIGHT_SUMS(8)
#define FOVEAL_SUMS_48 FOVEAL_SUMS_32, FOVEAL_EIGHT_SUMS(16)
#define FOVEAL_SUMS_64 FOVEAL_SUMS_48, FOVEAL_EIGHT_SUMS(24)
#define FOVEAL_SUMS_80 FOVEAL_SUMS_64, FOVEAL_EIGHT_SUMS(32)
#define FOVEAL_SUMS_96 FOVEAL_SUMS_80, FOVEAL_EIGHT_SUMS(40)
#define FOVEAL_SUMS_112 FOVEAL_SUMS_96, FOVEAL_EIGHT_SUMS(48)
#define FOVEAL_SUMS_128 FOVEAL_SUMS_112, FOVEAL_EIGHT_SUMS(56)
#define FOVEAL_SUMS_144 FOVEAL_SUMS_128, FOVEAL_EIGHT_SUMS(64)
#define FOVEAL_SUMS_160 FOVEAL_SUMS_144, FOVEAL_EIGHT_SUMS(72)
#define FOVEAL_SUMS_176 FOVEAL_SUMS_160, FOVEAL_EIGHT_SUMS(80)
#define FOVEAL_SUMS_192 FOVEAL_SUMS_176, FOVEAL_EIGHT_SUMS(88)
#define FOVEAL_SUMS_208 FOVEAL_SUMS_192, FOVEAL_EIGHT_SUMS(96)
#define FOVEAL_SUMS_224 FOVEAL_SUMS_208, FOVEAL_EIGHT_SUMS(104)
#define FOVEAL_SUMS_240 FOVEAL_SUMS_224, FOVEAL_EIGHT_SUMS(112)
#define FOVEAL_SUMS_256 FOVEAL_SUMS_240, FOVEAL_EIGHT_SUMS(120)

#define FOVEAL_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FOVEAL_NAMES_32 FOVEAL_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FOVEAL_NAMES_48 FOVEAL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FOVEAL_NAMES_64 FOVEAL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FOVEAL_NAMES_80 FOVEAL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FOVEAL_NAMES_96 FOVEAL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FOVEAL_NAMES_112 FOVEAL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FOVEAL_NAMES_128 FOVEAL_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FOVEAL_NAMES_144 FOVEAL_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FOVEAL_NAMES_160 FOVEAL_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FOVEAL_NAMES_176 FOVEAL_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FOVEAL_NAMES_192 FOVEAL_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FOVEAL_NAMES_208 FOVEAL_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FOVEAL_NAMES_224 FOVEAL_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FOVEAL_NAMES_240 FOVEAL_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FOVEAL_NAMES_256 FOVEAL_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

// The arguments after the width are the numbers of the eight operands that follow the sums.
#define FOVEAL_WGMMA(N, I0, I1, I2, I3, I4, I5, I6, I7)                                           \
  template <>                                                                                     \
  struct Wgmma<N> {                                                                               \
    template <class Element, int kTransposeA, int kTransposeB, u32 kHighA = 0x40000040>           \
    static __device__ void from_shared(float* d, u32 a, u32 b, u32 accumulate) {                  \
      asm volatile("{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %" #I2 ", 0;"                  \
                   " mov.b64 a, {%" #I0 ", %" #I6 "};   mov.b64 b, {%" #I1 ", 0x40000040};"       \
                   " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32%" #I3 " {" FOVEAL_NAMES_##N   \
                   "}, a, b, p, 1, 1, %" #I4 ", %" #I5 "; }"                                      \
                   : FOVEAL_SUMS_##N                                                              \
                   : "r"(a), "r"(b), "r"(accumulate), "C"(Element::kPtxOperands),                 \
                     "n"(kTransposeA), "n"(kTransposeB), "n"(kHighA));                            \
    }                                                                                             \
    static __device__ void from_shared_fp8(float* d, u32 a, u32 b, u32 accumulate) {              \
      asm volatile("{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %" #I2 ", 0;"                  \
                   " mov.b64 a, {%" #I0 ", 0x40000040}; mov.b64 b, {%" #I1 ", 0x40000040};"       \
                   " wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" FOVEAL_NAMES_##N \
                   "}, a, b, p, 1, 1; }"                                                          \
                   : FOVEAL_SUMS_##N                                                              \
                   : "r"(a), "r"(b), "r"(accumulate));                                            \
    }                                                                                             \
    template <class Element, int kTransposeB>                                                     \
    static __device__ void from_registers(float* d, const u32* a, u32 b, u32 accumulate) {        \
      asm volatile("{ .reg .pred p; .reg .b64 b; setp.ne.u32 p, %" #I5 ", 0;"                     \
                   " mov.b64 b, {%" #I4 ", 0x40000040};"                                          \
                   " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32%" #I6 " {" FOVEAL_NAMES_##N   \
                   "}, {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, b, p, 1, 1, %" #I7 "; }"         \
                   : FOVEAL_SUMS_##N                                                              \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(accumulate),         \
                     "C"(Element::kPtxOperands), "n"(kTransposeB));                               \
    }                                                                                             \
  };

FOVEAL_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
FOVEAL_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
FOVEAL_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
FOVEAL_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
FOVEAL_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
FOVEAL_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
FOVEAL_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
FOVEAL_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
FOVEAL_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
FOVEAL_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
FOVEAL_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
FOVEAL_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
FOVEAL_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
FOVEAL_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
FOVEAL_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
FOVEAL_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace foveal::hopper
