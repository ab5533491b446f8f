// The register layouts that MFMA and WMMA share. Two lanes, one in each half of the wave, hold a
// row of an operand, and likewise the results for a row of the second operand.
#pragma once
#include "arch/wave.h"

namespace sparge {

// One lane's part of an operand: eight 16-bit elements, which is one 128-bit load.
using Fragment = Registers<u32, 4>;

constexpr int MMA_SIDE = WAVE / 2, MMA_DEPTH = 16, MMA_REGISTERS = MMA_SIDE * MMA_SIDE / WAVE;
using Accumulator = Registers<float, MMA_REGISTERS>;

template <Element E>
using AccumulatorFor = Registers<conditional_t<E == Element::INT8, int, float>, MMA_REGISTERS>;

// A lane's fragment is half number `mma_half()` of row `mma_row()` of an operand.
DEVICE u32 mma_row() { return thread_index() % MMA_SIDE; }
DEVICE u32 mma_half() { return thread_index() / MMA_SIDE % 2; }

// The Layout (see attention/softmax.h) of S^T = K Q^T: each lane holds part of one query.
struct AccumulatorLayout {
#ifdef __GFX12__
  static constexpr int ROWS = 1, CONTIGUOUS = 8;
#else
  static constexpr int ROWS = 1, CONTIGUOUS = 4;
#endif
  static constexpr int LANES_IN_ROW = 2;
  DEVICE static constexpr int row_of(int) { return 0; }
  DEVICE static constexpr int column_of(int i) { return i + i / CONTIGUOUS * CONTIGUOUS; }
  DEVICE static constexpr int register_of(int, int i) { return i; }
  DEVICE static int first_column() { return mma_half() * CONTIGUOUS; }
  DEVICE static int query(int) { return thread_index() / WAVE * MMA_SIDE + mma_row(); }

  template <class Op>
  DEVICE static float reduce_row(float x) {
#ifdef __gfx950__
    const auto halves =
        __builtin_amdgcn_permlane32_swap(float_to_bits(x), float_to_bits(x), false, false);
    return Op{}(bits_to_float(halves[0]), bits_to_float(halves[1]));
#else
    return Op{}(x, exchange(x, MMA_SIDE));
#endif
  }
};

// The key at this place in a row of P, if each lane packs its accumulator registers in order.
template <u32 IN_FRAGMENT = 16>
DEVICE constexpr u32 key_in_operand(u32 place) {
  constexpr u32 RUN = AccumulatorLayout::CONTIGUOUS, RUNS = IN_FRAGMENT - RUN;
  const u32 in_upper_half = (place & IN_FRAGMENT) / (IN_FRAGMENT / RUN);
  return (place & ~(RUNS | IN_FRAGMENT)) | (place & RUNS) << 1 | in_upper_half;
}

// The members of WarpMma (see arch/mma.h) that follow from these layouts. A lane has one or two
// FRAGMENTS of each operand.
template <int FRAGMENTS>
struct HalfWaveMma {
  static constexpr int SIDE = MMA_SIDE, VECS = 2 * FRAGMENTS, WORDS = 4 * FRAGMENTS;
  using Layout = AccumulatorLayout;
  using Words = Registers<u32, WORDS>;
  template <Element E>
  using Sums = AccumulatorFor<E>;

  template <int IN_WORD>
  DEVICE static constexpr int score_in_word(int word, int i) {
    return word * IN_WORD + i;
  }

  template <class Address>
  DEVICE static Words load(Address address) {
    return gather([&](u32 vec) {
      const void* const from = address(0, vec);
      return from ? *as_global(static_cast<const Fragment*>(from)) : 0;
    });
  }

 protected:
  // The lane's words, from a function of the vector in its row.
  template <class OfVec>
  DEVICE static Words gather(OfVec fragment) {
    if constexpr (FRAGMENTS == 1) return fragment(mma_half());
    else
      return __builtin_shufflevector(fragment(mma_half()), fragment(2 + mma_half()), 0, 1, 2, 3, 4,
                                     5, 6, 7);
  }
};

}  // namespace sparge
