// Writes a finished Q block from registers to memory.
#pragma once
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#include "attention/epilogue.h"

namespace sparge {

template <Element ELEMENT, int R, int N>
DEVICE void store_query(const Output& to, int v_dim, const float (&out)[N], float lse) {
  using Layout = AccumulatorLayout;
  const int lane = thread_index() % Layout::LANES_IN_ROW, columns = to.exists ? v_dim : 0;
  if (any_lane(to.is_partial)) {
    UNROLL_FOR (int i = 2 * R; i < N; i += 4)
      if (const int column = Layout::column_of(i); column < columns)
        static_cast<Float2*>(to.out)[column / 2 + lane] = {out[i], out[i + 1]};
  } else {
    store_pairs<R, N>(to.out, columns, [&](int i) { return pack<ELEMENT>(out[i], out[i + 1]); });
  }
  if (to.exists && to.lse && lane == 0) *to.lse = lse;
}

// The entry of `row` for the column of accumulator register i.
DEVICE float in_column(const float* row, int i) {
  using Layout = AccumulatorLayout;
  const Float2* const pairs = reinterpret_cast<const Float2*>(row + Layout::first_column());
  return pairs[Layout::column_of(i) / 2][i % 2];
}

template <class Config, int N, class RowStats>
DEVICE void apply_output_factors(const AttentionParams& p, Work work, float (&out)[N],
                                 RowStats& stats) {
  using Layout = AccumulatorLayout;
  if constexpr (HAS_OUTPUT_FACTOR<Config>) {
    float factors[Layout::ROWS];
    UNROLL_FOR (int r = 0; r < Layout::ROWS; ++r)
      factors[r] = output_factor<Config>(p, work, Layout::query(r), stats.lse[r]);
    UNROLL_FOR (int i = 0; i < N; ++i) out[i] *= factors[Layout::row_of(i)];
  }
}

// Normalizes `out` in place, and stores it.
template <class Config, int N, class RowStats>
DEVICE void store_output(const AttentionParams& p, Work work, float (&out)[N], RowStats stats) {
  using Layout = AccumulatorLayout;
  const QBlock q_block = QBlock::at(p.geometry, work.q_block(p));
  const float* const scales = value_scales<Config>(p, q_block);
  UNROLL_FOR (int i = 0; i < N; ++i) {
    out[i] *= stats.inverse_sum[Layout::row_of(i)];
    if constexpr (is_byte(Config::V_ELEMENT))
      out[i] = saturated<Config::ELEMENT>(out[i] * in_column(scales, i));
  }
  apply_output_factors<Config>(p, work, out, stats);
  const auto to = [&](int r) {
    return Output::of_split<Config>(p, work, q_block, Layout::query(r));
  };
  store_query<Config::ELEMENT, 0>(to(0), p.v_dim, out, stats.lse[0]);
  store_query<Config::ELEMENT, 1>(to(1), p.v_dim, out, stats.lse[1]);
}

// What the end of a Q block with a key list needs. The producer puts it in shared memory, or the
// consumers would wait for several loads in a row.
template <class Config>
struct alignas(16) ListOutput {
  float residual[Config::V_DIM];
  int rows[Config::WARPGROUPS * MMA_ROWS];  // For `at_row` of `first`
  Output first;
  float out_factor;

  // As `store_output`. It releases `barriers` once it has read all of this.
  template <int N, class RowStats>
  DEVICE void store(const AttentionParams& p, Work work, float (&out)[N], RowStats stats,
                    StageBarriers& barriers) const {
    using Layout = AccumulatorLayout;
    const Output to[] = {first.at_row(p, rows[Layout::query(0)]),
                         first.at_row(p, rows[Layout::query(1)])};
    UNROLL_FOR (int i = 0; i < N; ++i)
      out[i] = with_residual<Config::ELEMENT>(out[i] * stats.inverse_sum[Layout::row_of(i)],
                                              out_factor, in_column(residual, i));
    barriers.release();
    apply_output_factors<Config>(p, work, out, stats);
    store_query<Config::ELEMENT, 0>(to[0], p.v_dim, out, stats.lse[0]);
    store_query<Config::ELEMENT, 1>(to[1], p.v_dim, out, stats.lse[1]);
  }
};

}  // namespace sparge
