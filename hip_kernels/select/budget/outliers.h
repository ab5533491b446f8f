// Within: finds the outliers among V's tokens, and the queries that attend to them.
// Mirrors host_ref/budget/outliers.py.
#pragma once
#include "select/budget/arrange.h"
#include "select/budget/block_softmax.h"
#include "select/columns.h"
#include "select/queries.h"

namespace sparge {

constexpr int PILOT_KEYS = STAGED_ROWS, SURVEY_THREADS = 512;
constexpr float PADDING = -1;  // In place of a query's exposure

// The outliers of one KV head. A whole workgroup must construct it.
struct Outliers {
  const LargestRow* largest;
  float log_limit;

  DEVICE Outliers(const BudgetParams& p, i64 batch_kv_head)
      : largest(p.largest_values + batch_kv_head * p.geometry.nk) {
    constexpr float OUTLIER_RATIO = 3;
    float sum = 0, filled = 0;
    UNROLL_1_FOR (int block = thread_index(); block < p.geometry.nk; block += SURVEY_THREADS) {
      const float norm = largest[block].norm();
      sum += norm > 0 ? fast_log2(norm) : 0;
      filled += norm > 0;
    }
    sum = reduce_over_group<Sum, SURVEY_THREADS>(sum);
    filled = reduce_over_group<Sum, SURVEY_THREADS>(filled);
    log_limit = sum * fast_reciprocal(fmax(filled, 1)) + fast_log2(OUTLIER_RATIO);
  }

  DEVICE float log_excess(int block) const {
    constexpr float MAX_LOG_EXCESS = 32;
    return fclamp(fast_log2(largest[block].norm()) - log_limit, 0, MAX_LOG_EXCESS);
  }
};

// One workgroup writes each K block's log_excess, and lists the pilot keys: first the outliers,
// each with its excess, and then the sample, each with the number of keys that it stands for. An
// unused entry has the index -1.
DEVICE void list_outliers(const BudgetParams& p, u32 batch_kv_head, const Outliers& outliers) {
  constexpr float SAMPLE_BOOST = 1024;
  const Geometry& g = p.geometry;
  UNROLL_1_FOR (int block = thread_index(); block < g.nk; block += SURVEY_THREADS)
    p.log_excess[i64(batch_kv_head) * g.nk + block] = outliers.log_excess(block);
  if (thread_index() >= PILOT_KEYS) return;

  int outlier = -1;
  float most = 0;
  UNROLL_1_FOR (int block = thread_index(); block < g.nk; block += PILOT_KEYS)
    if (outliers.log_excess(block) > most) {
      most = outliers.log_excess(block);
      outlier = block * BLKK + outliers.largest[block].row();
    }
  const int batch = batch_kv_head / g.kv_heads;
  const KeptTokens kept = KeptTokens::keys(g, batch, batch_kv_head % g.kv_heads);
  const int span = g.keys_are_ordered ? sequence_of(g, batch).kept_keys : kept.end - kept.first;
  const int key = kept.first + stratified_sample<PILOT_KEYS>(thread_index(), span);
  WeightedIndex* const pilot = p.pilot_keys + i64(batch_kv_head) * 2 * PILOT_KEYS + thread_index();
  pilot[0] = {outlier, fast_exp2(most)};
  pilot[PILOT_KEYS] = {kept.has(key) ? key : -1, SAMPLE_BOOST * span / PILOT_KEYS};
}

// Attention over the pilot keys, in which an outlier's value is its excess and all others are 0.
template <class Config>
DEVICE void attend_to_pilot(const BudgetParams& p, const QBlock& head, const WeightedIndex* pilot,
                            int first, float (&out)[RegisterRows<Config>::LANE_ROWS]) {
  using Rows = RegisterRows<Config>;
  const Geometry& g = p.geometry;
  const BlockInfo info = BlockInfo::of_several<false>(g, head, g.nq);
  const Sequence sequence = sequence_of(g, head.batch);
  const int dim = p.sides[1].dim;
  const ArrangedHead<Config> keys(g, p.sides[1], head);
  const auto query = [&](int r) { return min(first + Rows::in_group(r), sequence.sq - 1); };
  const Rows rows(dim, false, [&](int r) {
    return token_address(p.queries, head.batch, head.head, query(r), sequence.q_start);
  });
  const auto to_logit = [&](float score) {
    const float x = score * p.scale;
    return LOG2_E * (p.softcap > 0 ? p.softcap * fast_tanh(x * fast_reciprocal(p.softcap)) : x);
  };

  float row_max[Rows::LANE_ROWS], row_sum[Rows::LANE_ROWS] = {};
  UNROLL_FOR (float& x : row_max) x = LOWEST_FLOAT;
  UNROLL_1_FOR (int are_sample = 0; are_sample < 2; ++are_sample) {
    const WeightedIndex* const tile = pilot + are_sample * PILOT_KEYS;
    StagedRows<Config::DIM> staged;
    staged.load([&](int row, int vec) {
      const u32 key = max(tile[row].index, 0);
      return keys.load(key / SPAN, key % SPAN, vec, dim);
    });
    staged.publish();
    typename Rows::Scores scores;
    rows.multiply_with_staged(scores);
    UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
      const KeyRange range = {max(info.window_start + query(r), 0), info.diagonal + query(r)};
      float new_max = row_max[r];
      UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i) {
        const int key = tile[lane_column(i)].index;
        const bool seen = key >= range.first && key <= range.last;
        scores[r][i] = seen ? to_logit(scores[r][i]) : minus_infinity();
        new_max = fmax(new_max, scores[r][i]);
      }
      new_max = reduce_quarters<FMax>(new_max);
      const float rescale = fast_exp2(row_max[r] - new_max);
      float plain = 0, weighted = 0;
      UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i) {
        const float prob = fast_exp2(scores[r][i] - new_max);
        plain += prob;
        weighted += prob * tile[lane_column(i)].weight;
      }
      row_max[r] = new_max;
      row_sum[r] = row_sum[r] * rescale + (are_sample ? weighted : plain);
      out[r] = are_sample ? out[r] * rescale : weighted;
    }
  }
  UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
    const float inverse_sum = fast_reciprocal(reduce_quarters<Sum>(row_sum[r]));
    out[r] = fmax(reduce_quarters<Sum>(out[r]) * inverse_sum, 0);
  }
}

