// Writes a finished Q block from registers to memory.
#pragma once
#include "common/tiles.h"
#include "hopper/wgmma.h"

namespace sparge {

// The lanes of a row trade pairs of columns until each can store 16 bytes at once.
template <class Config, int N, class Totals>
DEVICE void store_output(const AttentionParams& p, int index, const float (&out)[N],
                         const Totals& totals) {
  constexpr Element ELEMENT = Config::ELEMENT;
  using Layout = AccumulatorLayout;
  const Geometry& g = p.geometry;
  const Row row = Row::at(g, index);
  const int lane = thread_index() % Layout::LANES_IN_ROW;
  UNROLL for (int r = 0; r < Layout::ROWS; ++r) {
    const int query = row.first_query(g) + Layout::query(r);
    const int token = query < g.sq ? output_token<Config::STAND_INS>(p, row, query) : query;
    u16* const to = token_address(p.out, row.batch, row.head, token) + lane * 8;
    const int columns = query < g.sq ? p.v_dim - lane * 8 : 0;
    UNROLL for (int first = 0; first < N; first += 16) {
      Chunk words;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* pair = out + first + 4 * i + 2 * r;
        words[i] = pack<ELEMENT>(pair[0] * totals.inverse_sum[r], pair[1] * totals.inverse_sum[r]);
      }
      transpose_among_lanes(words);
      const int column = Layout::column_of(first);
      if (column < columns) *reinterpret_cast<Chunk*>(to + column) = words;
    }
    if (p.lse && lane == 0 && query < g.sq)
      p.lse[i64(row.batch * g.q_heads + row.head) * g.sq + token] = totals.lse[r];
  }
}

}  // namespace sparge
