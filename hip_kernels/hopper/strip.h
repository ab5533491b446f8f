// One warp's product of 16 rows with a strip of others. common/budget/products.h describes it.
#pragma once
#include "hopper/wgmma.h"

namespace sparge {

#define SPARGE_MMA(TYPE)                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1])             \
      : "r"(x[0][i]), "r"(x[1][i]), "r"(x[0][i + 1]), "r"(x[1][i + 1]), "r"(y[i]), "r"(y[i + 1]))

struct Strip {
  static constexpr int SLOT_STRIDE = 4, QUARTER_STRIDE = 1;
  static constexpr int PADDING = 4;  // Shared memory serves four chunks of two rows at once.

  template <Element ELEMENT>
  DEVICE static void multiply_add(float (&sums)[2][2], const Chunk* x, Chunk y) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      if constexpr (ELEMENT == Element::BF16) SPARGE_MMA("bf16");
      else SPARGE_MMA("f16");
    }
  }
};

#undef SPARGE_MMA

}  // namespace sparge
