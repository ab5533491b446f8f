// Writes a finished Q block from registers to memory.
#pragma once
#include "attention/epilogue.h"
#include "arch/mma/wgmma_layout.h"

namespace sparge {

// A thread's R-th row, from `pair(i)`: registers i and i + 1, packed. The row's lanes trade pairs
// until each can store 16 bytes at once.
template <int R, int N, class Pair>
DEVICE void store_pairs(void* row, int columns, Pair pair) {
  using Layout = AccumulatorLayout;
  UNROLL for (int first = 0; first < N; first += 16) {
    Vec128 words;
    UNROLL for (int i = 0; i < 4; ++i) words[i] = pair(first + 2 * R + 4 * i);
    transpose_among_lanes(words);
    const int chunk = Layout::column_of(first) / VEC_ELEMENTS + thread_index() % Layout::LANES_IN_ROW;
    if (chunk * VEC_ELEMENTS < columns) static_cast<Vec128*>(row)[chunk] = words;
  }
}

template <Element ELEMENT, int R, int N>
DEVICE void store_query(const Destination& to, int v_dim, const float (&out)[N], float lse) {
  using Layout = AccumulatorLayout;
  const int lane = thread_index() % Layout::LANES_IN_ROW, columns = to.exists ? v_dim : 0;
  if (any_lane(to.is_partial)) {
    UNROLL for (int i = 2 * R; i < N; i += 4)
      if (const int column = Layout::column_of(i); column < columns)
        static_cast<Vector<float, 2>*>(to.out)[column / 2 + lane] = {out[i], out[i + 1]};
  } else {
    store_pairs<R, N>(to.out, columns, [&](int i) { return pack<ELEMENT>(out[i], out[i + 1]); });
  }
  if (to.exists && to.lse && lane == 0) *to.lse = lse;
}

// Changes `out`.
template <class Config, int N, class Totals>
DEVICE void store_output(const AttentionParams& p, Work work, float (&out)[N],
                         const Totals& totals) {
  using Layout = AccumulatorLayout;
  const Row row = Row::at(p.geometry, work.row(p));
  const float* const scales = value_scales<Config>(p, row) + Layout::first_column();
  UNROLL for (int i = 0; i < N; ++i) {
    out[i] *= totals.inverse_sum[Layout::row_of(i)];
    if constexpr (is_byte(Config::V_ELEMENT))
      out[i] *= reinterpret_cast<const Vector<float, 2>*>(scales)[Layout::column_of(i) / 2][i % 2];
  }
  const auto to = [&](int r) {
    return Destination::of_part<Config>(p, work, row, Layout::query(r));
  };
  store_query<Config::ELEMENT, 0>(to(0), p.v_dim, out, totals.lse[0]);
  store_query<Config::ELEMENT, 1>(to(1), p.v_dim, out, totals.lse[1]);
}

}  // namespace sparge
