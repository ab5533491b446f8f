// What select/budget/products.h needs of RDNA 3 and 4.
//
// WMMA multiplies 16 rows by 16 over 16 columns, and lane l brings row l % 16 of each. On RDNA 3 it
// brings all 16 columns, and on RDNA 4 those of its half of the wave. It gets products of its own
// row of b: with every second row of a on RDNA 3, and with eight neighbouring rows on RDNA 4.
#pragma once
#include "arch/wave.h"

namespace sparge {

constexpr int SLOT_STRIDE = 1, QUARTER_STRIDE = 8;

#ifdef __GFX12__
constexpr int OPERAND_CHUNKS = 1;
#define SPARGE_WMMA(TYPE) __builtin_amdgcn_wmma_f32_16x16x16_##TYPE##_w32_gfx12
#else
constexpr int OPERAND_CHUNKS = 2;
#define SPARGE_WMMA(TYPE) __builtin_amdgcn_wmma_f32_16x16x16_##TYPE##_w32
#endif

using WmmaOperand = Registers<u32, 4 * OPERAND_CHUNKS>;
using WmmaSums = Registers<float, 8>;

template <Element ELEMENT>
DEVICE WmmaSums multiply_add_16(WmmaOperand a, WmmaOperand b, WmmaSums c) {
  using Operand = Registers<Either<ELEMENT == Element::BF16, short, _Float16>, 8 * OPERAND_CHUNKS>;
  if constexpr (ELEMENT == Element::BF16) return SPARGE_WMMA(bf16)(Operand(a), Operand(b), c);
  else return SPARGE_WMMA(f16)(Operand(a), Operand(b), c);
}

#undef SPARGE_WMMA

// Gathers this lane's operand from a slot, for the first or the second 16 of its 32 columns.
DEVICE WmmaOperand operand_of(Vec128 chunk, int slot, int depth) {
  WmmaOperand x;
  UNROLL for (int i = 0; i < 4 * OPERAND_CHUNKS; ++i) {
    const int quarter = 2 * depth + (OPERAND_CHUNKS == 2 ? i / 4 : lane_index() / 16);
    x[i] = shuffle(chunk[i % 4], quarter * QUARTER_STRIDE + slot);
  }
  return x;
}

// Two of a lane's rows x make up b, and a holds the strip twice. Its rows are placed so that a
// lane's first four products are those that it and the lane eight away need.
template <Element ELEMENT, int OWN>
DEVICE void multiply_strip(float (&sums)[OWN][2], const Vec128 (&x)[OWN], Vec128 y) {
  const int row = lane_index() % 16, slot = row % 8;
  const int y_slot = OPERAND_CHUNKS == 2 ? row % 2 * 4 + row / 2 % 4 : row / 8 * 4 + row % 4;
  const bool is_second = row >= 8;
  UNROLL for (int own = 0; own < OWN; own += 2) {
    WmmaSums c = {};
    UNROLL for (int depth = 0; depth < 2; ++depth) {
      const WmmaOperand first = operand_of(x[own], slot, depth);
      const WmmaOperand second = operand_of(x[own + 1], slot, depth);
      c = multiply_add_16<ELEMENT>(operand_of(y, y_slot, depth), is_second ? second : first, c);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      const float other = exchange(is_second ? c[i] : c[2 + i], QUARTER_STRIDE);
      sums[own][i] += is_second ? other : c[i];
      sums[own + 1][i] += is_second ? c[2 + i] : other;
    }
  }
  // Settled here, or the compiler would keep the products of all strips until the last.
  UNROLL for (auto& of_row : sums)
    UNROLL for (float& sum : of_row) sum = bits_to_float(opaque(float_to_bits(sum)));
  end_batch();
}

}  // namespace sparge
