// Warpgroup matrix multiplication: 64 rows of 32 bytes times N such rows, asynchronous.
#pragma once
#include "arch/mma/wgmma_layout.h"
#include "arch/mma/wgmma_descriptors.h"

namespace sparge {

DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int N>
DEVICE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int N>
DEVICE void pin(int (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Waits for the oldest commits, while STILL_RUNNING later ones go on.
template <int STILL_RUNNING>
DEVICE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

template <int STILL_RUNNING, class T, int N>
DEVICE void await_multiplies(T (&result)[N]) {
  await_multiplies<STILL_RUNNING>();
  pin(result);
}

// Inline PTX must spell out every register. The inputs follow the N / 2 accumulator registers.
#define SPARGE_D8(C, i) \
  C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define SPARGE_D32(C, i) \
  SPARGE_D8(C, i), SPARGE_D8(C, i + 8), SPARGE_D8(C, i + 16), SPARGE_D8(C, i + 24)
#define SPARGE_D_64(C) SPARGE_D32(C, 0)
#define SPARGE_D_128(C) SPARGE_D_64(C), SPARGE_D32(C, 32)
#define SPARGE_D_256(C) SPARGE_D_128(C), SPARGE_D32(C, 64), SPARGE_D32(C, 96)
#define SPARGE_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPARGE_NAMES_128 \
  SPARGE_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPARGE_NAMES_256 \
  SPARGE_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SPARGE_WGMMA_OF(TYPES, C, N, INPUT_NAMES, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SPARGE_NAMES_##N "}, " \
               INPUT_NAMES ";"                                                           \
               : SPARGE_D_##N(C)                                                         \
               : __VA_ARGS__, "l"(b), "n"(int(ACCUMULATE)), "n"(int(B_ROWS_ARE_DEPTH)))
// Only floats take signs, and only 16-bit ones can be transposed.
#define SPARGE_WGMMA(N, NAMES, TRANSPOSES, ...)                                             \
  if constexpr (ELEMENT == Element::BF16)                                                   \
    SPARGE_WGMMA_OF("k16.f32.bf16.bf16", "+f", N, NAMES ", 1, 1, " TRANSPOSES, __VA_ARGS__); \
  else if constexpr (ELEMENT == Element::F16)                                               \
    SPARGE_WGMMA_OF("k16.f32.f16.f16", "+f", N, NAMES ", 1, 1, " TRANSPOSES, __VA_ARGS__);   \
  else if constexpr (ELEMENT == Element::INT8)                                              \
    SPARGE_WGMMA_OF("k32.s32.s8.s8", "+r", N, NAMES, __VA_ARGS__);                          \
  else if constexpr (ELEMENT == Element::E4M3)                                              \
    SPARGE_WGMMA_OF("k32.f32.e4m3.e4m3", "+f", N, NAMES ", 1, 1", __VA_ARGS__);             \
  else if constexpr (A_ELEMENT == Element::E4M3)                                            \
    SPARGE_WGMMA_OF("k32.f32.e4m3.e5m2", "+f", N, NAMES ", 1, 1", __VA_ARGS__);             \
  else                                                                                      \
    SPARGE_WGMMA_OF("k32.f32.e5m2.e5m2", "+f", N, NAMES ", 1, 1", __VA_ARGS__)
#define SPARGE_A "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3])

// d = a b, or d += a b. The descriptor b is stored N x 16 like K, or 16 x N like a 16-bit V.
// a's element matters only where b's is E5M2.
template <Element ELEMENT, int N, bool ACCUMULATE, bool B_ROWS_ARE_DEPTH,
          Element A_ELEMENT = ELEMENT>
struct Mma {
  static_assert(N == 64 || N == 128 || N == 256);

  template <class T>
  DEVICE static void run(T* d, const RegisterOperand& a, u64 b) {
    static_assert(N <= 128);
    if constexpr (N == 64) {
      SPARGE_WGMMA(64, "{%32, %33, %34, %35}, %36, %37", "%38", SPARGE_A);
    } else {
      SPARGE_WGMMA(128, "{%64, %65, %66, %67}, %68, %69", "%70", SPARGE_A);
    }
  }

  template <class T>
  DEVICE static void run(T* d, u64 a, u64 b) {
    if constexpr (N == 64) {
      SPARGE_WGMMA(64, "%32, %33, %34", "0, %35", "l"(a));
    } else if constexpr (N == 128) {
      SPARGE_WGMMA(128, "%64, %65, %66", "0, %67", "l"(a));
    } else {
      SPARGE_WGMMA(256, "%128, %129, %130", "0, %131", "l"(a));
    }
  }
};

}  // namespace sparge
