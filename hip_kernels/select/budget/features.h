// A token's features: its logits against probes from the other side.
// Mirrors host_ref/budget/order.py.
#pragma once
#include "select/budget/products.h"

namespace sparge {

constexpr int PROBES = STAGED_ROWS;
constexpr int DESCRIBED_TOKENS = 512;  // By one workgroup
constexpr int FEATURE_CHUNKS = PROBES / sizeof(Vec128);  // A feature is a byte from 0 to 127.

template <class Rows>
DEVICE void centred_logits(const Rows& rows, typename Rows::Products& logits, float centring) {
  rows.multiply_with_staged(logits);
  UNROLL for (float (&row)[OWN_COLUMNS] : logits) {
    float sum = 0;
    UNROLL for (float logit : row) sum += logit;
    const float shift = across_quarters<Sum>(sum) * (centring / PROBES);
    UNROLL for (float& logit : row) logit -= shift;
  }
}

// Brings logits into the range of a feature, by those of a few typical tokens.
struct FeatureScale {
  static constexpr int TOKENS = 16, STEPS_IN_DEVIATION = 12;
  float centre[OWN_COLUMNS], gain;

  template <int OWN>
  DEVICE explicit FeatureScale(const float (&typical)[OWN][OWN_COLUMNS]) {
    float deviation = 0;
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i) {
      float sum = 0;
      UNROLL for (int own = 0; own < OWN; ++own) sum += typical[own][i];
      centre[i] = across_slots<Sum>(sum) / TOKENS;
      UNROLL for (int own = 0; own < OWN; ++own)
        deviation += magnitude(typical[own][i] - centre[i]);
    }
    gain = STEPS_IN_DEVIATION / (reduce<Sum>(deviation) / (TOKENS * PROBES));
    // With few bits, the gain seldom depends on the order of the sums.
    gain = bits_to_float(float_to_bits(gain) & 0xfff00000u);
  }

  DEVICE Vec128 features(const float (&logits)[OWN_COLUMNS]) const {
    Vec128 bytes = {};
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
      bytes[i / 4] |= u32(confine((logits[i] - centre[i]) * gain + 64.5f, 0, 127)) << i % 4 * 8;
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
  const u32 parts = ceil_div(side.length, DESCRIBED_TOKENS);
  const u32 batch_head = index / parts;
  const u32 batch = batch_head / side.heads, head = batch_head % side.heads;
  const u32 group = u32(p.sides[0].heads) / p.sides[1].heads;
  const float centring = is_k ? KEY_CENTRING : QUERY_CENTRING;
  const int start = index % parts * DESCRIBED_TOKENS;
  const i64 head_start = i64(batch_head) * side.length;
  const int* const list = side.list + i64(batch) * side.length;
  for (int i = start + thread_index(); i < lesser(start + DESCRIBED_TOKENS, side.length);
       i += PRODUCT_THREADS)
    side.order[head_start + i] = list[i];

  const Sequence sequence = sequence_of(g, batch);
  const int end = lesser(start + DESCRIBED_TOKENS, is_k ? sequence.end_key : sequence.sq);
  if (start >= end || sequence.sq == 0 || sequence.kept_keys == 0) return;
  const int own_start = is_k ? sequence.k_start : sequence.q_start;
  const int other_start = is_k ? sequence.q_start : sequence.k_start;
  const int own_count = is_k ? sequence.kept_keys : sequence.sq;
  const int other_count = is_k ? sequence.sq : sequence.kept_keys;
  const auto address_of = [&](int token) {
    return token_address(side.tokens, batch, head, token, own_start);
  };

  StagedRows<Config::DIM> probes;
  probes.load([&](u32 probe) {
    const int probe_head = is_k ? head * group + probe % group : head / group;
    const int token =
        other.list[i64(batch) * other.length + spread_sample<PROBES>(probe, other_count)];
    return token_address(other.tokens, batch, probe_head, token, other_start);
  }, p.dim);
  using Typical = HeldRows<Config, FeatureScale::TOKENS>;
  const Typical typical([&](int own) {
    return address_of(list[spread_sample<FeatureScale::TOKENS>(Typical::in_wave(own), own_count)]);
  }, p.dim);
  probes.publish();
  typename Typical::Products typical_logits;
  centred_logits(typical, typical_logits, centring);
  const FeatureScale scale(typical_logits);

  using Rows = HeldRows<Config>;
  UNROLL_BY(1) for (int first = start; first < end; first += Rows::IN_GROUP) {
    const Rows rows([&](int own) {
      return address_of(lesser(first + Rows::in_group(own), end - 1));
    }, p.dim);
    typename Rows::Products logits;
    centred_logits(rows, logits, centring);
    UNROLL for (int own = 0; own < Rows::OWN; ++own) {
      const int token = first + Rows::in_group(own);
      Vec128* const features = side.features + (head_start + token) * FEATURE_CHUNKS;
      if (token < end) features[own_quarter()] = scale.features(logits[own]);
    }
  }
}

}  // namespace sparge
