// The output of a warp-level main loop: rescaling it, and writing it from registers to memory.
#pragma once
#include "arch/mma.h"
#include "attention/epilogue.h"
#include "attention/softmax.h"

namespace sparge {

// gfx90a's MFMA flushes denormals to zero, so a float16 P is scaled to the top of its range.
template <Element ELEMENT>
constexpr float LOG_GAIN_FOR = ELEMENT == Element::F16 ? 15 - USUAL_RESCALE_THRESHOLD : 0;

// For a wave that is ALONE on its SIMD, or not.
template <bool ALONE, class Sums, int N, class Softmax>
DEVICE void rescale_accumulators(Sums (&out)[N], const Softmax& softmax) {
  constexpr int COUNT = sizeof(Sums) / sizeof(float);
  UNROLL_FOR (Sums& sums : out) {
    pin_accumulator<ALONE>(sums);
    float values[COUNT];
    UNROLL_FOR (int i = 0; i < COUNT; ++i) values[i] = sums[i];
    softmax.rescale(values);
    UNROLL_FOR (int i = 0; i < COUNT; ++i) sums[i] = values[i];
    pin_accumulator<ALONE>(sums);
  }
}

template <Element ELEMENT, int N>
DEVICE void store_columns(const Output& to, u32 first, const Vector<float, N>& values) {
  auto words = pack<ELEMENT>(values);
  if (to.is_partial) static_cast<Vector<float, N>*>(to.out)[first / N] = values;
  else static_cast<decltype(words)*>(to.out)[first / N] = words;
}

// Stores `factor` times a thread's part of one row. Columns is the Layout of `sums`, whose columns
// V's place in shared memory may have permuted. `finish(column, values)` may change each run.
template <Element ELEMENT, class Layout, class Columns, class Sums, int GROUPS, class Finish>
DEVICE void store_row(const Output& to, u32 dim, const Sums (&sums)[GROUPS], int row, float factor,
                      Finish finish) {
  constexpr int N = Columns::CONTIGUOUS,
                IN_ROW = GROUPS * sizeof(Sums) / sizeof(float) / Layout::ROWS;
  if (!to.exists) return;
  UNROLL_FOR (int first = 0; first < IN_ROW; first += N) {
    const u32 column = Columns::first_column() + Columns::column_of(Layout::register_of(0, first));
    if (column >= dim) continue;
    Vector<float, N> values;
    UNROLL_FOR (int i = 0; i < N; ++i)
      values[i] = element(sums, Columns::register_of(row, first + i)) * factor;
    finish(column, values);
    store_columns<ELEMENT>(to, column, values);
  }
}

template <class Config, class Layout, class Columns, class Sums, int GROUPS, class RowStats>
DEVICE void store_output(const AttentionParams& p, Work work, const Sums (&out)[GROUPS],
                         const RowStats& stats) {
  constexpr int N = Columns::CONTIGUOUS;
  using Floats = Vector<float, N>;
  const QBlock q_block = QBlock::at(p.geometry, work.q_block(p));
  const float* const residual = p.key_lists.residuals + i64(work.q_block(p)) * Config::V_DIM;
  const float out_factor = Config::KEY_LISTS ? p.key_lists.lists[work.q_block(p)].out_factor : 1;
  float last_factor;
  const auto finish = [&](u32 column, Floats& values) {
    if constexpr (is_byte(Config::V_ELEMENT)) {
      const Floats scales =
          *reinterpret_cast<const Floats*>(value_scales<Config>(p, q_block) + column);
      UNROLL_FOR (int i = 0; i < N; ++i)
        values[i] = saturated<Config::ELEMENT>(values[i] * scales[i]);
    }
    if constexpr (Config::KEY_LISTS) {
      const Floats residuals = *reinterpret_cast<const Floats*>(residual + column);
      UNROLL_FOR (int i = 0; i < N; ++i)
        values[i] = with_residual<Config::ELEMENT>(values[i], out_factor, residuals[i]);
    }
    if constexpr (HAS_OUTPUT_FACTOR<Config>)
      UNROLL_FOR (int i = 0; i < N; ++i) values[i] *= last_factor;
  };
  UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) {
    const auto to = Output::of_split<Config>(p, work, q_block, Layout::query(row));
    float lse = stats.lse[row];
    last_factor = output_factor<Config>(p, work, Layout::query(row), lse);
    store_row<Config::ELEMENT, Layout, Columns>(to, p.v_dim, out, row, stats.inverse_sum[row],
                                                finish);
    if (to.exists && to.lse && Layout::first_column() == 0) *to.lse = lse;
  }
}

}  // namespace sparge
