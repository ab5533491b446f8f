// What quantizing must know of a whole head: its mean key, and the range of each column of V.
#pragma once
#include "select/rows.h"

namespace sparge {

constexpr float LEAST_RANGE = 0x1p-100f;  // Keeps the inverse of a scale finite.

// K's rows add up, and V's magnitudes cover each other.
template <int DIM, bool OF_V>
struct Survey {
  RowShare<DIM> own = {};

  DEVICE void take(const RowShare<DIM>& row) {
    if (OF_V) own.cover(row);
    else own.add(row);
  }

  // Calls `store(column, result)`.
  template <class Store>
  DEVICE void finish(Store store) const {
    SHARED Vector<float, DIM> of_slot[PARTIAL_SUMS];
    own.store(of_slot[row_slot()].items);
    group_barrier();
    for (int column = thread_index(); column < DIM; column += POOL_THREADS) {
      float all = 0;
      UNROLL for (const auto& x : of_slot)
        all = OF_V ? max_number(all, x[column]) : all + x[column];
      store(column, all);
    }
  }
};

// One workgroup surveys one of a head's `parts`.
template <Element ELEMENT, int DIM, bool OF_V>
DEVICE void survey_part(const QuantizeParams& p, u32 index) {
  using Rows = SlotRows<ELEMENT, DIM, (DIM <= 128 ? 8 : 4)>;
  const Geometry& g = p.geometry;
  const u32 batch_head = index / p.splits;
  Survey<DIM, OF_V> survey;
  for (int at = index % p.splits; at < g.nk; at += p.splits) {
    const Block block = Block::at(g, p.sources[1 + OF_V], false, batch_head * g.nk + at, g.nk);
    if (block.count() == 0) continue;
    Rows::for_each(block, p.dims[1 + OF_V], [&](const Rows& x) {
      UNROLL for (const auto& row : x.rows) survey.take(row.to_float());
    });
  }
  survey.finish([&](int column, float x) { p.partial_stats[OF_V][i64(index) * DIM + column] = x; });
}

// One workgroup joins the parts of one head.
template <int DIM, bool OF_V>
DEVICE void join_survey(const QuantizeParams& p, u32 batch_head) {
  const float* const parts = p.partial_stats[OF_V] + i64(batch_head) * p.splits * DIM;
  const int keys = sequence_of(p.geometry, batch_head / p.geometry.kv_heads).kept_keys;
  float* const to = (OF_V ? p.to.v_scales : p.mean_key) + i64(batch_head) * DIM;
  Survey<DIM, OF_V> survey;
  UNROLL_BY(4) for (int part = row_slot(); part < p.splits; part += PARTIAL_SUMS)
    survey.take(RowShare<DIM>::load(parts + part * DIM));
  survey.finish([&](int column, float x) {
    to[column] = OF_V ? max_number(x, LEAST_RANGE) / FP8_MAX : x / greater(keys, 1);
  });
}

}  // namespace sparge
