// NVIDIA's mma.sync, as the `mma_strip` of arch/mma.h.
#pragma once
#include "arch/wave.h"

namespace sparge {

#define SPARGE_MMA(TYPE)                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                               \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums[row][0]), "+f"(sums[row][1]), "+f"(sums[row + 1][0]), "+f"(sums[row + 1][1])     \
      : "r"(x[row][i]), "r"(x[row + 1][i]), "r"(x[row][i + 1]), "r"(x[row + 1][i + 1]), "r"(y[i]), \
        "r"(y[i + 1]))

template <Element ELEMENT, int ROWS>
DEVICE void mma_strip(float (&sums)[ROWS][2], const Vec128 (&x)[ROWS], Vec128 y) {
  UNROLL_FOR (int row = 0; row < ROWS; row += 2)
    UNROLL_FOR (int i = 0; i < 4; i += 2) {
      if constexpr (ELEMENT == Element::BF16) SPARGE_MMA("bf16");
      else SPARGE_MMA("f16");
    }
}

#undef SPARGE_MMA

constexpr int ROW_STRIDE = 4, QUARTER_STRIDE = 1;

}  // namespace sparge
