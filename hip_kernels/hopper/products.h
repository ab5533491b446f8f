// What common/budget/products.h needs of Hopper.
#pragma once
#include "hopper/async.h"
#include "hopper/wgmma.h"

namespace sparge {

#define SPARGE_MMA(TYPE)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(sums[row][0]), "+f"(sums[row][1]), "+f"(sums[row + 1][0]),                     \
        "+f"(sums[row + 1][1])                                                              \
      : "r"(x[row][i]), "r"(x[row + 1][i]), "r"(x[row][i + 1]), "r"(x[row + 1][i + 1]),     \
        "r"(y[i]), "r"(y[i + 1]))

template <Element ELEMENT, int OWN>
DEVICE void multiply_strip(float (&sums)[OWN][2], const Chunk (&x)[OWN], Chunk y) {
  UNROLL for (int row = 0; row < OWN; row += 2)
    UNROLL for (int i = 0; i < 4; i += 2) {
      if constexpr (ELEMENT == Element::BF16) SPARGE_MMA("bf16");
      else SPARGE_MMA("f16");
    }
}

#undef SPARGE_MMA

constexpr int SLOT_STRIDE = 4, QUARTER_STRIDE = 1;

// The four waves of a workgroup multiply as one warpgroup.
template <int DIM>
struct alignas(1024) StagedTile {
  static constexpr int ROWS = 64, STEPS = DIM / (4 * CHUNK);
  Chunk chunks[ROWS * DIM / CHUNK];

  DEVICE Chunk& at(int row, int chunk) {
    return chunks[SharedMatrix<ROWS>{0}.address_of(row, chunk * CHUNK) / sizeof(Chunk)];
  }

  DEVICE static void end_writing() { fence_for_async_reads(); }

  // wgmma gives each quarter two of every eight columns.
  DEVICE static Chunk to_operand(Chunk chunk) {
    transpose_among_lanes(chunk);
    return chunk;
  }

  template <Element ELEMENT, int OWN>
  DEVICE void multiply(float (&products)[OWN][ROWS / 4], const Chunk (&x)[STEPS][OWN]) const {
    const SharedMatrix<ROWS> y = {shared_address(chunks)};
    float sums[OWN / 2][ROWS / 2];
    begin_multiplies();
    UNROLL for (int depth = 0; depth < 2 * STEPS; ++depth)
      UNROLL for (int pair = 0; pair < OWN / 2; ++pair) {
        const Chunk* const rows = x[depth / 2] + 2 * pair;
        const int i = depth % 2 * 2;
        const RegisterOperand a = {rows[0][i], rows[1][i], rows[0][i + 1], rows[1][i + 1]};
        const u64 b = y.descriptor(0, depth * MMA_DEPTH);
        if (depth == 0) Mma<ELEMENT, ROWS, false, false>::run(sums[pair], a, b);
        else Mma<ELEMENT, ROWS, true, false>::run(sums[pair], a, b);
      }
    commit_multiplies();
    UNROLL for (int pair = 0; pair < OWN / 2; ++pair) {
      await_multiplies<0>(sums[pair]);
      UNROLL for (int i = 0; i < ROWS / 2; ++i)
        products[2 * pair + AccumulatorLayout::row_of(i)][i / 4 * 2 + i % 2] = sums[pair][i];
    }
  }
};

}  // namespace sparge
