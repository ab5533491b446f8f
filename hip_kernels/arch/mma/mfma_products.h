// What select/budget/products.h needs of CDNA.
#pragma once
#include "arch/wave.h"

namespace sparge {

// sums += x y^T for 16 rows of each. A lane holds results for its own row of x.
template <Element ELEMENT>
DEVICE void multiply_add_16(float* sums, Vec128 x, Vec128 y) {
  Registers<float, 4> c = {sums[0], sums[1], sums[2], sums[3]};
  UNROLL for (int i = 0; i < 4; i += 2) {
    const Registers<u32, 2> a = {y[i], y[i + 1]}, b = {x[i], x[i + 1]};
    if constexpr (ELEMENT == Element::BF16) {
      using Operand = Registers<short, 4>;
      c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Operand(a), Operand(b), c, 0, 0, 0);
    } else {
      using Operand = Registers<_Float16, 4>;
      c = __builtin_amdgcn_mfma_f32_16x16x16f16(Operand(a), Operand(b), c, 0, 0, 0);
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) sums[i] = c[i];
}

template <Element ELEMENT, int OWN>
DEVICE void multiply_strip(float (&sums)[OWN][4], const Vec128 (&x)[OWN], Vec128 y) {
  UNROLL for (int row = 0; row < OWN; ++row) multiply_add_16<ELEMENT>(sums[row], x[row], y);
}

constexpr int SLOT_STRIDE = 1, QUARTER_STRIDE = 16;

}  // namespace sparge
