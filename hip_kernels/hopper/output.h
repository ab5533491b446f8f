// Writes a finished Q block from registers to memory.
#pragma once
#include "common/results.h"
#include "hopper/wgmma.h"

namespace sparge {

// The lanes of a row trade pairs of columns until each can store 16 bytes at once.
template <class Config, int N, class Totals>
DEVICE void store_output(const AttentionParams& p, Work work, const float (&out)[N],
                         const Totals& totals) {
  using Layout = AccumulatorLayout;
  using Pair = Vector<float, 2>;
  const Row row = Row::at(p.geometry, work.row(p));
  const int lane = thread_index() % Layout::LANES_IN_ROW;
  const Pair* const scales = reinterpret_cast<const Pair*>(value_scales<Config>(p, row)) + lane;
  UNROLL for (int r = 0; r < Layout::ROWS; ++r) {
    const auto to = Destination::of_part<Config>(p, work, row, Layout::query(r));
    const int columns = to.exists ? p.v_dim : 0;
    const int whole_columns = to.is_partial ? 0 : columns - lane * CHUNK;
    const int partial_columns = to.is_partial ? columns : 0;
    UNROLL for (int first = 0; first < N; first += 16) {
      Chunk words;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = first + 4 * i + 2 * r, column = Layout::column_of(at);
        Pair pair = {out[at] * totals.inverse_sum[r], out[at + 1] * totals.inverse_sum[r]};
        if constexpr (is_byte(Config::V_ELEMENT)) {
          const Pair scale = scales[column / 2];
          pair = {pair[0] * scale[0], pair[1] * scale[1]};
        }
        if (column < partial_columns) static_cast<Pair*>(to.out)[column / 2 + lane] = pair;
        words[i] = pack<Config::ELEMENT>(pair[0], pair[1]);
      }
      transpose_among_lanes(words);
      const int column = Layout::column_of(first);
      if (column < whole_columns) static_cast<Chunk*>(to.out)[column / CHUNK + lane] = words;
    }
    if (to.exists && to.lse && lane == 0) *to.lse = totals.lse[r];
  }
}

}  // namespace sparge
