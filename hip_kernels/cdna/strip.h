// One wave's product of 16 rows with a strip of others. common/budget/products.h describes it.
#pragma once
#include "cdna/mfma.h"

namespace sparge {

struct Strip {
  static constexpr int SLOT_STRIDE = 1, QUARTER_STRIDE = 16;
  static constexpr int PADDING = 1;  // LDS serves one chunk of eight rows at once.

  template <Element ELEMENT>
  DEVICE static void multiply_add(float (&sums)[1][4], const Chunk* x, Chunk y) {
    Registers<float, 4> c = {sums[0][0], sums[0][1], sums[0][2], sums[0][3]};
    UNROLL for (int i = 0; i < 4; i += 2) {
      const Registers<u32, 2> a = {y[i], y[i + 1]}, b = {x[0][i], x[0][i + 1]};
      if constexpr (ELEMENT == Element::BF16) {
        using Operand = Registers<short, 4>;
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Operand(a), Operand(b), c, 0, 0, 0);
      } else {
        using Operand = Registers<_Float16, 4>;
        c = __builtin_amdgcn_mfma_f32_16x16x16f16(Operand(a), Operand(b), c, 0, 0, 0);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) sums[0][i] = c[i];
  }
};

}  // namespace sparge
