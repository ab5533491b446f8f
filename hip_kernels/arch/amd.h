// AMD's CDNA and RDNA. Compiler builtins only: hipRTC may come without vendor headers.
#pragma once

#if defined(__GFX11__) || defined(__GFX12__)
#define SPARGE_RDNA
#endif

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define ENTRY(THREADS) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS))) void
#define KERNEL(NAME, PARAMS, THREADS, ...) ENTRY(THREADS) NAME(const PARAMS p)

namespace sparge {

#ifdef SPARGE_RDNA
using LaneMask = u32;
DEVICE LaneMask ballot(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
#else
using LaneMask = u64;
DEVICE LaneMask ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
#endif
constexpr int WAVE = 8 * sizeof(LaneMask);
enum { SHARED_KIB = 64 };  // The least that a compute unit has
#ifdef __gfx950__
constexpr int SHARED_BANKS = 64;  // For reads of 64 and of 128 bits
#else
constexpr int SHARED_BANKS = 32;
#endif
#ifdef __gfx942__
constexpr bool FP8_IS_FNUZ = true;
#else
constexpr bool FP8_IS_FNUZ = false;
#endif

template <class T, int N>
using Registers = T __attribute__((ext_vector_type(N)));

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int group_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE void group_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE u32 shuffle(u32 x, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, x); }
DEVICE u32 shuffle_xor(u32 x, int mask) { return shuffle(x, (thread_index() % WAVE) ^ mask); }
DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }

DEVICE int highest_lane(LaneMask lanes) { return 63 - __builtin_clzll(lanes); }
DEVICE int popcount(u64 bits) { return __builtin_popcountll(bits); }
DEVICE int atomic_add(int* x, int n) { return __atomic_fetch_add(x, n, __ATOMIC_RELAXED); }

DEVICE u32 sum_lanes(u32 x) {
  UNROLL_FOR (int mask = 1; mask < WAVE; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// Both results are in scalar registers, so arithmetic on them needs no vector instructions.
DEVICE u32 read_lane(u32 x, int lane) { return __builtin_amdgcn_readlane(x, lane); }
DEVICE u32 uniform(u32 x) { return __builtin_amdgcn_readfirstlane(x); }  // x is wave-uniform.

// Hides x from the optimizer, so that nothing derived from it is hoisted out of a loop.
DEVICE int opaque(int x) {
  asm volatile("" : "+v"(x));
  return x;
}

// The kernel's parameters, through a pointer that is opaque to the optimizer. Fields are then
// loaded where they are used, and do not occupy scalar registers from the kernel's start.
template <class Params>
DEVICE const Params& reload_params(const Params&) {
  using InConstants = const __attribute__((address_space(4))) Params*;
  auto params = InConstants(__builtin_amdgcn_kernarg_segment_ptr());
  asm volatile("" : "+s"(params));
  return *(const Params*)params;
}

// No instruction is scheduled across this point. That limits register pressure.
DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(0); }

DEVICE void memcpy(void* to, const void* from, u64 bytes) { __builtin_memcpy(to, from, bytes); }
DEVICE float bits_to_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 float_to_bits(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

// sum + dot(a, b), for vectors of four int8.
DEVICE int dot4(u32 a, u32 b, int sum) {
#ifdef SPARGE_RDNA
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

// Gathers bytes A, B, C and D. Bytes 0 to 3 are in `low`, and 4 to 7 in `high`.
template <int A, int B, int C, int D>
DEVICE u32 byte_perm(u32 low, u32 high) {
  return __builtin_amdgcn_perm(high, low, A | B << 8 | C << 16 | D << 24);
}

// Rounds two floats to 16 bits each. Only gfx950 has an instruction for bfloat16. Elsewhere ROUGH
// takes one instruction per number: it rounds ties away from zero, and may lose a NaN.
template <Element ELEMENT, bool ROUGH = false>
DEVICE u32 pack(float first, float second) {
  if constexpr (ELEMENT == Element::F16)
    return __builtin_bit_cast(u32, Registers<_Float16, 2>{_Float16(first), _Float16(second)});
#ifdef __gfx950__
  return __builtin_bit_cast(u32, Registers<__bf16, 2>{__bf16(first), __bf16(second)});
#else
  const auto round = [](float x) {
    const u32 bits = float_to_bits(x);
    if (ROUGH) return bits + 0x8000;
    return x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return byte_perm<2, 3, 6, 7>(round(first), round(second));
#endif
}

// Rounds x / BYTE_STEP, up to 255, to a byte. NaN and negative numbers become 0.
constexpr float BYTE_STEP = 1.f / 65535;
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  return byte_perm<0, 2, 4, 6>(__builtin_bit_cast(u32, __builtin_amdgcn_cvt_pknorm_u16(a, b)),
                               __builtin_bit_cast(u32, __builtin_amdgcn_cvt_pknorm_u16(c, d)));
}

// Rounds to this GPU's e4m3. The numbers must lie within its range. Only 8-bit kernels use it.
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
#if defined(__gfx90a__) || defined(__GFX11__)
  __builtin_trap();
#else
  const u32 low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, __builtin_bit_cast(u32, a), false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);
#endif
}

// Converts the first (HALF = 0) or last two of four OCP e4m3 numbers to float16.
template <int HALF>
DEVICE u32 cvt_e4m3(u32 bytes);
#ifdef __gfx950__
constexpr bool HAS_CVT_E4M3 = true;
template <int HALF>
DEVICE u32 cvt_e4m3(u32 bytes) {
  return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, 1, HALF));
}
#else
constexpr bool HAS_CVT_E4M3 = false;
#endif

DEVICE u32 multiply_halves(u32 a, u32 b) {
  using Halves = Registers<_Float16, 2>;
  return __builtin_bit_cast(u32, __builtin_bit_cast(Halves, a) * __builtin_bit_cast(Halves, b));
}

// Marks an address as global. A flat load would also count in the waits for LDS.
template <class T>
DEVICE T* as_global(T* x) {
  using Global = __attribute__((address_space(1))) T*;
  return (T*)Global(u64(x));
}

// For memory that nothing writes during the kernel, so that equal loads may be merged.
template <class T>
DEVICE T load_constant(const T* x) {
  using Constant = const __attribute__((address_space(4))) T*;
  return *Constant(x);
}

// Exact, or correctly rounded.
DEVICE float fabs(float x) { return __builtin_fabsf(x); }  // A modifier of an operand
DEVICE float floor(float x) { return __builtin_floorf(x); }
DEVICE float rint(float x) { return __builtin_rintf(x); }
DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE double ceil(double x) { return __builtin_ceil(x); }
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }        // Ignores a NaN.
DEVICE float saturate(float x) { return __builtin_amdgcn_fmed3f(x, 0, 1); }  // Clamps to [0, 1].

// Approximate, so the block map's bits must not depend on them.
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_sine(float x) { return __builtin_amdgcn_sinf(x * 0.1591549431f); }  // -pi to pi

// tanh(x) = 1 - 2 / (exp(2x) + 1) cancels near zero, where a Taylor series replaces it.
DEVICE float fast_tanh(float x) {
  const float far = 1 - 2 * fast_reciprocal(fast_exp2(x * 2.885390082f) + 1), square = x * x;
  const float near = x + x * square * (square * (2.f / 15) - 1.f / 3);
  return square < 0.015f ? near : far;
}

}  // namespace sparge
