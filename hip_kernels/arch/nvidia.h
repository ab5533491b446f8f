// NVIDIA, from Ampere on: the primitives that arch/amd.h documents. NVRTC has no headers.
#pragma once

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define ENTRY(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define KERNEL(NAME, PARAMS, ...)                             \
  DEVICE void run_##NAME(const PARAMS& p);                    \
  ENTRY(__VA_ARGS__) NAME(const __grid_constant__ PARAMS p) { \
    griddepcontrol_wait();                                    \
    run_##NAME(p);                                            \
  }                                                           \
  DEVICE void run_##NAME(const PARAMS& p)

namespace sparge {

constexpr int WAVE = 32;
enum { SHARED_KIB = __CUDA_ARCH__ == 900 ? 228 : 100 };  // The least that an SM has
constexpr int SHARED_BANKS = 32;
constexpr bool FP8_IS_FNUZ = false;
using LaneMask = u32;
constexpr LaneMask ALL_LANES = 0xffffffffu;

// Programmatic dependent launch: a kernel may start before the previous one ends, and waits here.
DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE int group_index() { return blockIdx.x; }
DEVICE void group_barrier() { __syncthreads(); }

DEVICE u32 shuffle(u32 x, int lane) { return __shfl_sync(ALL_LANES, x, lane); }
DEVICE u32 read_lane(u32 x, int lane) { return shuffle(x, lane); }
DEVICE u32 uniform(u32 x) { return x; }
DEVICE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(ALL_LANES, x, mask); }
DEVICE LaneMask ballot(bool condition) { return __ballot_sync(ALL_LANES, condition); }
DEVICE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }
DEVICE u32 sum_lanes(u32 x) { return __reduce_add_sync(ALL_LANES, x); }
DEVICE int popcount(LaneMask lanes) { return __popc(lanes); }
DEVICE int highest_lane(LaneMask lanes) { return 31 - __clz(lanes); }
DEVICE int popcount(u64 bits) { return __popcll(bits); }
DEVICE int atomic_add(int* x, int n) { return atomicAdd(x, n); }

DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Instructions read the kernel's parameters in place, so those take no registers.
template <class Params>
DEVICE const Params& reload_params(const Params& params) {
  return params;
}

DEVICE void sched_barrier() {}  // ptxas limits register pressure by itself.

DEVICE int dot4(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

template <int A, int B, int C, int D>
DEVICE u32 byte_perm(u32 low, u32 high) {
  return __byte_perm(low, high, A | B << 4 | C << 8 | D << 12);
}

template <Element ELEMENT, bool ROUGH = false>
DEVICE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (ELEMENT == Element::BF16)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Rounds x / BYTE_STEP, up to 255, to a byte. NaN and negative numbers become 0. ptxas makes one
// instruction of each pair.
constexpr float BYTE_STEP = 1;
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, "
      "%4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0;\n"
      "cvt.pack.sat.u8.s32.b32 %0, b, a, high;}" : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}" : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

constexpr bool HAS_CVT_E4M3 = __CUDA_ARCH__ >= 890;
template <int HALF>
DEVICE u32 cvt_e4m3(u32 bytes) {
  u32 pair;
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[HALF]));
  return pair;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 shared_address(const void* x) { return u32(__cvta_generic_to_shared(x)); }

template <class T> DEVICE T* as_global(T* x) { return x; }

template <class T> DEVICE T load_constant(const T* x) { return __ldg(x); }

DEVICE float bits_to_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 float_to_bits(float x) { return __float_as_uint(x); }

DEVICE float half_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE float fabs(float x) { return fabsf(x); }
DEVICE float floor(float x) { return floorf(x); }
DEVICE float rint(float x) { return rintf(x); }
DEVICE float sqrt(float x) { return __fsqrt_rn(x); }
DEVICE double ceil(double x) { return ::ceil(x); }
DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float fmax(float a, float b) { return fmaxf(a, b); }
DEVICE float saturate(float x) { return __saturatef(x); }

#define SPARGE_APPROXIMATE(NAME, INSTRUCTION)           \
  DEVICE float NAME(float x) {                          \
    asm(INSTRUCTION ".f32 %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                           \
  }
SPARGE_APPROXIMATE(fast_exp2, "ex2.approx.ftz")
SPARGE_APPROXIMATE(fast_log2, "lg2.approx.ftz")
SPARGE_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
SPARGE_APPROXIMATE(fast_sine, "sin.approx.ftz")
SPARGE_APPROXIMATE(fast_tanh, "tanh.approx")
#undef SPARGE_APPROXIMATE

}  // namespace sparge
