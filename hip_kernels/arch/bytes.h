// Conversions of FP8, and transposes of the bytes in a thread's words.
#pragma once
#include "arch/platform.h"

namespace sparge {

// An FP8 number's bits fit into a float16, where they mean a fixed power of two less or more.
template <Element ELEMENT>
DEVICE float fp8_to_float(u32 byte) {
  constexpr float FACTOR = (is_e5m2(ELEMENT) ? 1.f : 256.f) / (is_fnuz(ELEMENT) ? 2 : 1);
  const float not_a_number = bits_to_float(0x7fc00000);
  if constexpr (ELEMENT == Element::E5M2) return half_to_float(byte << 8);
  if (is_fnuz(ELEMENT) ? byte == 0x80 : (byte & 0x7f) == 0x7f) return not_a_number;
  if (is_e5m2(ELEMENT) && (byte & 0x7f) >= 0x7c) return half_to_float((byte - 4) << 8);
  return half_to_float(is_e5m2(ELEMENT) ? byte << 8 : (byte + (byte & 0x80)) << 7) * FACTOR;
}

// FP8 as this GPU's matrix unit takes it. gfx942's is FNUZ, which reads the bits of an OCP number
// as half of it. But it has no infinity, and no minus zero, whose bits are its only NaN.
template <Element ELEMENT>
struct NativeFp8 {
  static constexpr bool CONVERTS = FP8_IS_FNUZ && is_byte(ELEMENT) && !is_fnuz(ELEMENT);
  static constexpr float SCALE = CONVERTS ? 2 : 1;  // Restores the values

  template <int N>
  DEVICE static Vector<u32, N> of(Vector<u32, N> words) {
    if constexpr (CONVERTS) {
      UNROLL for (int i = 0; i < N; ++i) words[i] = as_fnuz(words[i]);
    }
    return words;
  }

 private:
  DEVICE static u32 as_fnuz(u32 bytes) {
    constexpr u32 SIGNS = 0x80808080, TO_CARRY = is_e5m2(ELEMENT) ? 0x04040404 : 0x01010101;
    const u32 sizes = bytes & ~SIGNS, not_finite = (sizes + TO_CARRY) & SIGNS;
    const u32 finite = sizes | (bytes & (sizes + ~SIGNS) & SIGNS);
    return (finite & ~(not_finite - (not_finite >> 7))) | not_finite;
  }
};

// `x` holds groups of four elements, of BYTES each. Word i of the result has every group's i-th.
template <int BYTES>
DEVICE Vec128 transpose(Vec128 x) {
  if constexpr (BYTES == 1)
    x = {pick_bytes<0, 4, 1, 5>(x[0], x[1]), pick_bytes<2, 6, 3, 7>(x[0], x[1]),
         pick_bytes<0, 4, 1, 5>(x[2], x[3]), pick_bytes<2, 6, 3, 7>(x[2], x[3])};
  return {pick_bytes<0, 1, 4, 5>(x[0], x[2]), pick_bytes<2, 3, 6, 7>(x[0], x[2]),
          pick_bytes<0, 1, 4, 5>(x[1], x[3]), pick_bytes<2, 3, 6, 7>(x[1], x[3])};
}

}  // namespace sparge
