// Joins results over parts of the keys. Each is a weighted mean, and its LSE gives its share.
#pragma once
#include "attention/epilogue.h"

namespace sparge {

constexpr int COMBINE_THREADS = 256;

struct Combined {
  Vector<float, VEC_ELEMENTS> values;
  float top, mass;

  DEVICE void add(const Vector<float, VEC_ELEMENTS>& others, float lse, float weight = 1) {
    const float new_top = max_number(top, lse);
    const float own = fast_exp2((top - new_top) * LOG2_E);
    const float other = fast_exp2((lse - new_top) * LOG2_E);
    UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) values[i] = values[i] * own + others[i] * other;
    mass = mass * own + weight * other;
    top = new_top;
  }
};

// One workgroup joins the parts of one query, the first of which is at `first` in `split`.
// `finish(share, lse)` may change the factor of the output, and the LSE.
template <Element ELEMENT, int WIDEST, int THREADS, class Finish>
DEVICE void combine_query(const Split& split, i64 first, int v_dim, const Destination& to,
                          Finish finish) {
  constexpr int CHUNKS = WIDEST / VEC_ELEMENTS, TEAMS = THREADS / CHUNKS;
  SHARED Combined of_team[TEAMS][CHUNKS];
  const int chunk = thread_index() % CHUNKS, team = thread_index() / CHUNKS;
  const bool has_columns = chunk * VEC_ELEMENTS < v_dim;
  Combined own = {{}, LOWEST_FLOAT, 0};
  UNROLL_BY(4) for (int part = team; has_columns && part < split.count; part += TEAMS) {
    const i64 at = first + part * split.queries;
    own.add(reinterpret_cast<const Vector<float, VEC_ELEMENTS>*>(split.out + at * v_dim)[chunk],
            split.lse[at]);
  }
  if constexpr (TEAMS > 1) {
    of_team[team][chunk] = own;
    group_barrier();
  }
  if (team > 0 || !has_columns) return;

  UNROLL for (int other = 1; other < TEAMS; ++other) {
    const Combined x = of_team[other][chunk];
    own.add(x.values, x.top, x.mass);
  }
  float share = own.mass == 0 ? 0 : fast_reciprocal(own.mass);
  float lse = own.top + fast_log2(own.mass) * LN_2;
  finish(share, lse);
  Vec128 words;
  UNROLL for (int i = 0; i < VEC_ELEMENTS; i += 2)
    words[i / 2] = pack<ELEMENT>(own.values[i] * share, own.values[i + 1] * share);
  static_cast<Vec128*>(to.out)[chunk] = words;
  if (to.lse && chunk == 0) *to.lse = lse;
}

template <class Config>
DEVICE void combine_row_parts(const AttentionParams& p) {
  const Split& split = p.split;
  const int row = u32(group_index()) / split.queries, query = u32(group_index()) % split.queries;
  const auto to = Destination::of<Config>(p, Row::at(p.geometry, row), query);
  const i64 first = i64(row) * split.count * split.queries + query;
  if (to.exists)
    combine_query<Config::ELEMENT, 256, COMBINE_THREADS>(split, first, p.v_dim, to,
                                                         [](float&, float&) {});
}

}  // namespace sparge
