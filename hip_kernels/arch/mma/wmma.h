// The WMMA of RDNA 3 and 4, as the `WarpMma` and the `mma_strip` of arch/mma.h.
//
// The shape is 16 x 16 x 16, and lane l supplies row l % 16 of both operands: all 16 columns on
// RDNA 3, and 8 on RDNA 4, by its half of the wave. Its results are those of its own row of b, with
// every second row of a on RDNA 3, and with eight consecutive rows on RDNA 4.
#pragma once
#include "arch/mma/amd.h"

namespace sparge {

constexpr int ROW_STRIDE = 1, QUARTER_STRIDE = 8;

#ifdef __GFX12__
constexpr int OPERAND_VECS = 1;
#define SPARGE_WMMA(SUMS, TYPE) __builtin_amdgcn_wmma_##SUMS##_16x16x16_##TYPE##_w32_gfx12
#else
constexpr int OPERAND_VECS = 2;
#define SPARGE_WMMA(SUMS, TYPE) __builtin_amdgcn_wmma_##SUMS##_16x16x16_##TYPE##_w32
#endif

using WmmaOperand = Registers<u32, 4 * OPERAND_VECS>;

template <Element ELEMENT>
DEVICE Accumulator wmma_16x16(WmmaOperand a, WmmaOperand b, Accumulator c) {
  using Operand =
      Registers<conditional_t<ELEMENT == Element::BF16, short, _Float16>, 8 * OPERAND_VECS>;
  if constexpr (ELEMENT == Element::BF16) return SPARGE_WMMA(f32, bf16)(Operand(a), Operand(b), c);
  else return SPARGE_WMMA(f32, f16)(Operand(a), Operand(b), c);
}

// The same for 8-bit operands, with shape 16 x 16 x 32. Only RDNA 4 has FP8.
template <Element A, Element B>
DEVICE void wmma_16x16_8bit(AccumulatorFor<A>& c, WmmaOperand a, WmmaOperand b) {
  using Operand = Registers<int, 2 * OPERAND_VECS>;
  UNROLL_FOR (int i = 0; i < 2; ++i) {
    const Operand x = Operand(i ? a.hi : a.lo), y = Operand(i ? b.hi : b.lo);
    if constexpr (A == Element::INT8) c = SPARGE_WMMA(i32, iu8)(true, x, true, y, c, false);
#ifdef __GFX12__
    else if constexpr (A == Element::E4M3) c = SPARGE_WMMA(f32, fp8_fp8)(x, y, c);
    else if constexpr (B == Element::E4M3) c = SPARGE_WMMA(f32, bf8_fp8)(x, y, c);
    else c = SPARGE_WMMA(f32, bf8_bf8)(x, y, c);
#endif
  }
}

#undef SPARGE_WMMA

template <int QUERIES, Element>
struct WarpMma : HalfWaveMma<1> {
  static_assert(QUERIES == SIDE);
  static constexpr int INTEGER_BIAS = 0;
  using Operand = WmmaOperand;
  using Rows = WmmaOperand;

#ifdef __GFX12__
  DEVICE static Rows as_rows(Words words) { return words; }

  template <class Read>
  DEVICE static Operand read(Read fragment) {
    return fragment(mma_row(), mma_half());
  }
#else
  DEVICE static Rows as_rows(Words own) {
    constexpr u32 LANES_0_TO_7 = 0x76543210, LANES_8_TO_15 = 0xfedcba98;
    Rows rows;
    UNROLL_FOR (int i = 0; i < WORDS; ++i) {
      const u32 other =
          __builtin_amdgcn_permlanex16(own[i], own[i], LANES_0_TO_7, LANES_8_TO_15, true, false);
      rows[i] = mma_half() ? other : own[i];
      rows[WORDS + i] = mma_half() ? own[i] : other;
    }
    return rows;
  }

  // The rows are permuted, so that the results lie as in AccumulatorLayout.
  template <class Read>
  DEVICE static Operand read(Read fragment) {
    const u32 row = (mma_row() & 8) | mma_row() % 2 * 4 | mma_row() % 8 / 2;
    Operand operand;
    operand.lo = fragment(row, 0), operand.hi = fragment(row, 1);
    return operand;
  }
#endif

  template <Element A, Element B>
  DEVICE static void multiply(Sums<A>& sums, Operand operand, Rows rows) {
    if constexpr (is_byte(A)) wmma_16x16_8bit<A, B>(sums, operand, rows);
    else sums = wmma_16x16<A>(operand, rows, sums);
  }

  // No vector instruction runs under a WMMA, so their order does not matter.
  template <int>
  DEVICE static void end_step() {
    sched_barrier();
  }
};

template <bool>
DEVICE void pin_accumulator(Accumulator& sums) {
  asm volatile("" : "+v"(sums));
}

// Gathers this lane's operand from a row of a strip: columns 0-15 (depth 0) or 16-31.
DEVICE WmmaOperand operand_of(Vec128 vec, int strip_row, int depth) {
  WmmaOperand x;
  UNROLL_FOR (int i = 0; i < 4 * OPERAND_VECS; ++i) {
    const int quarter = 2 * depth + (OPERAND_VECS == 2 ? i / 4 : lane_index() / 16);
    x[i] = shuffle(vec[i % 4], quarter * QUARTER_STRIDE + strip_row);
  }
  return x;
}

// b holds two of each lane's rows of x, and a holds the strip twice. The rows of a are permuted so
// that a lane's first four results are those that it and lane ^ 8 need.
template <Element ELEMENT, int ROWS>
DEVICE void mma_strip(float (&sums)[ROWS][2], const Vec128 (&x)[ROWS], Vec128 y) {
  const int row = lane_index() % 16, strip_row = row % 8;
  const int y_row = OPERAND_VECS == 2 ? row % 2 * 4 + row / 2 % 4 : row / 8 * 4 + row % 4;
  const bool is_second = row >= 8;
  UNROLL_FOR (int r = 0; r < ROWS; r += 2) {
    Accumulator c = {};
    UNROLL_FOR (int depth = 0; depth < 2; ++depth) {
      const WmmaOperand first = operand_of(x[r], strip_row, depth);
      const WmmaOperand second = operand_of(x[r + 1], strip_row, depth);
      c = wmma_16x16<ELEMENT>(operand_of(y, y_row, depth), is_second ? second : first, c);
    }
    UNROLL_FOR (int i = 0; i < 2; ++i) {
      const float other = exchange(is_second ? c[i] : c[2 + i], QUARTER_STRIDE);
      sums[r][i] += is_second ? other : c[i];
      sums[r + 1][i] += is_second ? c[2 + i] : other;
    }
  }
  // Forces the sums here, or the compiler would keep the products of all strips until the end.
  UNROLL_FOR (auto& of_row : sums)
    UNROLL_FOR (float& sum : of_row) sum = bits_to_float(opaque(float_to_bits(sum)));
  sched_barrier();
}

}  // namespace sparge
