// The functions that a score_mod's generated source calls. sparge/_score_mod/operations.py has them
// in NumPy. A score_mod also runs on padding, so each is defined for all operands.
#pragma once
#include "common/params.h"

namespace sparge::score_mod {

// Functions, since compilers warn of a value that is compared with itself.
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool at_most(T a, T b) { return a <= b; }

// Both propagate a NaN, as in torch.
template <class T> DEVICE T minimum(T a, T b) { return a < b || !equal(a, a) ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || !equal(a, a) ? a : b; }

DEVICE int absolute(int x) { return x < 0 ? 0u - u32(x) : x; }
DEVICE float absolute(float x) { return bits_to_float(float_to_bits(x) & 0x7fffffffu); }
DEVICE int to_int(float x) { return x == x ? int(fclamp(x, -2147483648.f, 2147483520.f)) : 0; }
DEVICE int shift_left(int x, int by) { return u32(by) < 32 ? u32(x) << by : 0; }
DEVICE int shift_right(int x, int by) { return x >> min(u32(by), 31u); }

// A negative quotient is ~((|a| - 1) / |b|), so one unsigned division serves all signs.
DEVICE int floor_divide(int a, int b) {
  const bool is_negative = b < 0 ? a > 0 : a < 0;
  const u32 quotient = (u32(absolute(a)) - is_negative) / max(u32(absolute(b)), 1u);
  return b == 0 ? 0 : is_negative ? ~quotient : quotient;
}
DEVICE int modulo(int a, int b) { return b == 0 ? 0 : u32(a) - u32(floor_divide(a, b)) * u32(b); }

// a / b may round up to an integer. The exact remainder then has the wrong sign.
DEVICE Float2 divmod(float a, float b) {
  const float quotient = floor(a / b);
  const float remainder = quotient == 0 ? a : fma(-quotient, b, a);
  if (remainder != remainder && b != 0) return {remainder, remainder};  // For an infinite a
  const bool is_over = b < 0 ? remainder > 0 : remainder < 0;
  return {is_over ? quotient - 1 : quotient, is_over ? remainder + b : remainder};
}
DEVICE float floor_divide(float a, float b) { return divmod(a, b)[0]; }
DEVICE float modulo(float a, float b) { return divmod(a, b)[1]; }

// With a negative exponent the result is cut toward zero, as in torch.
DEVICE int power(int base, int exponent) {
  if (exponent < 0) return absolute(base) != 1 ? 0 : exponent & 1 ? base : 1;
  u32 result = 1;
  for (u32 factor = base; exponent; exponent >>= 1, factor *= factor)
    result *= exponent & 1 ? factor : 1;
  return result;
}

DEVICE float power(float base, float exponent) {
  const bool is_one = exponent == 0 || absolute(base) == 1;  // 0 * infinity would be NaN.
  const float size = is_one ? 1 : fast_exp2(exponent * fast_log2(absolute(base)));
  const bool is_whole = floor(exponent) == exponent;
  const bool is_odd = is_whole && floor(exponent / 2) != exponent / 2;
  if (base < 0 && !is_whole && base != minus_infinity()) return bits_to_float(0x7fc00000u);
  return is_odd && int(float_to_bits(base)) < 0 ? -size : size;
}

// Near zero, 1 + x would lose the digits of x, so a Taylor series replaces it.
DEVICE float log_one_plus(float x) {
  const float near = x + x * x * (x * (1.f / 3 + x * (x * 0.2f - 0.25f)) - 0.5f);
  return absolute(x) < 0.0625f ? near : fast_log2(1 + x) * LN_2;
}

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }

// To [-pi, pi]. 2 pi is a sum of two floats, since its rounding error is multiplied by `turns`.
DEVICE float reduce_angle(float x) {
  const float turns = rint(x * 0.1591549431f);
  return fma(turns, 1.748455531e-7f, fma(turns, -6.283185482f, x));
}
DEVICE float sine(float x) { return fast_sine(reduce_angle(x)); }
DEVICE float cosine(float x) { return fast_sine(1.570796327f - absolute(reduce_angle(x))); }

enum class Half : u16 {};
enum class BrainFloat : u16 {};

template <class T> DEVICE T element(const T* x) { return load_constant(x); }
DEVICE int element(const i64* x) { return load_constant(reinterpret_cast<const int*>(x)); }
DEVICE u16 bits_at(const void* x) { return load_constant(static_cast<const u16*>(x)); }
DEVICE float element(const Half* x) { return half_to_float(bits_at(x)); }
DEVICE float element(const BrainFloat* x) { return bits_to_float(u32(bits_at(x)) << 16); }

// A negative index counts from the end, and one that is out of range takes the nearest element.
DEVICE u32 clamp_index(int index, int size) {
  return min(max(index < 0 ? index + size : index, 0), size - 1);
}

template <class T, class... Indices>
DEVICE auto look_up(const Table& table, Indices... indices) {
  u32 offset = 0;
  [[maybe_unused]] const int* size = table.sizes;
  ((offset = offset * *size + clamp_index(indices, *size), ++size), ...);
  return element(static_cast<const T*>(table.data) + offset);
}

}  // namespace sparge::score_mod
