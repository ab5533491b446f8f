// CDNA's MFMA: the instructions, and scheduling around them.
#pragma once
#include "arch/mma/amd.h"

namespace sparge {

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

// The Fragments that a lane needs of each operand, for a product at the full rate.
template <Element ELEMENT>
constexpr int MFMA_FRAGMENTS =
#ifdef __gfx950__
    BYTES_IN<ELEMENT> == 1 && ELEMENT != Element::INT8 ? 2 :
#endif
                                                       1;

// The same for 8-bit operands, with shape 32 x 32 x 32. gfx90a has no FP8.
template <Element A, Element B>
DEVICE void mfma_32x32_8bit(AccumulatorFor<A>& c, Fragment a, Fragment b) {
#if defined(__gfx950__)
  using Operand = Registers<int, 4>;
  c = __builtin_amdgcn_mfma_i32_32x32x32_i8(Operand(a), Operand(b), c, 0, 0, 0);
#elif defined(__gfx90a__)
  if constexpr (A == Element::INT8)
    UNROLL_FOR (int i = 0; i < 4; ++i)
      c = __builtin_amdgcn_mfma_i32_32x32x8i8(a[i], b[i], c, 0, 0, 0);
#else
  UNROLL_FOR (int i = 0; i < 2; ++i) {
    const i64 x = __builtin_bit_cast(i64, i ? a.hi : a.lo);
    const i64 y = __builtin_bit_cast(i64, i ? b.hi : b.lo);
    if constexpr (A == Element::INT8) c = __builtin_amdgcn_mfma_i32_32x32x16_i8(x, y, c, 0, 0, 0);
    else if constexpr (A == Element::E4M3)
      c = __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(x, y, c, 0, 0, 0);
    else if constexpr (B == Element::E4M3)
      c = __builtin_amdgcn_mfma_f32_32x32x16_bf8_fp8(x, y, c, 0, 0, 0);
    else c = __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8(x, y, c, 0, 0, 0);
  }
#endif
}

#ifdef __gfx950__
// With shape 32 x 32 x 64. Scales of 0 select the FP8 instruction that has none.
template <Element A, Element B>
DEVICE void mfma_32x32_8bit(AccumulatorFor<A>& c, Registers<u32, 8> a, Registers<u32, 8> b) {
  using Operand = Registers<int, 8>;
  constexpr int A_FORMAT = is_e5m2(A), B_FORMAT = is_e5m2(B);  // LLVM crashes on a call here.
  if constexpr (A == Element::INT8)
    mfma_32x32_8bit<A, B>(c, a.lo, b.lo), mfma_32x32_8bit<A, B>(c, a.hi, b.hi);
  else
    c = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(Operand(a), Operand(b), c, A_FORMAT,
                                                        B_FORMAT, 0, 0, 0, 0);
}
#endif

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

// See arch/mma.h.
template <int QUERIES, Element V_ELEMENT>
struct WarpMma : HalfWaveMma<MFMA_FRAGMENTS<V_ELEMENT>> {
  static_assert(QUERIES == MMA_SIDE);
  static constexpr int INTEGER_BIAS = 3 << 22;  // Then the sum is a float with no conversion.
  using Operand = typename WarpMma::Words;
  using Rows = Operand;

  DEVICE static Rows as_rows(Rows words) { return words; }

  template <class Read>
  DEVICE static Operand read(Read fragment) {
    return WarpMma::gather([&](u32 vec) { return fragment(mma_row(), vec); });
  }

  template <Element A, Element B>
  DEVICE static void multiply(AccumulatorFor<A>& sums, Operand operand, Rows rows) {
    if constexpr (is_byte(A)) mfma_32x32_8bit<A, B>(sums, operand, rows);
    else mfma_32x32<A>(sums, operand, rows);
  }

  // sums += a b^T in float16, with a depth of 4. Each half of the wave gives a pair of each row.
  DEVICE static void multiply_pairs(Accumulator& sums, u32 a, u32 b) {
    using Halves = Registers<_Float16, 4>;
    sums = __builtin_amdgcn_mfma_f32_32x32x8f16(Halves(Registers<u32, 2>{a}),
                                                Halves(Registers<u32, 2>{b}), sums, 0, 0, 0);
  }

  template <int VECTOR_OPS>
  DEVICE static void end_step() {
    end_mfma_step<VECTOR_OPS>();
  }
};

// Comes before and after a rare update, which must not move the accumulator at other times.
//
// A wave that is ALONE on its SIMD may keep accumulators in AGPRs, which only MFMAs can use. Some
// versions of LLVM put all of them there, and others choose for each one, so no constraint suits
// every compiler. A product of zeros does.
template <bool ALONE>
DEVICE void pin_accumulator(Accumulator& sums) {
  if constexpr (ALONE) sums = __builtin_amdgcn_mfma_f32_32x32x8f16({}, {}, sums, 0, 0, 0);
  else asm volatile("" : "+v"(sums));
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
