// Online softmax over tiles held in registers.
//
// A Layout says how a matrix instruction spreads a tile over threads:
//   ROWS                            the number of queries that a thread holds a part of
//   row_of(i)                       which of them register i belongs to
//   query(row)                      that query's index within the Q block
//   first_column() + column_of(i)   the column of register i; the second term is a constant
//   register_of(row, i)             in a WarpMma: the register with a row's column number i
//   CONTIGUOUS                      a thread's columns come in aligned groups of this many
//   reduce_row<Op>(x)               reduces x over the threads that share a query
#pragma once
#include "arch/wave.h"

namespace sparge {

// The maxima of this thread's columns. Two chains per row hide the latency of fmax.
template <class Layout, int N>
DEVICE void thread_row_max(const float (&scores)[N], float (&tile_max)[Layout::ROWS]) {
  float chains[Layout::ROWS][2];
  bool started[Layout::ROWS][2] = {};
  UNROLL_FOR (int i = 0; i < N; ++i) {
    const int row = Layout::row_of(i);
    float& chain = chains[row][i % 2];
    chain = started[row][i % 2] ? fmax(chain, scores[i]) : scores[i];
    started[row][i % 2] = true;
  }
  UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
    tile_max[row] = fmax(chains[row][0], chains[row][1]);
}

constexpr int USUAL_RESCALE_THRESHOLD = 8;

// P must stay below 2**LOG_LIMIT_FOR. 15 is float16's limit; bfloat16 leaves the rest for V.
template <Element ELEMENT>
constexpr int LOG_LIMIT_FOR = ELEMENT == Element::F16 ? 15 : 30;

// P = exp2((S - row_max) * scale_log2), with lazy rescaling: row_max is updated only when P would
// exceed 2**THRESHOLD. Most tiles then need no shuffle and no rescaling of the output. A query's
// result never depends on other queries.
//
// FP8 has no range to spare for that. There row_max is each tile's own maximum, even if that is
// lower, so that P does not round to zero in the tiles after an attention sink.
template <class Layout, bool FP8, int THRESHOLD = USUAL_RESCALE_THRESHOLD>
class OnlineSoftmax {
  static constexpr int ROWS = Layout::ROWS;
  static constexpr float MAX_DROP = 32;  // In base 2: how far an FP8 row_max may fall

 public:
  static constexpr float RESCALE_THRESHOLD = THRESHOLD;
  // Past this, row_max * scale_log2 rounds too coarsely, so row_max is subtracted before scaling.
  static constexpr float HUGE_EXPONENT = 4096;

  struct RowStats {
    float inverse_sum[ROWS];  // 0 for a query with no key
    float lse[ROWS];

    // Completes those of `finish_without_sums`.
    DEVICE void set_sum(int row, float sum) {
      lse[row] = fma(fast_log2(sum), LN_2, lse[row]);
      inverse_sum[row] = sum == 0 ? 0 : fast_reciprocal(sum);
    }
  };

  // `scale` must be positive. P is multiplied by 2**log_gain, which `finish` undoes.
  DEVICE explicit OnlineSoftmax(float scale, float log_gain = FP8 ? LOG_FP8_MAX : 0)
      : scale_log2_(scale * LOG2_E), log_gain_(log_gain) {
    reset();
  }

  // The first step for a tile. Then `exp` each score, and `rescale` the output before PV.
  template <int N>
  DEVICE void update_max(float (&scores)[N], float (&offset)[ROWS]) {
    float tile_max[ROWS];
    thread_row_max<Layout>(scores, tile_max);
    keep_max(offset);
    bool stale = false;
    UNROLL_FOR (int row = 0; row < ROWS; ++row) stale |= is_stale(tile_max[row], row);
    if (FP8 || any_lane(stale)) raise_max(tile_max, scores, offset);
  }

  // The same without its test, for any scores whose maxima the caller has.
  template <int N>
  DEVICE void raise_max(const float (&thread_max)[ROWS], float (&scores)[N],
                        float (&offset)[ROWS]) {
    max_changed_ = true;
    advance_max(thread_max);
    find_offsets(scores, offset);
  }

  // Replaces `update_max`, for a caller that checks by itself whether row_max is stale.
  DEVICE void keep_max(float (&offset)[ROWS]) {
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      offset[row] = row_max_[row] * scale_log2_ - log_gain_;
    max_changed_ = false;
  }

  // True before the first key, and for huge logits. row_max must then be updated for every tile.
  DEVICE bool is_max_huge(int row) const { return is_huge(row_max_[row] * scale_log2_); }

