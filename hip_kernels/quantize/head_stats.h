// The statistics of a whole head that quantization needs: its mean key, and V's absmax per column.
#pragma once
#include "quantize/params.h"
#include "select/rows.h"

namespace sparge {

constexpr float MIN_ABSMAX = 0x1p-100f;  // Keeps the inverse of a scale finite.

// The sum of each column of K, or the absmax of each column of V.
template <int DIM, bool OF_V>
struct ColumnStats {
  RowSlice<DIM> acc = {};

  DEVICE void add(const RowSlice<DIM>& row) {
    if (OF_V) acc.max_abs(row);
    else acc.add(row);
  }

  // Calls `store(column, result)`.
  template <class Store>
  DEVICE void finish(Store store) const {
    SHARED Vector<float, DIM> of_group[PARTIAL_SUMS];
    acc.store(of_group[row_group()].items);
    group_barrier();
    for (int column = thread_index(); column < DIM; column += POOL_THREADS) {
      float all = 0;
      UNROLL_FOR (const auto& x : of_group) all = OF_V ? fmax(all, x[column]) : all + x[column];
      store(column, all);
    }
  }
};

// One workgroup reduces one of a head's `splits`.
template <Element ELEMENT, int DIM, bool OF_V>
DEVICE void reduce_stats(const QuantizeParams& p, u32 index) {
  using Rows = RowBatch<ELEMENT, DIM, (DIM <= 128 ? 8 : 4)>;
  const Geometry& g = p.geometry;
  const u32 batch_head = index / p.splits;
  ColumnStats<DIM, OF_V> stats;
  for (int at = index % p.splits; at < g.nk; at += p.splits) {
    const Block block = Block::at(g, p.sources[1 + OF_V], false, batch_head * g.nk + at, g.nk);
    if (block.count() == 0) continue;
    Rows::for_each(block, p.dims[1 + OF_V], [&](const Rows& x) {
      UNROLL_FOR (const auto& row : x.rows) stats.add(row.to_float());
    });
  }
  stats.finish([&](int column, float x) { p.partial_stats[OF_V][i64(index) * DIM + column] = x; });
}

// One workgroup combines the splits of one head.
template <int DIM, bool OF_V>
DEVICE void combine_stats(const QuantizeParams& p, u32 batch_head) {
  const float* const partials = p.partial_stats[OF_V] + i64(batch_head) * p.splits * DIM;
  const int keys = sequence_of(p.geometry, batch_head / p.geometry.kv_heads).kept_keys;
  float* const to = (OF_V ? p.to.v_scales : p.mean_key) + i64(batch_head) * DIM;
  ColumnStats<DIM, OF_V> stats;
  UNROLL_4_FOR (int split = row_group(); split < p.splits; split += PARTIAL_SUMS)
    stats.add(RowSlice<DIM>::load(partials + split * DIM));
  stats.finish([&](int column, float x) {
    to[column] = OF_V ? fmax(x, MIN_ABSMAX) / FP8_MAX : x / max(keys, 1);
  });
}

}  // namespace sparge
