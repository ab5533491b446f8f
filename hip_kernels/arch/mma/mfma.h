// The matrix instruction, its register layout, and control over what is issued beside it.
#pragma once
#include "arch/wave.h"

namespace sparge {

// Eight 16-bit elements: one load, and one lane's share of an operand of `multiply_add`.
using Cell = Registers<u32, 4>;
constexpr int CELL = 8;

constexpr int MMA_SIDE = 32, MMA_DEPTH = 16, MMA_REGISTERS = MMA_SIDE * MMA_SIDE / WAVE;
using Accumulator = Registers<float, MMA_REGISTERS>;

template <class Sums>
DEVICE auto element(const Sums* all, int i) {
  return all[i / MMA_REGISTERS][i % MMA_REGISTERS];
}

// A lane's cell belongs to row `mma_row()` of an operand. Each half of the wave has half the depth.
DEVICE u32 mma_row() { return thread_index() % MMA_SIDE; }
DEVICE u32 mma_half() { return thread_index() / MMA_SIDE % 2; }

// c += a b^T, of 32 x 32 x 16. A lane holds results for row `mma_row()` of b.
template <Element ELEMENT>
DEVICE void multiply_add(Accumulator& c, Cell a, Cell b) {
#ifdef __gfx950__
  if constexpr (ELEMENT == Element::BF16) {
    using Operand = Registers<__bf16, CELL>;
    c = __builtin_amdgcn_mfma_f32_32x32x16_bf16(Operand(a), Operand(b), c, 0, 0, 0);
  } else {
    using Operand = Registers<_Float16, CELL>;
    c = __builtin_amdgcn_mfma_f32_32x32x16_f16(Operand(a), Operand(b), c, 0, 0, 0);
  }
#else
  UNROLL for (int i = 0; i < 2; ++i) {
    const Registers<u32, 2> x = i ? a.hi : a.lo, y = i ? b.hi : b.lo;
    if constexpr (ELEMENT == Element::BF16) {
      using Operand = Registers<short, CELL / 2>;
      c = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(Operand(x), Operand(y), c, 0, 0, 0);
    } else {
      using Operand = Registers<_Float16, CELL / 2>;
      c = __builtin_amdgcn_mfma_f32_32x32x8f16(Operand(x), Operand(y), c, 0, 0, 0);
    }
  }
#endif
}

template <Element ELEMENT>
using AccumulatorFor = Either<ELEMENT == Element::INT8, Registers<int, MMA_REGISTERS>, Accumulator>;

// Likewise for cells of 16 bytes, so of twice the depth. gfx90a has no such instructions.
template <Element A, Element B>
DEVICE void multiply_add_bytes(AccumulatorFor<A>& c, Cell a, Cell b) {
#ifndef __gfx90a__
  UNROLL for (int i = 0; i < 2; ++i) {
    const long x = __builtin_bit_cast(long, i ? a.hi : a.lo);
    const long y = __builtin_bit_cast(long, i ? b.hi : b.lo);
    if constexpr (A == Element::INT8) c = __builtin_amdgcn_mfma_i32_32x32x16_i8(x, y, c, 0, 0, 0);
    else if constexpr (A == Element::E4M3)
      c = __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(x, y, c, 0, 0, 0);
    else if constexpr (B == Element::E4M3)
      c = __builtin_amdgcn_mfma_f32_32x32x16_bf8_fp8(x, y, c, 0, 0, 0);
    else c = __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8(x, y, c, 0, 0, 0);
  }
#endif
}

// The key whose weight is this byte of an 8-bit operand, if lanes pack what they hold.
DEVICE constexpr u32 key_in_operand(u32 byte) {
  return (byte & ~28) | (byte & 12) << 1 | (byte & 16) >> 2;
}

// Of results with the queries as b: a lane has a share of one query. See softmax.h.
struct AccumulatorLayout {
  static constexpr int ROWS = 1, NEIGHBOURS = 4;
  DEVICE static constexpr int row_of(int) { return 0; }
  DEVICE static constexpr int column_of(int i) { return i / 4 * 8 + i % 4; }
  DEVICE static int first_column() { return mma_half() * 4; }
  DEVICE static int query(int) { return thread_index() / WAVE * MMA_SIDE + mma_row(); }

  template <class Op>
  DEVICE static float across_row(float x) { return Op{}(x, exchange(x, MMA_SIDE)); }
};

// Ends a stretch of code with one `multiply_add` in it. The compiler moves nothing out of the
// stretch, and puts up to VECTOR_OPS vector instructions under its first MFMA, the rest after.
template <int VECTOR_OPS>
DEVICE void end_step() {
  constexpr int VECTOR_ALU = 0x2, TRANSCENDENTAL = 0x400, MFMA = 0x8;
  __builtin_amdgcn_sched_group_barrier(MFMA, 1, 0);
  __builtin_amdgcn_sched_group_barrier(VECTOR_ALU | TRANSCENDENTAL, VECTOR_OPS, 0);
  __builtin_amdgcn_sched_group_barrier(MFMA, 1, 0);
  end_batch();
}

}  // namespace sparge
