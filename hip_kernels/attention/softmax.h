// Online softmax over tiles held in registers.
//
// A Layout says how an architecture spreads a tile over threads:
//   ROWS                       the queries that a thread has a share of
//   row_of(i)                  which of them register i belongs to
//   query(row)                 that query's index within the Q block
//   first_column() + column_of(i)   the column of register i; the second part is a constant
//   NEIGHBOURS                 how many of a thread's columns lie side by side
//   across_row<Op>(x)          combines x over the threads that share a query
#pragma once
#include "arch/wave.h"

namespace sparge {

// Two chains for each row hide the latency of the comparison.
template <class Layout, int N>
DEVICE void find_own_maxima(const float (&scores)[N], float (&top)[Layout::ROWS]) {
  float chains[Layout::ROWS][2];
  bool started[Layout::ROWS][2] = {};
  UNROLL for (int i = 0; i < N; ++i) {
    const int row = Layout::row_of(i);
    float& chain = chains[row][i % 2];
    chain = started[row][i % 2] ? max_number(chain, scores[i]) : scores[i];
    started[row][i % 2] = true;
  }
  UNROLL for (int row = 0; row < Layout::ROWS; ++row)
    top[row] = max_number(chains[row][0], chains[row][1]);
}

// Weights are taken relative to a reference score, which follows a query's maximum only when that
// has grown by much. Most tiles then need no exchange between lanes and no rescaling of the output.
// A query's bits never depend on its neighbours.
//
// FP8 has no range to spare for that. There the reference is each tile's own maximum, also where it
// falls, so that the tiles after an attention sink do not round to zero.
template <class Layout, bool FP8, int ROOM = 8>
class OnlineSoftmax {
  static constexpr int ROWS = Layout::ROWS;
  static constexpr float DEEPEST_FALL = 32;  // In base 2. The output grows by as much.

 public:
  static constexpr float HEADROOM = ROOM;  // Weights stay below 2**HEADROOM.
  // Past this, rounding the scaled reference would shift the weights, so it is subtracted first.
  static constexpr float HUGE_EXPONENT = 4096;

  struct Totals {
    float inverse_sum[ROWS];  // 0 for a query with no key
    float lse[ROWS];
  };

  // `scale` must be positive. Weights are raised by 2**log_gain, which `finish` undoes.
  DEVICE explicit OnlineSoftmax(float scale, float log_gain = FP8 ? LOG_FP8_MAX : 0)
      : to_exponent_(scale * LOG2_E), log_gain_(log_gain) { reset(); }

  // Then `weigh` each score, and `rescale` before adding the weights' product to the output.
  template <int N>
  DEVICE void follow_maxima(float (&scores)[N], float (&offset)[ROWS]) {
    float top[ROWS];
    find_own_maxima<Layout>(scores, top);
    keep_references(offset);
    bool stale = false;
    UNROLL for (int row = 0; row < ROWS; ++row) stale |= is_stale(top[row], row);
    moved_ = FP8 || any_lane(stale);
    if (moved_) {
      move_references(top);
      find_offsets(scores, offset);
    }
  }

  // In its place, for a caller that finds out by itself if the references must move.
  DEVICE void keep_references(float (&offset)[ROWS]) {
    UNROLL for (int row = 0; row < ROWS; ++row)
      offset[row] = reference_[row] * to_exponent_ - log_gain_;
    moved_ = false;
  }

  // Whether they must follow each tile's maxima: before the first key, and where logits are huge.
  DEVICE bool has_huge_references() const {
    bool any = false;
    UNROLL for (int row = 0; row < ROWS; ++row) any |= is_huge(reference_[row] * to_exponent_);
    return any_lane(any);
  }

  DEVICE void weigh(float& score, int row, const float (&offset)[ROWS]) {
    score = add_weight(exponent(score, offset[row]), row);
  }

  // The steps of those two, for a caller that has a shorter way to maxima and exponents.
  DEVICE void move_references(const float (&own_top)[ROWS]) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float least = FP8 ? floor_[row] : reference_[row];
      const float top = Layout::template across_row<Top>(max_number(own_top[row], least));
      const float reference = FP8 || is_stale(top, row) ? top : reference_[row];
      if (FP8) floor_[row] = max_number(least, top - DEEPEST_FALL * fast_reciprocal(to_exponent_));
      correction_[row] = fast_exp2((reference_[row] - reference) * to_exponent_);
      sum_[row] *= correction_[row];
      reference_[row] = reference;
    }
  }

  DEVICE float exponent(float score, float offset) const {
    return fused_multiply_add(score, to_exponent_, -offset);
  }

  DEVICE float exponent_in_row(float score, int row) const {
    return fused_multiply_add(score - reference_[row], to_exponent_, log_gain_);
  }

  DEVICE float add_weight(float exponent, int row) {
    const float weight = fast_exp2(exponent);
    sum_[row] += weight;
    return weight;
  }

  DEVICE void add_sum(float of_weights, int row) { sum_[row] += of_weights; }
  DEVICE const auto& sums() const { return sum_; }
  DEVICE bool must_rescale() const { return moved_; }
  DEVICE float correction(int row) const { return correction_[row]; }

  // Brings the output of earlier tiles to the latest references.
  template <int N>
  DEVICE void rescale(float (&out)[N]) const {
    if (moved_) {
      UNROLL for (int i = 0; i < N; ++i) out[i] *= correction_[Layout::row_of(i)];
    }
  }

  // Ends a Q block, and starts the next.
  DEVICE Totals finish() {
    Totals totals;
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float sum = Layout::template across_row<Sum>(sum_[row]);
      totals.inverse_sum[row] = sum == 0 ? 0 : fast_reciprocal(sum);
      totals.lse[row] = (reference_[row] * to_exponent_ + (fast_log2(sum) - log_gain_)) * LN_2;
    }
    reset();
    return totals;
  }

 private:
  DEVICE void reset() {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      // Finite, so that a masked score minus it is no NaN.
      reference_[row] = floor_[row] = LOWEST_FLOAT;
      sum_[row] = 0;
    }
  }

  DEVICE static bool is_huge(float offset) { return magnitude(offset) > HUGE_EXPONENT; }

  DEVICE bool is_stale(float top, int row) const {
    const float offset = reference_[row] * to_exponent_;
    return fused_multiply_add(top, to_exponent_, -offset) > HEADROOM || is_huge(offset);
  }

  template <int N>
  DEVICE void find_offsets(float (&scores)[N], float (&offset)[ROWS]) const {
    float shift[ROWS];
    bool any_huge = false;
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float reference = reference_[row];
      const bool huge = is_huge(reference * to_exponent_);
      offset[row] = (huge ? 0 : reference * to_exponent_) - log_gain_;
      shift[row] = huge ? reference : 0;
      any_huge |= huge;
    }
    if (any_lane(any_huge)) {
      UNROLL for (int i = 0; i < N; ++i) scores[i] -= shift[Layout::row_of(i)];
    }
  }

  const float to_exponent_, log_gain_;
  float floor_[ROWS];  // For FP8: how far the reference may fall
  float reference_[ROWS], sum_[ROWS], correction_[ROWS];  // A sum covers this thread's columns.
  bool moved_;
};

}  // namespace sparge
