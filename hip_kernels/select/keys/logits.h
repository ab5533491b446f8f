// A workgroup's loop over spans of keys, which multiplies them with a few rows in registers.
#pragma once
#include "select/keys/pipeline.h"
#include "select/keys/segment.h"

namespace sparge {

// logit in base 2 = score * to_logit(p), for the scores of `for_each_span`.
DEVICE float to_logit(const KeyParams& p) {
  return fmax((p.softcap > 0 ? p.softcap : fabs(p.scale)) * LOG2_E, 0x1p-126f);
}

// What else a loop needs of each span. Its `copy` numbers its COPIES from `first` on.
struct NoExtras {
  static constexpr int COPIES = 0;
  struct Stage {};

  template <class Copier>
  DEVICE void copy(int, Stage&, Copier&, int) const {}
};

// Calls `finish(span, scores, extras)`, for the keys `key_of(span * SPAN + i)`. `row_address(r)`
// gives the lane's rows.
template <class Config, int LANE_ROWS, class RowAddress, class KeyOf, class Finish, class Extras>
DEVICE void for_each_span(const KeyParams& p, const QBlock& head, SpanRange spans,
                          RowAddress row_address, KeyOf key_of, Finish finish,
                          const Extras& extras) {
  struct Stage : Extras::Stage {
    SharedTile<Config::DIM> keys;
  };
  using Copies = TileCopies<Config, MMA_THREADS, Config::DIM>;
  using Loop = Pipeline<Stage, Copies::COUNT + Extras::COPIES>;
  if (spans.first >= spans.end) return;
  const Geometry& g = p.geometry;
  const Sequence sequence = sequence_of(g, head.batch);
  const Copies keys(g, p.k, head, p.dim);
  const auto copy = [&](int span, Stage& stage, typename Loop::Copier& copier) {
    keys.copy(
        copier, stage.keys, [&](int i) { return key_of(span * SPAN + i); },
        [&](int, int key) { return key < sequence.end_key; });
    extras.copy(span, stage, copier, Copies::COUNT);
  };
  Loop loop(spans.first, spans.end, copy);
  // The rows take the scale's sign, so that a higher score is a higher logit.
  const RegisterRows<Config, LANE_ROWS * STRIP_ROWS> rows(p.dim, p.scale < 0, row_address);
  loop.run(
      copy, [](int, Stage&) {},
      [&](int span, Stage& stage) {
        float scores[LANE_ROWS][RUN];
        rows.multiply(stage.keys, scores);
        if (p.softcap > 0) {
          const float to_cap = fabs(p.scale) * fast_reciprocal(p.softcap);
          UNROLL_FOR (float (&row)[RUN] : scores)
            UNROLL_FOR (float& x : row) x = fast_tanh(x * to_cap);
        }
        finish(span, scores, stage);
      });
}

// Sets a score to minus infinity where its bit in `seen(row)` is 0.
template <int ROWS, class Seen>
DEVICE void mask_runs(float (&scores)[ROWS][RUN], Seen seen) {
  u32 by_all = WHOLE_RUN;
  UNROLL_FOR (int r = 0; r < ROWS; ++r) by_all &= seen(r);
  if (!any_lane(by_all != WHOLE_RUN)) return;
  UNROLL_FOR (int r = 0; r < ROWS; ++r)
    UNROLL_FOR (int i = 0; i < RUN; ++i)
      scores[r][i] = seen(r) >> i & 1 ? scores[r][i] : minus_infinity();
}

// The online softmax of one row, which four lanes share.
struct OnlineSoftmax {
  float row_max = LOWEST_FLOAT;

  // To `headroom` above the highest logit. Returns the factor for all that was summed before.
  DEVICE float raise(const float (&scores)[RUN], float to_logit, float headroom = 0) {
    float highest = scores[0];
    UNROLL_FOR (int i = 1; i < RUN; ++i) highest = fmax(highest, scores[i]);
    const float before = row_max;
    row_max = fmax(row_max, reduce_quarters<FMax>(highest) * to_logit + headroom);
    return fast_exp2(before - row_max);
  }

  DEVICE float p(float score, float to_logit) const {
    return fast_exp2(fma(score, to_logit, -row_max));
  }
};

}  // namespace sparge
