// Within: the levels at which the error is measured, and the choice between them.
// Mirrors host_ref/keys/estimate.py.
#pragma once
#include "select/keys/sample.h"
#include "select/keys/values.h"

namespace sparge {

// The keys at a level, which may be fractional.
DEVICE float keys_at(const SegmentCurve& curve, float level) {
  constexpr float FIRST_LOG_ODDS = -7, LOG_ODDS_STEP = 1.6f;
  const float share = 1 / (1 + fast_exp2(-FIRST_LOG_ODDS - LOG_ODDS_STEP * level));
  return curve.least_keys() + share * (curve.visible - curve.least_keys());
}

// A segment has a workgroup for its levels, one for V, and the others for its pairs.
constexpr int SURVEY_GROUPS = 6;

template <class Config>
DEVICE void survey_segment(const KeyParams& p) {
  constexpr int IN_GROUP = PAIRS / (SURVEY_GROUPS - 2);
  const u32 index = group_index() / SURVEY_GROUPS, task = group_index() % SURVEY_GROUPS;
  const u32 i = thread_index();
  const Segment segment = Segment::at(p, index);
  Survey& survey = p.surveys[index];
  if (task == 0) {
    const SegmentCurve curve(p, index);
    if (i < LEVELS) survey.scales[i] = curve.scale_for(keys_at(curve, i));
  } else if (task == 1) {
    const float* const magnitudes = column_magnitudes<Config>(p, segment.first);
    const float margin = margin_for_large_values(p, segment.first);
    if (i == 0) survey.allowed_error = float(p.goal) / margin;
    if (i < COLUMN_GROUPS)
      survey.columns[i] = draw_by_magnitude(magnitudes, p.v_dim / VEC_ELEMENTS, i);
  } else if (row_group() < IN_GROUP) {
    const u32 pair = opaque(index * PAIRS + (task - 2) * IN_GROUP + row_group());
    const SampledPair drawn = sample_pair<Config>(p, segment, pair % PAIRS);
    if (i % ROW_LANES == 0) p.pairs[pair] = drawn;
  }
}

// The error at each level, and then the sum of |exact output|.
struct LevelErrors {
  float items[LEVELS + 1];