// One workgroup writes the exposure of some of a head's queries. With no outlier it reads no Q.
template <class Config>
DEVICE void write_exposures(const BudgetParams& p) {
  using Rows = RegisterRows<Config>;
  const Geometry& g = p.geometry;
  const u32 groups = ceil_div(g.sq, Rows::IN_GROUP), batch_head = group_index() / groups;
  const QBlock head = QBlock::at(g, batch_head * g.nq);
  const int first = group_index() % groups * Rows::IN_GROUP, sq = sequence_of(g, head.batch).sq;
  if (first >= sq) return;

  const WeightedIndex* const pilot = p.pilot_keys + head.batch_kv_head(g) * 2 * PILOT_KEYS;
  bool has_outlier = false;
  UNROLL_FOR (int i = 0; i < PILOT_KEYS; i += WAVE)
    has_outlier |= pilot[i + lane_index()].index >= 0;
  float attended[Rows::LANE_ROWS] = {};
  if (any_lane(has_outlier)) attend_to_pilot<Config>(p, head, pilot, first, attended);

  Geometry as_given = g;
  as_given.key_bits = p.source_key_bits;
  UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
    const int query = first + Rows::in_group(r);
    if (query >= sq || lane_quarter() != 0) continue;
    const bool padded =
        is_padding(as_given, head.batch, head.token(g, p.sides[0].order, query, sq));
    p.exposures[i64(batch_head) * g.sq + query] =
        padded ? PADDING : fast_exp2(fast_log2(attended[r]) / 2);
  }
}

}  // namespace sparge
