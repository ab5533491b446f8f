// What a logits hook's generated source calls. sparge/_score_mod/operations.py has the NumPy twins.
// A hook also runs on padding, so every function here is defined for all operands.
#pragma once
#include "attention/params.h"

namespace sparge::score_mod {

// Functions, since compilers warn of a value that is compared with itself.
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool at_most(T a, T b) { return a <= b; }

// A NaN on either side wins, as in torch.
template <class T> DEVICE T minimum(T a, T b) { return a < b || !equal(a, a) ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || !equal(a, a) ? a : b; }

DEVICE int absolute(int x) { return x < 0 ? 0u - u32(x) : x; }
DEVICE float absolute(float x) { return bits_to_float(float_to_bits(x) & 0x7fffffffu); }
DEVICE int to_int(float x) { return x == x ? int(confine(x, -2147483648.f, 2147483520.f)) : 0; }
DEVICE int shift_left(int x, int by) { return u32(by) < 32 ? u32(x) << by : 0; }
DEVICE int shift_right(int x, int by) { return x >> lesser(u32(by), 31u); }

// A negative quotient is ~((|a| - 1) / |b|), so one unsigned division serves all signs.
DEVICE int floor_divide(int a, int b) {
  const bool is_negative = b < 0 ? a > 0 : a < 0;
  const u32 quotient = (u32(absolute(a)) - is_negative) / greater(u32(absolute(b)), 1u);
  return b == 0 ? 0 : is_negative ? ~quotient : quotient;
}
DEVICE int modulo(int a, int b) { return b == 0 ? 0 : u32(a) - u32(floor_divide(a, b)) * u32(b); }

// a / b may round up to a whole number. The exact rest then has the wrong sign.
DEVICE Vector<float, 2> divide_with_rest(float a, float b) {
  const float quotient = round_down(a / b);
  const float rest = quotient == 0 ? a : fused_multiply_add(-quotient, b, a);
  if (rest != rest && b != 0) return {rest, rest};  // Infinity has no quotient, as in torch.
  const bool is_over = b < 0 ? rest > 0 : rest < 0;
  return {is_over ? quotient - 1 : quotient, is_over ? rest + b : rest};
}
DEVICE float floor_divide(float a, float b) { return divide_with_rest(a, b)[0]; }
DEVICE float modulo(float a, float b) { return divide_with_rest(a, b)[1]; }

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
  const bool is_whole = round_down(exponent) == exponent;
  const bool is_odd = is_whole && round_down(exponent / 2) != exponent / 2;
  if (base < 0 && !is_whole && base != minus_infinity()) return bits_to_float(0x7fc00000u);
  return is_odd && int(float_to_bits(base)) < 0 ? -size : size;
}

// Near zero the sum would lose the digits of x.
DEVICE float log_one_plus(float x) {
  const float near = x + x * x * (x * (1.f / 3 + x * (x * 0.2f - 0.25f)) - 0.5f);
  return absolute(x) < 0.0625f ? near : fast_log2(1 + x) * LN_2;
}

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }

// Into -pi to pi. 2 pi comes in two parts, since its rounding error is multiplied by the turns.
DEVICE float without_turns(float x) {
  const float turns = round_to_even(x * 0.1591549431f);
  return fused_multiply_add(turns, 1.748455531e-7f, fused_multiply_add(turns, -6.283185482f, x));
}
DEVICE float sine(float x) { return fast_sine(without_turns(x)); }
DEVICE float cosine(float x) { return fast_sine(1.570796327f - absolute(without_turns(x))); }

struct Half { u16 bits; };
struct BrainFloat { u16 bits; };

template <class T> DEVICE T element(const T* x) { return load_constant(x); }
DEVICE int element(const i64* x) { return load_constant(reinterpret_cast<const int*>(x)); }
DEVICE float element(const Half* x) { return half_to_float(load_constant(&x->bits)); }
DEVICE float element(const BrainFloat* x) {
  return bits_to_float(u32(load_constant(&x->bits)) << 16);
}

// A negative index counts from the end, and one that is out of range takes the nearest element.
DEVICE u32 place_on_axis(int index, int size) {
  return lesser(greater(index < 0 ? index + size : index, 0), size - 1);
}

template <class T, class... Indices>
DEVICE auto look_up(const Table& table, Indices... indices) {
  u32 place = 0;
  [[maybe_unused]] const int* size = table.sizes;
  ((place = place * *size + place_on_axis(indices, *size), ++size), ...);
  return element(static_cast<const T*>(table.data) + place);
}

}  // namespace sparge::score_mod