  DEVICE LevelErrors operator+(LevelErrors x) const {
    UNROLL_FOR (int i = 0; i <= LEVELS; ++i) x.items[i] += items[i];
    return x;
  }
};

constexpr int ERROR_THREADS = 128, PAIR_ERRORS_BYTES = 28;
static_assert(sizeof(LevelErrors) == PAIR_ERRORS_BYTES);

// Eight adjacent threads take a pair, with one column each.
DEVICE void write_pair_errors(const KeyParams& p) {
  const i64 pair_index = (i64(group_index()) * ERROR_THREADS + thread_index()) / VEC_ELEMENTS;
  const int segment = pair_index / PAIRS;
  const SampledPair pair = p.pairs[pair_index];
  const float score_sum = p.summaries[Segment::at(p, segment).start + pair.q_block].score_sum;
  const float column_weight = p.surveys[segment].columns[pair_index % PAIRS / VEC_ELEMENTS].weight;
  const int column = thread_index() % VEC_ELEMENTS;
  const PairSums* const splits = p.pair_sums + pair_index * p.estimate_splits;
  float row_max[2] = {LOWEST_FLOAT, LOWEST_FLOAT}, sums[PRODUCTS][2] = {};
  UNROLL_4_FOR (int split = 0; split < p.estimate_splits; ++split)
    UNROLL_FOR (int r = 0; r < 2; ++r) {
      const float own = splits[split].row_max[r], highest = fmax(row_max[r], own);
      const float before = fast_exp2(row_max[r] - highest), now = fast_exp2(own - highest);
      UNROLL_FOR (int product = 0; product < PRODUCTS; ++product) {
        const float x = splits[split].products[product][r][column];
        float& sum = sums[product][r];
        sum = product <= EXACT ? sum * before + x * now : sum + x;
      }
      row_max[r] = highest;
    }

  const int ones = column_of_ones(pair_index);
  const auto sum_of_row = [&](int product, int r) {
    return bits_to_float(shuffle(float_to_bits(sums[product][r]), lane_index() - column + ones));
  };
  const auto output = [&](int product, int r) {
    const float row_sum = sum_of_row(product, r);
    return row_sum == 0 ? 0 : sums[product][r] / row_sum;
  };
  const float exact[2] = {output(EXACT, 0), output(EXACT, 1)};
  const float scale = RESIDUAL_SHARE * fast_reciprocal(score_sum);
  LevelErrors errors = {};
  errors.items[LEVELS] = fabs(exact[0]) * pair.weights[0] + fabs(exact[1]) * pair.weights[1];
  UNROLL_FOR (int level = 0; level < LEVELS; ++level) {
    const float out_factor = 1 - scale * sum_of_row(RESIDUALS + level / 2, level % 2);
    const float residual = scale * sums[RESIDUALS + level / 2][level % 2];
    UNROLL_FOR (int r = 0; r < 2; ++r)
      errors.items[level] +=
          fabs(output(level, r) * out_factor + residual - exact[r]) * pair.weights[r];
  }
  UNROLL_FOR (float& x : errors.items) x = column == ones ? 0 : x * column_weight;
  errors = reduce<Sum, VEC_ELEMENTS>(errors);
  if (column == 0) p.pair_errors[pair_index] = errors;
}

// The relative error at each level, plus a margin for the sample's own. One wave calls this.
template <class Config>
DEVICE LevelErrors relative_errors(const LevelErrors* of_pairs) {
  constexpr float STANDARD_ERRORS = Config::POSITIONAL ? 2 : 1.25f;
  LevelErrors own[PAIRS / WAVE], sums = {}, squares = {};
  UNROLL_FOR (int i = 0; i < PAIRS / WAVE; ++i)
    sums = sums + (own[i] = of_pairs[i * WAVE + lane_index()]);
  sums = reduce<Sum>(sums);
  const float inverse_size = 1 / fmax(sums.items[LEVELS], 0x1p-120f);
  UNROLL_FOR (int level = 0; level < LEVELS; ++level) {
    sums.items[level] *= inverse_size;
    UNROLL_FOR (const LevelErrors& x : own) {
      const float deviation = x.items[level] * inverse_size - sums.items[level] / PAIRS;
      squares.items[level] += deviation * deviation;
    }
  }
  squares = reduce<Sum>(squares);
  UNROLL_FOR (int level = 0; level < LEVELS; ++level)
    sums.items[level] += STANDARD_ERRORS * sqrt(squares.items[level]);
  return sums;
}

// The fractional level from which on the error is allowed. The outer steps are extrapolated.
DEVICE float level_for(const LevelErrors& errors, float allowed) {
  constexpr float STEEPEST = 8;  // The most by which the error is taken to fall in one step
  float falls[LEVELS - 1];
  UNROLL_FOR (int i = 0; i < LEVELS - 1; ++i)
    falls[i] = fast_log2(fclamp(errors.items[i] / errors.items[i + 1], 1, STEEPEST));
  float level = fmax(fast_log2(errors.items[0] / allowed) / falls[0], -1);
  const auto at_most = [](float x, float most) { return x < most ? x : most; };  // Also for a NaN
  UNROLL_FOR (int i = 0; i < LEVELS; ++i) {
    const float fall = falls[min(i, LEVELS - 2)];
    float steps = fast_log2(errors.items[i] / allowed) / fall;
    if (i < LEVELS - 1) {
      const float bend = fclamp(falls[max(i, 1)] - falls[max(i, 1) - 1], 0, fall);
      steps = at_most(steps, 1);
      steps = at_most(steps + steps * (1 - steps) * bend / (2 * fall), 1);
    }
    if (!(errors.items[i] <= allowed)) level = i + at_most(steps, infinity());
  }
  return level;
}

template <class Config>
DEVICE void meet_error(const KeyParams& p) {
  constexpr float DENSE_FROM = 0.92f;
  constexpr int FEW_QUERIES = 512;
  SHARED float level;
  const int index = group_index();
  if (thread_index() < WAVE)
    level = level_for(relative_errors<Config>(p.pair_errors + i64(index) * PAIRS),
                      p.surveys[index].allowed_error);
  const SegmentCurve curve(p, index);  // It has a barrier.
  const float keys = keys_at(curve, level);
  const bool is_short = sequence_of(p.geometry, curve.segment.first.batch).sq <= FEW_QUERIES;
  curve.write_draws(p, is_short || keys > DENSE_FROM * curve.visible ? curve.visible : keys);
}

}  // namespace sparge
