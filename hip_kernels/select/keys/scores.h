// Scores each key for each Q block, by its probes' attention. Mirrors host_ref/keys/scores.py.
#pragma once
#include "select/keys/logits.h"

namespace sparge {

constexpr int LSE_STRIDE = 16, MAX_LSE_SPLITS = 8;
constexpr int SCORE_OF_LSE = 128;

DEVICE float to_probe_logit(const KeyParams& p) {
  constexpr float INVERSE_TEMPERATURE = 0.9f;
  return fmax(to_logit(p) * INVERSE_TEMPERATURE, 0x1p-126f);
}

// A lane holds all probes of its Q blocks.
template <class Config>
struct Probes {
  static constexpr int LANE_ROWS = Config::DIM <= 128 ? 4 : 2, IN_BLOCK = Config::PROBES;
  static constexpr int LANE_BLOCKS = LANE_ROWS / IN_BLOCK;
  using Part = SegmentPart<MMA_WAVES * STRIP_ROWS * LANE_BLOCKS>;
  using Scores = float[LANE_ROWS][RUN];
  Part part;

  DEVICE static int in_part(int r) {
    return (thread_index() / WAVE * LANE_BLOCKS + r / IN_BLOCK) * STRIP_ROWS + lane_row();
  }
  DEVICE bool exists(int r) const { return in_part(r) < part.size; }
  DEVICE int q_block(int r) const { return part.start + min(in_part(r), part.size - 1); }
  DEVICE i64 index(int r) const { return i64(q_block(r)) * IN_BLOCK + r % IN_BLOCK; }

