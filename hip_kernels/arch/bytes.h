// 8-bit data: FP8 conversions, byte transposes, and the layout of an 8-bit matrix.
#pragma once
#include "arch/platform.h"

namespace sparge {

// Shifts the bits into a float16, and corrects for the difference of the exponent biases.
template <Element ELEMENT>
DEVICE float fp8_to_float(u32 byte) {
  constexpr float FACTOR = (is_e5m2(ELEMENT) ? 1.f : 256.f) / (is_fnuz(ELEMENT) ? 2 : 1);
  const float not_a_number = bits_to_float(0x7fc00000);
  if constexpr (ELEMENT == Element::E5M2) return half_to_float(byte << 8);
  if (is_fnuz(ELEMENT) ? byte == 0x80 : (byte & 0x7f) == 0x7f) return not_a_number;
  if (is_e5m2(ELEMENT) && (byte & 0x7f) >= 0x7c) return half_to_float((byte - 4) << 8);
  return half_to_float(is_e5m2(ELEMENT) ? byte << 8 : (byte + (byte & 0x80)) << 7) * FACTOR;
}

// The same for the first (HALF = 0) or last two of four OCP e4m3 numbers. Adding 1 to the magnitude
// carries into the top exponent bit only for a NaN.
template <int HALF>
DEVICE u32 e4m3_to_halves(u32 bytes) {
  if constexpr (HAS_CVT_E4M3) return cvt_e4m3<HALF>(bytes);
  constexpr u32 PAIR_OF_256 = 0x5c005c00;
  const u32 spread = byte_perm<0, 2 * HALF, 0, 2 * HALF + 1>(bytes, bytes);
  const u32 size = spread >> 1 & 0x3f803f80;
  const u32 pair = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
  return multiply_halves(pair, PAIR_OF_256);
}

// The first (half 0) or last two of four FP8 numbers, in 16 bits. That is exact.
template <Element FROM, Element TO>
DEVICE u32 widen_pair(u32 bytes, int half) {
  Float2 x;
  if constexpr (is_fnuz(FROM)) {
    UNROLL_FOR (int i = 0; i < 2; ++i) x[i] = fp8_to_float<FROM>(bytes >> 8 * (2 * half + i) & 255);
  } else {
    u32 halves = half ? byte_perm<4, 2, 4, 3>(bytes, 0) : byte_perm<4, 0, 4, 1>(bytes, 0);
    if constexpr (FROM == Element::E4M3)
      halves = half ? e4m3_to_halves<1>(bytes) : e4m3_to_halves<0>(bytes);
    if (TO == Element::F16) return halves;
    x = unpack<Element::F16>(halves);
  }
  if (TO == Element::F16) return pack<TO>(x[0], x[1]);
  return join_halves(float_to_bits(x[0]), float_to_bits(x[1]), 1);
}

// Converts FP8 to the format of this GPU's matrix unit. gfx942's is FNUZ, where the bits of an OCP
// number mean half its value. FNUZ has no infinity, and 0x80 (OCP's minus zero) is its only NaN.
template <Element ELEMENT>
struct NativeFp8 {
  static constexpr bool CONVERTS = FP8_IS_FNUZ && is_byte(ELEMENT) && !is_fnuz(ELEMENT);
  static constexpr float SCALE = CONVERTS ? 2 : 1;  // value = SCALE * converted value

  template <int N>
  DEVICE static Vector<u32, N> of(Vector<u32, N> words) {
    if constexpr (CONVERTS)
      UNROLL_FOR (int i = 0; i < N; ++i) words[i] = as_fnuz(words[i]);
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

// Transposes groups of four BYTES-byte elements: word i gets element i of every group.
template <int BYTES>
DEVICE Vec128 transpose(Vec128 x) {
  if constexpr (BYTES == 1)
    x = {byte_perm<0, 4, 1, 5>(x[0], x[1]), byte_perm<2, 6, 3, 7>(x[0], x[1]),
         byte_perm<0, 4, 1, 5>(x[2], x[3]), byte_perm<2, 6, 3, 7>(x[2], x[3])};
  return {byte_perm<0, 1, 4, 5>(x[0], x[2]), byte_perm<2, 3, 6, 7>(x[0], x[2]),
          byte_perm<0, 1, 4, 5>(x[1], x[3]), byte_perm<2, 3, 6, 7>(x[1], x[3])};
}

// An 8-bit matrix is made of wgmma's core matrices, 8 rows x 16 bytes each, in row-major order.
// Both main loops read that from shared memory with no bank conflict.
constexpr int VEC_BYTES = 16, CORE_ROWS = 8;

template <int ROW_BYTES>
DEVICE constexpr u32 core_matrix_index(u32 row, u32 vec) {
  return (row / CORE_ROWS * (ROW_BYTES / VEC_BYTES) + vec) * CORE_ROWS + row % CORE_ROWS;
}

}  // namespace sparge