  DEVICE bool has_huge_max() const {
    bool any = false;
    UNROLL_FOR (int row = 0; row < ROWS; ++row) any |= is_max_huge(row);
    return any_lane(any);
  }

  DEVICE void exp(float& score, int row, const float (&offset)[ROWS]) {
    score = exp2_and_sum(exponent(score, offset[row]), row);
  }

  // The steps of `update_max` and `exp`, for a caller with its own maxima or exponents.
  DEVICE void advance_max(const float (&thread_max)[ROWS]) {
    UNROLL_FOR (int row = 0; row < ROWS; ++row) {
      const float lower_bound = FP8 ? floor_[row] : row_max_[row];
      const float tile_max = Layout::template reduce_row<FMax>(fmax(thread_max[row], lower_bound));
      const float row_max = FP8 || is_stale(tile_max, row) ? tile_max : row_max_[row];
      if (FP8) floor_[row] = fmax(lower_bound, tile_max - MAX_DROP * fast_reciprocal(scale_log2_));
      correction_[row] = fast_exp2((row_max_[row] - row_max) * scale_log2_);
      row_sum_[row] *= correction_[row];
      row_max_[row] = row_max;
    }
  }

  DEVICE float exponent(float score, float offset) const {
    return fma(score, scale_log2_, -offset);
  }

  DEVICE float exponent_in_row(float score, int row) const {
    return fma(score - row_max_[row], scale_log2_, log_gain_);
  }

  DEVICE float exp2_and_sum(float exponent, int row) {
    const float p = fast_exp2(exponent);
    row_sum_[row] += p;
    return p;
  }

  DEVICE void add_sum(float sum, int row) { row_sum_[row] += sum; }
  DEVICE const auto& sums() const { return row_sum_; }
  DEVICE bool must_rescale() const { return max_changed_; }
  DEVICE float correction(int row) const { return correction_[row]; }

  // out *= exp2((old row_max - row_max) * scale_log2)
  template <int N>
  DEVICE void rescale(float (&out)[N]) const {
    if (max_changed_)
      UNROLL_FOR (int i = 0; i < N; ++i) out[i] *= correction_[Layout::row_of(i)];
  }

  // Ends a Q block, and starts the next.
  DEVICE RowStats finish() {
    RowStats stats;
    UNROLL_FOR (int row = 0; row < ROWS; ++row) {
      const float sum = Layout::template reduce_row<Sum>(row_sum_[row]);
      stats.inverse_sum[row] = sum == 0 ? 0 : fast_reciprocal(sum);
      stats.lse[row] = (row_max_[row] * scale_log2_ + (fast_log2(sum) - log_gain_)) * LN_2;
    }
    reset();
    return stats;
  }

  // The same, for a caller that sums P by itself.
  DEVICE RowStats finish_without_sums() {
    RowStats stats;
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      stats.lse[row] = (row_max_[row] * scale_log2_ - log_gain_) * LN_2;
    reset();
    return stats;
  }

 private:
  DEVICE void reset() {
    UNROLL_FOR (int row = 0; row < ROWS; ++row) {
      // Finite, so that -inf - row_max is not NaN.
      row_max_[row] = floor_[row] = LOWEST_FLOAT;
      row_sum_[row] = 0;
    }
  }

  DEVICE static bool is_huge(float offset) { return fabs(offset) > HUGE_EXPONENT; }

  DEVICE bool is_stale(float tile_max, int row) const {
    const float offset = row_max_[row] * scale_log2_;
    return fma(tile_max, scale_log2_, -offset) > RESCALE_THRESHOLD || is_huge(offset);
  }

  template <int N>
  DEVICE void find_offsets(float (&scores)[N], float (&offset)[ROWS]) const {
    float shift[ROWS];
    bool any_huge = false;
    UNROLL_FOR (int row = 0; row < ROWS; ++row) {
      const float row_max = row_max_[row];
      const bool huge = is_huge(row_max * scale_log2_);
      offset[row] = (huge ? 0 : row_max * scale_log2_) - log_gain_;
      shift[row] = huge ? row_max : 0;
      any_huge |= huge;
    }
    if (any_lane(any_huge))
      UNROLL_FOR (int i = 0; i < N; ++i) scores[i] -= shift[Layout::row_of(i)];
  }

  const float scale_log2_, log_gain_;
  float floor_[ROWS];                                       // For FP8: the lower bound of row_max
  float row_max_[ROWS], row_sum_[ROWS], correction_[ROWS];  // row_sum_ is per thread.
  bool max_changed_;
};

}  // namespace sparge
