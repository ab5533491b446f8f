// How a warpgroup spreads wgmma's results and left operands over its threads' registers.
#pragma once
#include "arch/wave.h"

namespace sparge {

constexpr int WARPGROUP = 128;  // Threads
constexpr int MMA_ROWS = 64, MMA_DEPTH = 16;  // The depth, like any column here, in 16-bit words

// How a warpgroup holds an accumulator, in the terms of attention/softmax.h. A warp has 16 rows. Of
// every 8 columns, each of four neighbouring lanes has two, in a row and in the one 8 below it.
struct AccumulatorLayout {
  static constexpr int ROWS = 2, LANES_IN_ROW = 4, NEIGHBOURS = 2;
  DEVICE static constexpr int row_of(int i) { return i / 2 % 2; }
  DEVICE static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  DEVICE static int first_column() { return thread_index() % LANES_IN_ROW * 2; }
  DEVICE static int query(int row) {
    return thread_index() / WAVE * 16 + row * 8 + lane_index() / LANES_IN_ROW;
  }
  template <class Op>
  DEVICE static float across_row(float x) { return reduce<Op, LANES_IN_ROW>(x); }
};

// The key whose weight is this byte of an 8-bit operand, if lanes pack what they hold.
DEVICE constexpr u32 key_in_operand(u32 byte) {
  return (byte & ~14) | (byte & 2) << 2 | (byte & 12) >> 1;
}

// A thread's share of a 64 x 16 left operand: eight accumulator registers, packed in their order.
struct RegisterOperand {
  u32 pairs[4];

  // A warp loads its 16 x 16 part from shared memory. Each lane names 16 bytes of it.
  DEVICE static RegisterOperand load(u32 address) {
    RegisterOperand a;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.pairs[0]), "=r"(a.pairs[1]), "=r"(a.pairs[2]), "=r"(a.pairs[3])
                 : "r"(address) : "memory");
    return a;
  }

  DEVICE void store(u32 address) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(address)
                 : "memory");
  }

  // For both, lanes 0 to 15 name the rows of the first 8 columns, and the rest those of the next.
  template <class Matrix>
  DEVICE static u32 address_in(Matrix matrix, int first_row, int step) {
    const int row = first_row + lane_index() % 16;
    return matrix.address_of(row, step * MMA_DEPTH + lane_index() / 16 * 8);
  }
};

// Transposes a 4 x 4 matrix of words, of which each of four neighbouring lanes holds a row.
DEVICE void transpose_among_lanes(Vec128& words) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = thread_index() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = shuffle_xor(upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? received : words[i];
      words[i | bit] = upper ? words[i | bit] : received;
    }
  }
}

}  // namespace sparge
