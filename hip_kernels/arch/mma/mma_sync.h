// NVIDIA's mma.sync and ldmatrix, as the `WarpMma` and the `mma_strip` of arch/mma.h.
#pragma once
#include "arch/wave.h"

namespace sparge {

#define SPARGE_MMA(SHAPE_AND_TYPES, SUM)                                 \
  asm("mma.sync.aligned." SHAPE_AND_TYPES                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUM(upper[0]), SUM(upper[1]), SUM(lower[0]), SUM(lower[1])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums += a b^T, for 16 rows of a and 8 of b, with 32 bytes each. A lane holds two sums of a row
// among the upper eight, and two of one among the lower. FP8 needs Ada or later.
template <Element A, Element B, class T>
DEVICE void mma_16x8(T* upper, T* lower, const u32* a, const u32* b) {
  if constexpr (A == Element::BF16) SPARGE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (A == Element::F16) SPARGE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (A == Element::INT8) SPARGE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if constexpr (B == Element::E4M3) SPARGE_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  else if constexpr (A == Element::E4M3) SPARGE_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f");
  else SPARGE_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
}

#undef SPARGE_MMA

// The same in float16, with 16 bytes each.
DEVICE void mma_16x8x8(float* sums, u32 upper_a, u32 lower_a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper_a), "r"(lower_a), "r"(b));
}

// Reads four matrices of 8 x 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSES>
DEVICE Vec128 ldmatrix(u32 address) {
  Vec128 x;
  if constexpr (TRANSPOSES)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
  return x;
}

// The same for two matrices.
template <bool TRANSPOSES>
DEVICE Vector<u32, 2> ldmatrix_x2(u32 address) {
  Vector<u32, 2> x;
  if constexpr (TRANSPOSES)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x[0]), "=r"(x[1]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1])
                 : "r"(address) : "memory");
  return x;
}

// Transposes a matrix of 8 x 8 16-bit elements, of which each lane holds a pair.
DEVICE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The key at this byte of an 8-bit P, if each lane packs its accumulator registers in order.
DEVICE constexpr u32 key_in_operand(u32 byte) {
  return (byte & ~14) | (byte & 2) << 2 | (byte & 12) >> 1;
}

// It computes S = Q K^T. Of each 16 queries and 16 keys, a lane holds 2 queries and 4 keys.
template <int QUERIES, Element>
struct WarpMma {
  static constexpr int SIDE = 16, VECS = 2, STRIPS = QUERIES / 16, WORDS = 4 * STRIPS;
  static constexpr int INTEGER_BIAS = 3 << 22;  // Then the sum is a float with no conversion.
  using Operand = Vec128;
  using Words = Vector<u32, WORDS>;
  using Rows = Words;
  template <Element E>
  using Sums = Vector<conditional_t<E == Element::INT8, int, float>, 8 * STRIPS>;

  struct Layout {
    static constexpr int ROWS = 2 * STRIPS, LANES_IN_ROW = 4, CONTIGUOUS = 2;
    DEVICE static constexpr int row_of(int i) { return i / 8 % STRIPS * 2 + i / 2 % 2; }
    DEVICE static constexpr int column_of(int i) {
      return i / (8 * STRIPS) * SIDE + i / 4 % 2 * 8 + i % 2;
    }
    DEVICE static constexpr int register_of(int row, int i) {
      return (i / 4 * STRIPS + row / 2) * 8 + i / 2 % 2 * 4 + row % 2 * 2 + i % 2;
    }
    DEVICE static int first_column() { return thread_index() % LANES_IN_ROW * CONTIGUOUS; }
    DEVICE static int query(int row) {
      return thread_index() / WAVE * QUERIES + row * 8 + lane_index() / LANES_IN_ROW;
    }
    template <class Op>
    DEVICE static float reduce_row(float x) {
      return reduce<Op, LANES_IN_ROW>(x);
    }
  };

  template <int IN_WORD>
  DEVICE static constexpr int score_in_word(int word, int i) {
    return Layout::register_of(row_of_word(word), word / 2 % 2 * IN_WORD + i);
  }

  template <class Address>
  DEVICE static Words load(Address address) {
    Words words;
    UNROLL_FOR (int word = 0; word < WORDS; ++word) {
      const u32* const vec = reinterpret_cast<const u32*>(address(row_of_word(word), word / 2 % 2));
      words[word] = vec ? vec[thread_index() % Layout::LANES_IN_ROW] : 0;
    }
    return words;
  }

  DEVICE static Rows as_rows(const Words& words) { return words; }

  // Ada keeps only about 14 bits of an FP8 sum, so each instruction's sum is added in float32.
  template <Element A, Element B>
  DEVICE static void multiply(Sums<A>& sums, const Operand& operand, const Rows& rows) {
    constexpr bool IS_FP8 = is_byte(A) && A != Element::INT8;
    Sums<A> of_step = {}, &to = IS_FP8 ? of_step : sums;
    UNROLL_FOR (int i = 0; i < 8 * STRIPS; i += 4)
      mma_16x8<B, A>(&to[i], &to[i + 2], &rows[i / 8 * 4], &operand[i / 4 % 2 * 2]);
    if constexpr (IS_FP8)
      UNROLL_FOR (int i = 0; i < 8 * STRIPS; ++i) sums[i] += of_step[i];
  }

 private:
  DEVICE static constexpr int row_of_word(int word) { return word / 4 * 2 + word % 2; }
};

template <bool, class Sums>
DEVICE void pin_accumulator(Sums&) {}

template <Element ELEMENT, int ROWS>
DEVICE void mma_strip(float (&sums)[ROWS][2], const Vec128 (&x)[ROWS], Vec128 y) {
  UNROLL_FOR (int row = 0; row < ROWS; row += 2)
    UNROLL_FOR (int i = 0; i < 4; i += 2) {
      const u32 a[] = {x[row][i], x[row + 1][i], x[row][i + 1], x[row + 1][i + 1]};
      mma_16x8<ELEMENT, ELEMENT>(sums[row], sums[row + 1], a, &y[i]);
    }
}

constexpr int ROW_STRIDE = 4, QUARTER_STRIDE = 1;

}  // namespace sparge
