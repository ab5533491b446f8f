// Hopper's own StagedTile. See select/budget/products.h.
#pragma once
#include "arch/sm90/barriers.h"
#include "arch/mma/wgmma.h"
#include "arch/mma/mma_sync.h"

namespace sparge {

// The four waves of a workgroup multiply as one warpgroup.
template <int DIM>
struct alignas(1024) StagedTile {
  static constexpr int ROWS = 64, STEPS = DIM / (4 * VEC_ELEMENTS);
  Vec128 chunks[ROWS * DIM / VEC_ELEMENTS];

  DEVICE Vec128& at(int row, int chunk) {
    return chunks[SharedMatrix<ROWS>{0}.address_of(row, chunk * VEC_ELEMENTS) / sizeof(Vec128)];
  }

  DEVICE static void end_writing() { fence_for_async_reads(); }

  // wgmma gives each quarter two of every eight columns.
  DEVICE static Vec128 to_operand(Vec128 chunk) {
    transpose_among_lanes(chunk);
    return chunk;
  }

  template <Element ELEMENT, int OWN>
  DEVICE void multiply(float (&products)[OWN][ROWS / 4], const Vec128 (&x)[STEPS][OWN]) const {
    const SharedMatrix<ROWS> y = {shared_address(chunks)};
    float sums[OWN / 2][ROWS / 2];
    begin_multiplies();
    UNROLL for (int depth = 0; depth < 2 * STEPS; ++depth)
      UNROLL for (int pair = 0; pair < OWN / 2; ++pair) {
        const Vec128* const rows = x[depth / 2] + 2 * pair;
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
