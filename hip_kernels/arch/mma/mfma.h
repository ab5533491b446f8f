// CDNA's MFMA: the instructions, their register layouts, and scheduling around them.
#pragma once
#include "arch/wave.h"

namespace sparge {

// One lane's part of an MFMA operand: eight 16-bit elements, which is one 128-bit load.
using Fragment = Registers<u32, 4>;

constexpr int MMA_SIDE = 32, MMA_DEPTH = 16, MMA_REGISTERS = MMA_SIDE * MMA_SIDE / WAVE;
using Accumulator = Registers<float, MMA_REGISTERS>;

template <class Sums>
DEVICE auto element(const Sums* all, int i) {
  return all[i / MMA_REGISTERS][i % MMA_REGISTERS];
}

// A lane's fragment is half number `mma_half()` of row `mma_row()` of an operand.
DEVICE u32 mma_row() { return thread_index() % MMA_SIDE; }
DEVICE u32 mma_half() { return thread_index() / MMA_SIDE % 2; }

// c += a b^T, with shape 32 x 32 x 16. A lane holds results for row `mma_row()` of b.
template <Element ELEMENT>
DEVICE void mfma_32x32(Accumulator& c, Fragment a, Fragment b) {
#ifdef __gfx950__
  using Operand = Registers<conditional_t<ELEMENT == Element::BF16, __bf16, _Float16>, 8>;
  if constexpr (ELEMENT == Element::BF16)
    c = __builtin_amdgcn_mfma_f32_32x32x16_bf16(Operand(a), Operand(b), c, 0, 0, 0);
  else c = __builtin_amdgcn_mfma_f32_32x32x16_f16(Operand(a), Operand(b), c, 0, 0, 0);
#else
  using Operand = Registers<conditional_t<ELEMENT == Element::BF16, short, _Float16>, 4>;
  UNROLL_FOR (int i = 0; i < 2; ++i) {
    const Registers<u32, 2> x = i ? a.hi : a.lo, y = i ? b.hi : b.lo;
    if constexpr (ELEMENT == Element::BF16)
      c = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(Operand(x), Operand(y), c, 0, 0, 0);
    else c = __builtin_amdgcn_mfma_f32_32x32x8f16(Operand(x), Operand(y), c, 0, 0, 0);
  }
#endif
}

template <Element E>
using AccumulatorFor = Registers<conditional_t<E == Element::INT8, int, float>, MMA_REGISTERS>;

// The same for 8-bit operands, with shape 32 x 32 x 32. gfx90a has no such instructions.
template <Element A, Element B>
DEVICE void mfma_32x32_8bit(AccumulatorFor<A>& c, Fragment a, Fragment b) {
#ifndef __gfx90a__
  UNROLL_FOR (int i = 0; i < 2; ++i) {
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

// The key at this byte of an 8-bit P, if each lane packs its accumulator registers in order.
DEVICE constexpr u32 key_in_operand(u32 byte) {
  return (byte & ~28) | (byte & 12) << 1 | (byte & 16) >> 2;
}

// The Layout (see attention/softmax.h) of S^T = K Q^T: each lane holds part of one query.
struct AccumulatorLayout {
  static constexpr int ROWS = 1, CONTIGUOUS = 4;
  DEVICE static constexpr int row_of(int) { return 0; }
  DEVICE static constexpr int column_of(int i) { return i / 4 * 8 + i % 4; }
  DEVICE static int first_column() { return mma_half() * 4; }
  DEVICE static int query(int) { return thread_index() / WAVE * MMA_SIDE + mma_row(); }

  template <class Op>
  DEVICE static float reduce_row(float x) {
    return Op{}(x, exchange(x, MMA_SIDE));
  }
};

// Ends a scheduling region that holds one `mfma_32x32`. Up to VECTOR_OPS vector instructions are
// issued under its first MFMA, and the rest after the second.
template <int VECTOR_OPS>
DEVICE void end_mfma_step() {
  constexpr int VECTOR_ALU = 0x2, TRANSCENDENTAL = 0x400, MFMA = 0x8;
  __builtin_amdgcn_sched_group_barrier(MFMA, 1, 0);
  __builtin_amdgcn_sched_group_barrier(VECTOR_ALU | TRANSCENDENTAL, VECTOR_OPS, 0);
  __builtin_amdgcn_sched_group_barrier(MFMA, 1, 0);
  sched_barrier();
}

// See arch/mma.h. A strip has 16 rows, and a lane holds results for its own row of x.
template <Element ELEMENT, int ROWS>
DEVICE void mma_strip(float (&sums)[ROWS][4], const Vec128 (&x)[ROWS], Vec128 y) {
  using Operand = Registers<conditional_t<ELEMENT == Element::BF16, short, _Float16>, 4>;
  UNROLL_FOR (int row = 0; row < ROWS; ++row) {
    Registers<float, 4> c = {sums[row][0], sums[row][1], sums[row][2], sums[row][3]};
    UNROLL_FOR (int i = 0; i < 4; i += 2) {
      const Registers<u32, 2> a = {y[i], y[i + 1]}, b = {x[row][i], x[row][i + 1]};
      if constexpr (ELEMENT == Element::BF16)
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Operand(a), Operand(b), c, 0, 0, 0);
      else c = __builtin_amdgcn_mfma_f32_16x16x16f16(Operand(a), Operand(b), c, 0, 0, 0);
    }
    UNROLL_FOR (int i = 0; i < 4; ++i) sums[row][i] = c[i];
  }
}

constexpr int ROW_STRIDE = 1, QUARTER_STRIDE = 16;

}  // namespace sparge
