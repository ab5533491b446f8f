// A softmax that usually skips the search for row maxima, which is a fifth of its instructions.
//
// It speculates that row_max needs no update, and checks that on the row sums of P. On failure the
// warp redoes the tile, and stops speculating for this Q block. row_max changes by the same rule
// either way, so speculation changes no bit of the result.
#pragma once
#include "arch/mma/wgmma.h"
#include "attention/softmax.h"

namespace sparge {

// A higher threshold fails less often, so this takes the highest.
template <Element ELEMENT, int THRESHOLD = LOG_LIMIT_FOR<ELEMENT>>
struct SpeculativeSoftmax : OnlineSoftmax<AccumulatorLayout, false, THRESHOLD> {
  using Base = OnlineSoftmax<AccumulatorLayout, false, THRESHOLD>;
  bool speculates = false, mispredicted = false;

  DEVICE explicit SpeculativeSoftmax(float scale) : Base(scale) {}

  DEVICE auto finish() {
    speculates = mispredicted = false;
    return Base::finish();
  }
};

// P = exp2(S - row_max) for one tile: `compute` it in any number of steps, and then `commit`.
template <class Softmax, int N>
class SpeculativeExp {
  using Layout = AccumulatorLayout;

 public:
  DEVICE SpeculativeExp(Softmax& softmax, float (&scores)[N])
      : softmax_(softmax), scores_(scores), is_speculative_(softmax.speculates) {
    if (is_speculative_) {
      softmax.keep_max(offset_);
    } else {
      softmax.update_max(scores, offset_);
      softmax.speculates = !softmax.mispredicted && !softmax.has_huge_max();
    }
  }

  template <int FIRST, int END>
  DEVICE void compute() {
    UNROLL_FOR (int i = FIRST; i < END; ++i) {
      const int row = Layout::row_of(i);
      p_[i] = fast_exp2(softmax_.exponent(scores_[i], offset_[row]));
      sums[row] = Layout::column_of(i) ? sums[row] + p_[i] : p_[i];
    }
  }

  // Calls `pack_p(p)`, and once more with the right P if the speculation failed.
  template <class PackP>
  DEVICE void commit(PackP pack_p) {
    constexpr float MAX_SUM = 0.99f * (1 << int(Softmax::RESCALE_THRESHOLD));  // Less exp2's error
    pack_p(p_);
    if (any_lane(fmax(sums[0], sums[1]) > MAX_SUM) && is_speculative_) {
      softmax_.speculates = false, softmax_.mispredicted = true;
      softmax_.update_max(scores_, offset_);
      compute<0, N>();
      pack_p(p_);
    }
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) softmax_.add_sum(sums[row], row);
  }

  float sums[Layout::ROWS];

 private:
  Softmax& softmax_;
  float (&scores_)[N];
  const bool is_speculative_;
  float offset_[Layout::ROWS], p_[N];
};

}  // namespace sparge
