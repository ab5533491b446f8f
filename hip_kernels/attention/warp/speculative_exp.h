// P for a lane with one query, with no search for row maxima.
//
// It speculates that row_max needs no update, and checks that on the sum of each slice of N scores,
// before the slice's product with V. Only a query whose own sum is too large gets a new row_max, so
// none depends on another.
#pragma once
#include "attention/softmax.h"

namespace sparge {

// If the sum of 8 values of P reaches 2**LOG_LIMIT_FOR, one of them exceeds this rescale threshold.
constexpr int SPECULATIVE_THRESHOLD = USUAL_RESCALE_THRESHOLD - 4;

template <Element ELEMENT, int N>
class SpeculativeSlice {
 public:
  template <class Softmax>
  DEVICE float exp(const Softmax& softmax, const float* scores, int i) {
    const float p = fast_exp2(softmax.exponent(scores[i], offset_));
    sum_ = i ? sum_ + p : p;
    return p;
  }

  // If the speculation failed, this calls `redo(p)` with the right P. The output must then be
  // rescaled.
  template <class Softmax, class Redo>
  DEVICE void commit(Softmax& softmax, const float* scores, Redo redo) {
    static_assert(N <= 8);
    const bool has_failed = !(sum_ < 1 << LOG_LIMIT_FOR<ELEMENT>);
    if (any_lane(has_failed)) {
      float p[N], highest[1] = {minus_infinity()}, offset[1];
      UNROLL_FOR (int i = 0; i < N; ++i) highest[0] = fmax(highest[0], p[i] = scores[i]);
      highest[0] = has_failed ? highest[0] : minus_infinity();
      softmax.raise_max(highest, p, offset);
      offset_ = offset[0];
      UNROLL_FOR (int i = 0; i < N; ++i) p[i] = exp(softmax, p, i);
      if (softmax.is_max_huge(0)) offset_ = minus_infinity();
      redo(p);
    }
    softmax.add_sum(sum_, 0);
  }

 private:
  float sum_;
  // -inf makes the next speculation fail: before the first key, and while row_max is huge.
  float offset_ = minus_infinity();
};

}  // namespace sparge
