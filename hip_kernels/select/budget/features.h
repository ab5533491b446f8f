// A token's features: its logits against a few probe tokens, keys for a query and vice versa.
// Mirrors host_ref/budget/order.py.
#pragma once
#include "attention/pages.h"
#include "select/budget/stages.h"

namespace sparge {

constexpr int DESCRIBED_ROWS = 16;  // At once, in each wave

DEVICE bool is_finite(float x) { return fabs(x) <= -LOWEST_FLOAT; }

// Subtracts `centring` times their mean from a token's logits. That mean replaces the logit of a
// probe that is not finite. Returns whether the token has any finite logit.
DEVICE bool centre(float (&logits)[LANE_COLUMNS], float centring) {
  float sum = 0;
  UNROLL_FOR (float logit : logits) sum += logit;
  float mean = reduce_quarters<Sum>(sum) / PROBES;
  if (any_lane(!is_finite(mean))) {
    float count = sum = 0;
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i)
      if (is_finite(logits[i])) sum += logits[i], count += 1;
    mean = reduce_quarters<Sum>(sum) / reduce_quarters<Sum>(count);
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i)
      if (!is_finite(logits[i])) logits[i] = mean;
  }
  UNROLL_FOR (float& logit : logits) logit -= mean * centring;
  return is_finite(mean);
}

// Quantizes logits to features, by the mean and the deviation of a few sampled tokens' logits.
// Of those it leaves out any that is not finite.
class FeatureScale {
  static constexpr int STEPS_IN_DEVIATION = 12;

 public:
  template <int LANE_ROWS>
  DEVICE FeatureScale(float (&sample)[LANE_ROWS][LANE_COLUMNS], float centring)
      : centring_(centring) {
    bool counts[LANE_ROWS];
    float tokens = 0, deviation = 0;
    UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) tokens += counts[r] = centre(sample[r], centring);
    const float share = 1 / reduce<Sum, STRIP_ROWS, ROW_STRIDE>(tokens);
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i) {
      float sum = 0;
      UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) sum += counts[r] ? sample[r][i] : 0;
      mean_[i] = reduce<Sum, STRIP_ROWS, ROW_STRIDE>(sum) * share;
      UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r)
        deviation += counts[r] ? fabs(sample[r][i] - mean_[i]) : 0;
    }
    gain_ = STEPS_IN_DEVIATION * PROBES / (reduce<Sum>(deviation) * share);
    // Truncated to 3 mantissa bits, the gain seldom depends on the order of the sums.
    gain_ = bits_to_float(float_to_bits(gain_) & 0xfff00000u);
  }

  DEVICE Vec128 features(float (&logits)[LANE_COLUMNS]) const {
    const bool has_logits = centre(logits, centring_);
    Vec128 bytes;
    UNROLL_FOR (int word = 0; word < 4; ++word) {
      u32 x[4];  // Adding 2^23 rounds to a whole number, in the lowest byte.
      UNROLL_FOR (int j = 0; j < 4; ++j) {
        const float steps = (logits[4 * word + j] - mean_[4 * word + j]) * gain_;
        x[j] = float_to_bits(fclamp(steps, -FEATURE_ZERO, 127 - FEATURE_ZERO) +
                             (0x1p23f + FEATURE_ZERO));
      }
      const u32 low = byte_perm<0, 4, 0, 4>(x[0], x[1]), high = byte_perm<0, 4, 0, 4>(x[2], x[3]);
      bytes[word] = has_logits ? byte_perm<0, 1, 4, 5>(low, high) : FEATURE_ZERO * EACH_BYTE;
    }
    return bytes;
  }

 private:
  float centring_, mean_[LANE_COLUMNS], gain_;
};

// Writes the features of a run of free tokens, and the order at as many positions that are not
// free.
template <class Config>
DEVICE void describe_tokens(const OrderParams& p) {
  constexpr float QUERY_CENTRING = 1, KEY_CENTRING = 0.375f;
  const Run run(p, 0, p.described_tokens);
  const OrderSide &side = run.side, &other = p.sides[!run.is_k];
  const u32 batch = run.batch, head = run.batch_head - batch * side.heads;
  const int last_position = min(run.first + p.described_tokens, side.length - run.free);
  UNROLL_1_FOR (int i = run.first + thread_index(); i < last_position; i += MMA_THREADS) {
    const int position = i < run.fixed ? i : i + run.free;
    run.order()[position - run.fixed] = listed_token(side, batch, position);
  }
  if (run.count <= 0) return;

  const Sequence sequence = sequence_of(p.geometry, batch);
  const u32 group = u32(p.sides[0].heads) / p.sides[1].heads;
  const int side_start = run.is_k ? sequence.k_start : sequence.q_start;
  const int other_start = run.is_k ? sequence.q_start : sequence.k_start;
  const int other_count = run.is_k ? sequence.sq : sequence.kept_keys;
  using Tokens = HeadTokens<Config::PAGED>;
  const auto address_of = [&](int free_token) {
    const int token = listed_token(side, batch, run.fixed + free_token);
    return Tokens(p.geometry, side.tokens, batch, head, side_start, 0, run.is_k).address(token);
  };

  StagedRows<Config::DIM> probes;
  probes.load([&](u32 probe, int vec) {
    const int probe_head = run.is_k ? head * group + probe % group : head / group;
    const int token = listed_token(other, batch, stratified_sample<PROBES>(probe, other_count));
    const Tokens tokens(p.geometry, other.tokens, batch, probe_head, other_start, 0, !run.is_k);
    return load_vec(tokens.address(token), vec, p.dim);
  });
  using Rows = RegisterRows<Config, DESCRIBED_ROWS>;
  const Rows sample(p.dim, false, [&](int r) {
    return address_of(stratified_sample<Rows::IN_WAVE>(Rows::in_wave(r), run.free));
  });
  probes.publish();
  typename Rows::Scores logits;
  sample.multiply_with_staged(logits);
  const FeatureScale scale(logits, run.is_k ? KEY_CENTRING : QUERY_CENTRING);

  const int end = run.first + run.count;
  UNROLL_1_FOR (int first = run.first; first < end; first += Rows::IN_GROUP) {
    const Rows rows(p.dim, false,
                    [&](int r) { return address_of(min(first + Rows::in_group(r), end - 1)); });
    group_barrier();  // Or the loads of the probes would be hoisted, and spill.
    rows.multiply_with_staged(logits);
    UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
      const int token = first + Rows::in_group(r);
      const Vec128 features = scale.features(logits[r]);
      if (token < end) run.features(token)[lane_quarter()] = features;
    }
  }
}

}  // namespace sparge
