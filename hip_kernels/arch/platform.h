// The primitives of the architecture being compiled for, and what is built from them alone.
//
// KERNEL(name, Params, THREADS[, GROUPS]) opens a kernel whose parameters are `p`. With GROUPS, an
// NVIDIA workgroup may take up to its share of the registers where so many fill a compute unit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define UNROLL _Pragma("unroll")
#define SPARGE_PRAGMA(TEXT) _Pragma(#TEXT)
#define UNROLL_BY(N) SPARGE_PRAGMA(unroll N)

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
DEVICE constexpr bool is_fnuz(Element x) { return x >= Element::E4M3_FNUZ; }
DEVICE constexpr bool is_e5m2(Element x) { return x == Element::E5M2 || x == Element::E5M2_FNUZ; }

// The largest e4m3 number of this GPU, and its logarithm in base 2.
constexpr float FP8_MAX = FP8_IS_FNUZ ? 240 : 448;
constexpr float LOG_FP8_MAX = FP8_IS_FNUZ ? 7.906890596f : 8.807354922f;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

constexpr int VEC_ELEMENTS = 8;  // Neighbouring 16-bit elements that a lane reads at once
using Vec128 = Vector<u32, VEC_ELEMENTS / 2>;

constexpr int SPAN = 64;  // Keys. A block is one or two spans.

constexpr float LOWEST_FLOAT = -0x1.fffffep127f;
constexpr float LOG2_E = 1.442695041f, LN_2 = 0.6931471806f;

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T greater(T a, T b) { return b > a ? b : a; }
template <class T> DEVICE T clamp(T x, T low, T high) { return lesser(greater(x, low), high); }
DEVICE float confine(float x, float low, float high) {  // A NaN becomes `low`.
  return -max_number(-max_number(x, low), -high);
}
DEVICE float magnitude(float x) { return max_number(x, -x); }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float minus_infinity() { return bits_to_float(0xff800000u); }

// The two 16-bit elements of a word, the one at the lower address first.
template <Element ELEMENT>
DEVICE Vector<float, 2> unpack(u32 pair) {
  if constexpr (ELEMENT == Element::BF16)
    return {bits_to_float(pair << 16), bits_to_float(pair & 0xffff0000u)};
  else
    return {half_to_float(u16(pair)), half_to_float(u16(pair >> 16))};
}

}  // namespace sparge
