// P for `precision="int8_fp8"`, with no exponential.
//
// As an integer, the bits of an e4m3 number are 8 * log2(number) plus a constant: exactly at the
// powers of two, and nearly between them. So rounding that sum to a byte gives P, as in
// Schraudolph's exponential. The error is 3.1% in the root mean square, where rounding the true P
// costs 2.6%. The row sums are those of the rounded P, from a product with ones.
//
// A NaN becomes a P of 0. One in Q or K makes the query's shift NaN, which must reach the output.
#pragma once
#include "attention/logits.h"

namespace sparge {

// Any other logit may be NaN on its own, so it takes the true exponential.
template <class Config>
constexpr bool HAS_INTEGER_EXP =
    Config::QK_ELEMENT == Element::INT8 && is_byte(Config::V_ELEMENT) && IS_PLAIN_SCALING<Config> &&
    Config::BIAS_DTYPE == NO_MASK_TENSOR;

constexpr u32 FP8_ONES = FP8_IS_FNUZ ? 0x40404040 : 0x38383838;

// A tile's largest P has the bits 126, since there the formula's error equals its mean error.
constexpr float BITS_OF_LARGEST_P = 126 * BYTE_STEP, BITS_IN_OCTAVE = 8 * BYTE_STEP;
constexpr float LOG_LARGEST_P = 8.807354922f - FP8_IS_FNUZ;

// The argument of `pack_bytes` that gives about 2**exponent.
DEVICE float bits_of_exp2(float exponent) {
  return fma(exponent, BITS_IN_OCTAVE, BITS_OF_LARGEST_P - BITS_IN_OCTAVE * LOG_LARGEST_P);
}

}  // namespace sparge
