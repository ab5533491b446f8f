// Combines the splits of split-KV attention: out = sum_i exp(lse_i - lse) * out_i.
#pragma once
#include "attention/epilogue.h"

namespace sparge {

constexpr int COMBINE_THREADS = 256;

struct PartialOutput {
  Float8 values;
  float row_max, row_sum;

  DEVICE void add(const Float8& others, float lse, float other_sum = 1) {
    const float new_max = fmax(row_max, lse);
    const float keep = fast_exp2((row_max - new_max) * LOG2_E);
    const float other = fast_exp2((lse - new_max) * LOG2_E);
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) values[i] = values[i] * keep + others[i] * other;
    row_sum = row_sum * keep + other_sum * other;
    row_max = new_max;
  }
};

// One workgroup combines the splits of one query, the first of which is at index `first`.
// `finish(out_scale, lse)` may change both before they are used.
template <Element ELEMENT, int WIDEST, int THREADS, class Finish>
DEVICE void combine_query(const Split& split, i64 first, int v_dim, const Output& to,
                          Finish finish) {
  constexpr int VECS = WIDEST / VEC_ELEMENTS, GROUPS = THREADS / VECS;
  SHARED PartialOutput of_group[GROUPS][VECS];
  const int vec = thread_index() % VECS, group = thread_index() / VECS;
  const bool has_columns = vec * VEC_ELEMENTS < v_dim;
  PartialOutput acc = {{}, LOWEST_FLOAT, 0};
  UNROLL_4_FOR (int i = group; has_columns && i < split.count; i += GROUPS) {
    const i64 at = first + i * split.queries;
    acc.add(reinterpret_cast<const Float8*>(split.out + at * v_dim)[vec], split.lse[at]);
  }
  if constexpr (GROUPS > 1) {
    of_group[group][vec] = acc;
    group_barrier();
  }
  if (group > 0 || !has_columns) return;

  UNROLL_FOR (int other = 1; other < GROUPS; ++other) {
    const PartialOutput x = of_group[other][vec];
    acc.add(x.values, x.row_max, x.row_sum);
  }
  float out_scale = acc.row_sum == 0 ? 0 : fast_reciprocal(acc.row_sum);
  float lse = acc.row_max + fast_log2(acc.row_sum) * LN_2;
  finish(out_scale, lse);
  Vec128 words;
  UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2)
    words[i / 2] = pack<ELEMENT>(acc.values[i] * out_scale, acc.values[i + 1] * out_scale);
  static_cast<Vec128*>(to.out)[vec] = words;
  if (to.lse && vec == 0) *to.lse = lse;
}

}  // namespace sparge
