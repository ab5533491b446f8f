// A main loop's output: keeping it in scale, and writing it from registers to memory.
#pragma once
#include "arch/mma/mfma.h"
#include "attention/epilogue.h"
#include "attention/softmax.h"

namespace sparge {

// gfx90a's MFMA takes denormals for zero, so float16 weights go to the top of their range.
template <Element ELEMENT>
constexpr float LOG_GAIN_FOR =
    ELEMENT == Element::F16 ? 15 - OnlineSoftmax<AccumulatorLayout, false>::HEADROOM : 0;

// A wave that is ALONE on its SIMD has its sums in a second file of registers, which only MFMAs can
// work on. Unpinned, LLVM before 22 copies them out for each tile, in case it must rescale.
template <bool ALONE, int N, class Softmax>
DEVICE void rescale_accumulators(Accumulator (&out)[N], const Softmax& softmax) {
  constexpr bool PINS = ALONE && __clang_major__ < 22;
  UNROLL for (Accumulator& sums : out) {
    if constexpr (PINS) asm volatile("" : "+a"(sums));
    float values[MMA_REGISTERS];
    UNROLL for (int i = 0; i < MMA_REGISTERS; ++i) values[i] = sums[i];
    softmax.rescale(values);
    UNROLL for (int i = 0; i < MMA_REGISTERS; ++i) sums[i] = values[i];
    if constexpr (PINS) asm volatile("" : "+a"(sums));
  }
}

template <Element ELEMENT, int N>
DEVICE void store_columns(const Destination& to, u32 first, const Vector<float, N>& values) {
  Vector<u32, N / 2> words;
  UNROLL for (int i = 0; i < N; i += 2) words[i / 2] = pack<ELEMENT>(values[i], values[i + 1]);
  if (to.is_partial) static_cast<Vector<float, N>*>(to.out)[first / N] = values;
  else static_cast<decltype(words)*>(to.out)[first / N] = words;
}

// Columns says where a lane's i-th column lies in the output and in the accumulators.
template <class Config, class Columns, class Totals>
DEVICE void store_output(const AttentionParams& p, Work work, const Accumulator* out,
                         const Totals& totals) {
  constexpr int N = Columns::NEIGHBOURS;
  using Floats = Vector<float, N>;
  const Row row = Row::at(p.geometry, work.row(p));
  const auto to = Destination::of_part<Config>(p, work, row, AccumulatorLayout::query(0));
  if (!to.exists) return;

  UNROLL for (int first = 0; first < Config::V_DIM / 2; first += N) {
    const u32 column = Columns::first_column() + Columns::column_of(first);
    if (column >= u32(p.v_dim)) continue;
    Floats values;
    UNROLL for (int i = 0; i < N; ++i)
      values[i] = element(out, Columns::register_of(first + i)) * totals.inverse_sum[0];
    if constexpr (is_byte(Config::V_ELEMENT)) {
      const Floats scales = *reinterpret_cast<const Floats*>(value_scales<Config>(p, row) + column);
      UNROLL for (int i = 0; i < N; ++i) values[i] *= scales[i];
    }
    store_columns<Config::ELEMENT>(to, column, values);
  }
  if (to.lse && mma_half() == 0) *to.lse = totals.lse[0];
}

}  // namespace sparge
