// The WMMA of RDNA 3 and 4, as the `mma_strip` of arch/mma.h.
//
// The shape is 16 x 16 x 16, and lane l supplies row l % 16 of both operands: all 16 columns on
// RDNA 3, and 8 on RDNA 4, by its half of the wave. Its results are those of its own row of b, with
// every second row of a on RDNA 3, and with eight consecutive rows on RDNA 4.
#pragma once
#include "arch/wave.h"

namespace sparge {

constexpr int ROW_STRIDE = 1, QUARTER_STRIDE = 8;

#ifdef __GFX12__
constexpr int OPERAND_VECS = 1;
#define SPARGE_WMMA(TYPE) __builtin_amdgcn_wmma_f32_16x16x16_##TYPE##_w32_gfx12
#else
constexpr int OPERAND_VECS = 2;
#define SPARGE_WMMA(TYPE) __builtin_amdgcn_wmma_f32_16x16x16_##TYPE##_w32
#endif

using WmmaOperand = Registers<u32, 4 * OPERAND_VECS>;
using WmmaSums = Registers<float, 8>;

template <Element ELEMENT>
DEVICE WmmaSums wmma_16x16(WmmaOperand a, WmmaOperand b, WmmaSums c) {
  using Operand =
      Registers<conditional_t<ELEMENT == Element::BF16, short, _Float16>, 8 * OPERAND_VECS>;
  if constexpr (ELEMENT == Element::BF16) return SPARGE_WMMA(bf16)(Operand(a), Operand(b), c);
  else return SPARGE_WMMA(f16)(Operand(a), Operand(b), c);
}

#undef SPARGE_WMMA

// Gathers this lane's operand from a row of a strip: columns 0-15 (depth 0) or 16-31.
DEVICE WmmaOperand operand_of(Vec128 vec, int strip_row, int depth) {
  WmmaOperand x;
  UNROLL_FOR (int i = 0; i < 4 * OPERAND_VECS; ++i) {
    const int quarter = 2 * depth + (OPERAND_VECS == 2 ? i / 4 : lane_index() / 16);
    x[i] = shuffle(vec[i % 4], quarter * QUARTER_STRIDE + strip_row);
  }
  return x;
}

// b holds two of each lane's rows of x, and a holds the strip twice. The rows of a are permuted so
// that a lane's first four results are those that it and lane ^ 8 need.
template <Element ELEMENT, int ROWS>
DEVICE void mma_strip(float (&sums)[ROWS][2], const Vec128 (&x)[ROWS], Vec128 y) {
  const int row = lane_index() % 16, strip_row = row % 8;
  const int y_row = OPERAND_VECS == 2 ? row % 2 * 4 + row / 2 % 4 : row / 8 * 4 + row % 4;
  const bool is_second = row >= 8;
  UNROLL_FOR (int r = 0; r < ROWS; r += 2) {
    WmmaSums c = {};
    UNROLL_FOR (int depth = 0; depth < 2; ++depth) {
      const WmmaOperand first = operand_of(x[r], strip_row, depth);
      const WmmaOperand second = operand_of(x[r + 1], strip_row, depth);
      c = wmma_16x16<ELEMENT>(operand_of(y, y_row, depth), is_second ? second : first, c);
    }
    UNROLL_FOR (int i = 0; i < 2; ++i) {
      const float other = exchange(is_second ? c[i] : c[2 + i], QUARTER_STRIDE);
      sums[r][i] += is_second ? other : c[i];
      sums[r + 1][i] += is_second ? c[2 + i] : other;
    }
  }
  // Forces the sums here, or the compiler would keep the products of all strips until the end.
  UNROLL_FOR (auto& of_row : sums)
    UNROLL_FOR (float& sum : of_row) sum = bits_to_float(opaque(float_to_bits(sum)));
  sched_barrier();
}

}  // namespace sparge
