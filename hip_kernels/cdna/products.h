// What common/budget/products.h needs of CDNA.
#pragma once
#include "cdna/mfma.h"

namespace sparge {

// sums += x y^T for 16 rows of each. A lane holds results for its own row of x.
template <Element ELEMENT>
DEVICE void multiply_add_16(float* sums, Chunk x, Chunk y) {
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
DEVICE void multiply_strip(float (&sums)[OWN][4], const Chunk (&x)[OWN], Chunk y) {
  UNROLL for (int row = 0; row < OWN; ++row) multiply_add_16<ELEMENT>(sums[row], x[row], y);
}

constexpr int SLOT_STRIDE = 1, QUARTER_STRIDE = 16;

template <int DIM>
struct StagedTile {
  static constexpr int ROWS = 64, STEPS = DIM / (4 * CHUNK);
  Chunk chunks[ROWS][DIM / CHUNK + 1];  // LDS serves one chunk of eight rows at once.

  DEVICE Chunk& at(int row, int chunk) { return chunks[row][chunk]; }
  DEVICE static void end_writing() {}
  DEVICE static Chunk to_operand(Chunk chunk) { return chunk; }

  template <Element ELEMENT, int OWN>
  DEVICE void multiply(float (&products)[OWN][ROWS / 4], const Chunk (&x)[STEPS][OWN]) const {
    UNROLL for (auto& row : products)
      UNROLL for (float& product : row) product = 0;
    UNROLL for (int step = 0; step < STEPS; ++step)
      UNROLL for (int strip = 0; strip < ROWS / 16; ++strip) {
        const Chunk y = chunks[strip * 16 + lane_index() % 16][step * 4 + lane_index() / 16];
        UNROLL for (int row = 0; row < OWN; ++row)
          multiply_add_16<ELEMENT>(products[row] + 4 * strip, x[step][row], y);
      }
  }
};

}  // namespace sparge