  template <class KeyOf, class Finish>
  DEVICE void multiply(const KeyParams& p, SpanRange spans, KeyOf key_of, Finish finish) const {
    const auto address = [&](int r) { return p.probes + index(r) * Config::DIM; };
    for_each_span<Config, LANE_ROWS>(p, part.first, spans, address, key_of, finish, NoExtras{});
  }
};

DEVICE int sampled_key(int sample) { return sample * LSE_STRIDE + int(hash(0, sample) >> 28); }

// A bit for each sample of a run whose key is one of these.
DEVICE u32 samples_among(const KeptTokens& keys, int run) {
  const int first = run * RUN * LSE_STRIDE, end = first + RUN * LSE_STRIDE;
  if (first >= keys.end || end <= keys.first) return 0;
  if (first >= keys.first && end <= keys.end && !keys.bits) return WHOLE_RUN;
  u32 bits = 0;
  UNROLL_1_FOR (int i = 0; i < RUN; ++i) bits |= keys.has(sampled_key(run * RUN + i)) << i;
  return bits;
}

DEVICE u32 samples_in_empty_blocks(const Geometry& g, const BlockInfo& info, int run) {
  constexpr int IN_SPAN = SPAN / LSE_STRIDE, SPANS = RUN / IN_SPAN;
  u32 bits = 0;
  UNROLL_FOR (int i = 0; i < SPANS; ++i)
    if (info.entry(g, run * SPANS + i) == EMPTY_BLOCK) bits |= ((1 << IN_SPAN) - 1) << i * IN_SPAN;
  return bits;
}

// Each probe's LSE over one in LSE_STRIDE of its Q block's visible keys, for one split of them.
template <class Config>
DEVICE void sample_probe_lses(const KeyParams& p) {
  using P = Probes<Config>;
  const Geometry& g = p.geometry;
  const P probes = {P::Part::of_group(p, p.lse_splits)};
  if (probes.part.size <= 0) return;
  const BlockInfo info = probes.part.template info<Config>(g);
  constexpr int RANGES = Config::POSITIONAL ? P::LANE_BLOCKS : 1;
  BlockInfo own[RANGES] = {info};
  if constexpr (Config::POSITIONAL)
    UNROLL_FOR (int i = 0; i < RANGES; ++i)
      own[i] = info_of<Config>(g, probes.part.q_block(P::in_part(i * P::IN_BLOCK)));

  OnlineSoftmax softmax[P::LANE_ROWS];
  float sums[P::LANE_ROWS] = {};
  const float scale = to_probe_logit(p);
  const auto add = [&](int span, typename P::Scores& scores, const NoExtras::Stage&) {
    u32 seen[RANGES];
    UNROLL_FOR (int i = 0; i < RANGES; ++i) {
      seen[i] = samples_among(own[i].visible, lane_run(span));
      if constexpr (Config::TOKEN_MASK)
        seen[i] &= ~samples_in_empty_blocks(g, own[i], lane_run(span));
    }
    mask_runs(scores, [&](int r) { return seen[r / P::IN_BLOCK % RANGES]; });
    UNROLL_FOR (int r = 0; r < P::LANE_ROWS; ++r) {
      sums[r] *= softmax[r].raise(scores[r], scale);
      UNROLL_FOR (float x : scores[r])
        sums[r] += fmax(softmax[r].p(x, scale), 0);  // Leaves out a NaN.
    }
  };
  const SpanRange spans = {info.first_block / LSE_STRIDE, ceil_div(info.end_block, LSE_STRIDE)};
  probes.multiply(
      p, spans.split(probes.part.split, p.lse_splits), [](int i) { return sampled_key(i); }, add);
  UNROLL_FOR (int r = 0; r < P::LANE_ROWS; ++r) {
    const float lse = softmax[r].row_max + fast_log2(reduce_quarters<Sum>(sums[r]));
    if (probes.exists(r)) p.probe_lses[probes.index(r) * p.lse_splits + probes.part.split] = lse;
  }
}

// The four lanes of a row share the splits. The LSE is 0 if no key was sampled.
DEVICE float combine_lses(const float* of_splits, int splits) {
  static_assert(MAX_LSE_SPLITS == 2 * 4);
  float lses[2];
  UNROLL_FOR (int i = 0; i < 2; ++i)
    lses[i] =
        4 * i + lane_quarter() < splits ? of_splits[4 * i + lane_quarter()] : minus_infinity();
  const float highest = reduce_quarters<FMax>(fmax(fmax(lses[0], lses[1]), LOWEST_FLOAT));
  const float sum =
      reduce_quarters<Sum>(fast_exp2(lses[0] - highest) + fast_exp2(lses[1] - highest));
  return sum > 0 ? highest + fast_log2(sum) : 0;
}

// score = SCORE_OF_LSE + 4 * max(logit - lse over the probes), rounded and clamped
template <class Config>
DEVICE void score_keys_for_probes(const KeyParams& p) {
  constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves an integer in the lowest bits.
  using P = Probes<Config>;
  const Geometry& g = p.geometry;
  const P probes = {P::Part::of_group(p, p.score_splits)};
  if (probes.part.size <= 0) return;
  const BlockInfo info = probes.part.template info<Config>(g);
  const float to_steps = to_probe_logit(p) * STEPS_IN_OCTAVE;
  float offsets[P::LANE_ROWS];
  UNROLL_FOR (int r = 0; r < P::LANE_ROWS; ++r) {
    const float lse = combine_lses(p.probe_lses + probes.index(r) * p.lse_splits, p.lse_splits);
    offsets[r] = fma(lse, -STEPS_IN_OCTAVE, ROUNDER + SCORE_OF_LSE);
  }
  const auto store = [&](int span, typename P::Scores& logits, const NoExtras::Stage&) {
    UNROLL_FOR (int first = 0; first < P::LANE_ROWS; first += P::IN_BLOCK) {
      u32 bits[RUN];
      UNROLL_FOR (int i = 0; i < RUN; ++i) {
        float score = ROUNDER;
        UNROLL_FOR (int r = first; r < first + P::IN_BLOCK; ++r)
          score = fmax(score, fma(logits[r][i], to_steps, offsets[r]));
        bits[i] = min(float_to_bits(score), float_to_bits(ROUNDER + MAX_SCORE));
      }
      Vec128 bytes;
      UNROLL_FOR (int i = 0; i < RUN; i += 4)
        bytes[i / 4] = byte_perm<0, 1, 4, 5>(byte_perm<0, 4, 0, 0>(bits[i], bits[i + 1]),
                                             byte_perm<0, 4, 0, 0>(bits[i + 2], bits[i + 3]));
      u8* const scores = p.scores + probes.q_block(first) * score_pitch(g);
      if (probes.exists(first)) reinterpret_cast<Vec128*>(scores)[lane_run(span)] = bytes;
    }
  };
  const SpanRange spans = {info.first_block, info.end_block};
  probes.multiply(
      p, spans.split(probes.part.split, p.score_splits), [](int key) { return key; }, store);
}

}  // namespace sparge
