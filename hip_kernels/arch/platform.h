// The target's primitives, and the basic types and functions that every kernel uses.
//
// KERNEL(name, Params, THREADS[, GROUPS]) opens a kernel whose parameters are `p`. On NVIDIA,
// GROUPS is the number of workgroups that must fit on an SM, which sets the register limit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define UNROLL_FOR _Pragma("unroll") for
#define UNROLL_1_FOR _Pragma("unroll 1") for
#define UNROLL_2_FOR _Pragma("unroll 2") for
#define UNROLL_4_FOR _Pragma("unroll 4") for
#define UNROLL_8_FOR _Pragma("unroll 8") for

namespace sparge {
enum class Element { F16, BF16, INT8, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ };
}

#ifdef __AMDGCN__
#include "arch/amd.h"
#else
#include "arch/nvidia.h"
#endif

namespace sparge {

DEVICE constexpr bool is_byte(Element x) { return x != Element::F16 && x != Element::BF16; }
template <Element ELEMENT>
constexpr int BYTES_IN = ELEMENT == Element::F16 || ELEMENT == Element::BF16 ? 2 : 1;
DEVICE constexpr bool is_fnuz(Element x) { return x >= Element::E4M3_FNUZ; }
DEVICE constexpr bool is_e5m2(Element x) { return x == Element::E5M2 || x == Element::E5M2_FNUZ; }

// The largest e4m3 number of this GPU, and its logarithm in base 2.
constexpr float FP8_MAX = FP8_IS_FNUZ ? 240 : 448;
constexpr float LOG_FP8_MAX = FP8_IS_FNUZ ? 7.906890596f : 8.807354922f;

template <bool B, class T, class F> struct conditional {
  using type = T;
};
template <class T, class F> struct conditional<false, T, F> {
  using type = F;
};
template <bool B, class T, class F> using conditional_t = typename conditional<B, T, F>::type;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

constexpr int VEC_ELEMENTS = 8;  // Adjacent 16-bit elements that a lane reads at once
using Vec128 = Vector<u32, VEC_ELEMENTS / 2>;
#ifdef __AMDGCN__
using Words128 = Registers<u32, 4>;  // A Vec128 that a conditional load leaves in one piece
#else
using Words128 = Vec128;
#endif
using Float2 = Vector<float, 2>;
using Float4 = Vector<float, 4>;
using Float8 = Vector<float, VEC_ELEMENTS>;

// Element i of an array of vectors.
template <class Vec>
DEVICE auto element(const Vec* all, int i) {
  constexpr int N = sizeof(Vec) / sizeof(all[0][0]);
  return all[i / N][i % N];
}

constexpr int SPAN = 64;  // Keys are masked and loaded in spans. A block is one or two spans.

constexpr float LOWEST_FLOAT = -0x1.fffffep127f;
constexpr float LOG2_E = 1.442695041f, LN_2 = 0.6931471806f;

template <class T> DEVICE constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T max(T a, T b) { return b > a ? b : a; }
template <class T> DEVICE T clamp(T x, T low, T high) { return min(max(x, low), high); }
DEVICE float fclamp(float x, float low, float high) {  // A NaN becomes `low`.
  return -fmax(-fmax(x, low), -high);
}
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float minus_infinity() { return bits_to_float(0xff800000u); }

// The lower (0) or upper (1) 16 bits of two words, as one word.
DEVICE u32 join_halves(u32 first, u32 second, int half) {
  return half ? byte_perm<2, 3, 6, 7>(first, second) : byte_perm<0, 1, 4, 5>(first, second);
}

// Rounds N numbers to 16 bits each.
template <Element ELEMENT, int N>
DEVICE Vector<u32, N / 2> pack(const Vector<float, N>& x) {
  Vector<u32, N / 2> words;
  UNROLL_FOR (int i = 0; i < N; i += 2) words[i / 2] = pack<ELEMENT>(x[i], x[i + 1]);
  return words;
}

// The two 16-bit elements of a word, the one at the lower address first.
template <Element ELEMENT>
DEVICE Float2 unpack(u32 pair) {
  if constexpr (ELEMENT == Element::BF16)
    return {bits_to_float(pair << 16), bits_to_float(pair & 0xffff0000u)};
  else return {half_to_float(u16(pair)), half_to_float(u16(pair >> 16))};
}

}  // namespace sparge
