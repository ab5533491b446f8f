// A token's features: its logits against a few probe tokens, keys for a query and vice versa.
// Mirrors host_ref/budget/order.py.
#pragma once
#include "select/budget/tile_mma.h"

namespace sparge {

constexpr int PROBES = STAGED_ROWS;
constexpr int DESCRIBED_TOKENS = 512;                  // Per workgroup
constexpr int FEATURE_VECS = PROBES / sizeof(Vec128);  // A feature is a byte from 0 to 127.

template <class Rows>
DEVICE void centred_logits(const Rows& rows, typename Rows::Scores& logits, float centring) {
  rows.multiply_with_staged(logits);
  UNROLL_FOR (float (&row)[LANE_COLUMNS] : logits) {
    float sum = 0;
    UNROLL_FOR (float logit : row) sum += logit;
    const float shift = reduce_quarters<Sum>(sum) * (centring / PROBES);
    UNROLL_FOR (float& logit : row) logit -= shift;
  }
}

// Quantizes logits to features, by the mean and the deviation of a few sampled tokens' logits.
struct FeatureScale {
  static constexpr int TOKENS = 16, STEPS_IN_DEVIATION = 12;
  float mean[LANE_COLUMNS], gain;

  template <int LANE_ROWS>
  DEVICE explicit FeatureScale(const float (&sample)[LANE_ROWS][LANE_COLUMNS]) {
    float deviation = 0;
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i) {
      float sum = 0;
      UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) sum += sample[r][i];
      mean[i] = reduce<Sum, STRIP_ROWS, ROW_STRIDE>(sum) / TOKENS;
      UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) deviation += fabs(sample[r][i] - mean[i]);
    }
    gain = STEPS_IN_DEVIATION / (reduce<Sum>(deviation) / (TOKENS * PROBES));
    // Truncated to 3 mantissa bits, the gain seldom depends on the order of the sums.
    gain = bits_to_float(float_to_bits(gain) & 0xfff00000u);
  }

  DEVICE Vec128 features(const float (&logits)[LANE_COLUMNS]) const {
    Vec128 bytes = {};
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i)
      bytes[i / 4] |= u32(fclamp((logits[i] - mean[i]) * gain + 64.5f, 0, 127)) << i % 4 * 8;
    return bytes;
  }
};

// The workgroups for Q come first, and then those for K.
template <class Config>
DEVICE void describe_tokens(const OrderParams& p) {
  constexpr float QUERY_CENTRING = 1, KEY_CENTRING = 0.375f;
  const Geometry& g = p.geometry;
  const int q_groups = g.batch * p.sides[0].heads * ceil_div(p.sides[0].length, DESCRIBED_TOKENS);
  const bool is_k = group_index() >= q_groups;
  const OrderSide &side = p.sides[is_k], &other = p.sides[!is_k];
  const u32 index = group_index() - is_k * q_groups;
  const u32 splits = ceil_div(side.length, DESCRIBED_TOKENS);
  const u32 batch_head = index / splits;
  const u32 batch = batch_head / side.heads, head = batch_head % side.heads;
  const u32 group = u32(p.sides[0].heads) / p.sides[1].heads;
  const float centring = is_k ? KEY_CENTRING : QUERY_CENTRING;
  const int start = index % splits * DESCRIBED_TOKENS;
  const i64 head_start = i64(batch_head) * side.length;
  const int* const list = side.list + i64(batch) * side.length;
  for (int i = start + thread_index(); i < min(start + DESCRIBED_TOKENS, side.length);
       i += MMA_THREADS)
    side.order[head_start + i] = list[i];

  const Sequence sequence = sequence_of(g, batch);
  const int end = min(start + DESCRIBED_TOKENS, is_k ? sequence.end_key : sequence.sq);
  if (start >= end || sequence.sq == 0 || sequence.kept_keys == 0) return;
  const int side_start = is_k ? sequence.k_start : sequence.q_start;
  const int other_start = is_k ? sequence.q_start : sequence.k_start;
  const int side_count = is_k ? sequence.kept_keys : sequence.sq;
  const int other_count = is_k ? sequence.sq : sequence.kept_keys;
  const auto address_of = [&](int token) {
    return token_address(side.tokens, batch, head, token, side_start);
  };

  StagedRows<Config::DIM> probes;
  probes.load(p.dim, [&](u32 probe) {
    const int probe_head = is_k ? head * group + probe % group : head / group;
    const int token =
        other.list[i64(batch) * other.length + stratified_sample<PROBES>(probe, other_count)];
    return token_address(other.tokens, batch, probe_head, token, other_start);
  });
  using Sample = RegisterRows<Config, FeatureScale::TOKENS>;
  const Sample sample(p.dim, false, [&](int r) {
    return address_of(list[stratified_sample<Sample::IN_WAVE>(Sample::in_wave(r), side_count)]);
  });
  probes.publish();
  typename Sample::Scores sample_logits;
  centred_logits(sample, sample_logits, centring);
  const FeatureScale scale(sample_logits);

  using Rows = RegisterRows<Config>;
  UNROLL_1_FOR (int first = start; first < end; first += Rows::IN_GROUP) {
    const Rows rows(p.dim, false,
                    [&](int r) { return address_of(min(first + Rows::in_group(r), end - 1)); });
    typename Rows::Scores logits;
    centred_logits(rows, logits, centring);
    UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
      const int token = first + Rows::in_group(r);
      Vec128* const features = side.features + (head_start + token) * FEATURE_VECS;
      if (token < end) features[lane_quarter()] = scale.features(logits[r]);
    }
  }
}

}  // namespace sparge
