// Within: what the outliers among V's columns and tokens mean for the estimate.
// Mirrors host_ref/keys/values.py, which gives the reasons.
#pragma once
#include "attention/pages.h"
#include "select/budget/tile_mma.h"
#include "select/columns.h"
#include "select/keys/choose.h"

namespace sparge {

// The magnitude of each vector of 8 columns, in a sample of the keys. A whole workgroup finds them.
template <class Config>
DEVICE const float* column_magnitudes(const KeyParams& p, const QBlock& head) {
  constexpr int SAMPLED_VALUES = 32, MAX_VECS = SEGMENT_THREADS / SAMPLED_VALUES;
  static_assert(Config::V_DIM <= MAX_VECS * VEC_ELEMENTS);
  SHARED float magnitudes[MAX_VECS];
  const Geometry& g = p.geometry;
  const KeptTokens kept = KeptTokens::keys(g, head.batch, head.kv_head(g));
  const int vec = thread_index() / SAMPLED_VALUES, stratum = thread_index() % SAMPLED_VALUES;
  const int key =
      kept.first + stratified_sample<SAMPLED_VALUES>(stratum, max(kept.end - kept.first, 0));
  const u16* const value = kv_tokens<Config>(g, p.v, head).address(key);
  float sum = 0;
  if (kept.has(key) && vec * VEC_ELEMENTS < p.v_dim) {
    const Vec128 pairs = reinterpret_cast<const Vec128*>(value)[vec];
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
      sum += fabs(unpack<Config::ELEMENT>(pairs[i / 2])[i % 2]);
  }
  sum = reduce<Sum, SAMPLED_VALUES>(sum);
  if (stratum == 0) magnitudes[vec] = sum;
  group_barrier();
  return magnitudes;
}

// By how much to lower the allowed error. Every thread of the workgroup must call this.
DEVICE float margin_for_large_values(const KeyParams& p, const QBlock& head) {
  constexpr int LARGE_VALUE = 14, OUTLIER_NORM = 44;
  constexpr float MARGIN = 48;
  const KeptTokens kept = KeptTokens::keys(p.geometry, head.batch, head.kv_head(p.geometry));
  const KeyInterval keys = {kept.first, kept.end};
  float sum = 0, squares = 0;
  UNROLL_1_FOR (int run = keys.first / RUN + thread_index(); run * RUN < keys.end;
                run += SEGMENT_THREADS) {
    const Vec128 scores = value_score_runs(p, head)[run];
    const u32 is_kept = keys.in_run(run) & unpadded_in_run(kept, run);
    UNROLL_FOR (int i = 0; i < RUN; ++i) {
      const int score = min<int>(byte_at(scores, i), OUTLIER_NORM);
      const float norm = is_kept >> i & 1 ? decode(score) * MAX_FACTOR : 0;
      sum += norm, squares += score < LARGE_VALUE ? 0 : norm * norm;
    }
  }
  sum = reduce_over_group<Sum, SEGMENT_THREADS>(sum);
  squares = reduce_over_group<Sum, SEGMENT_THREADS>(squares);
  return 1 + MARGIN * sqrt(squares) / fmax(sum, 1);
}

}  // namespace sparge
