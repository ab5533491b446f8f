// A softmax that seldom looks for maxima, which would be a fifth of its instructions.
//
// It guesses that the references still hold, and the sums of the weights show if they did. After a
// wrong guess the warp weighs that tile again, and follows the maxima for the rest of the row.
// Either way a reference moves by the same rule, so guessing changes no bit.
#pragma once
#include "attention/softmax.h"
#include "arch/mma/wgmma.h"

namespace sparge {

// The more headroom, the fewer wrong guesses. float16 has no more, and bfloat16 leaves V the rest.
template <Element ELEMENT>
using RoomySoftmax = OnlineSoftmax<AccumulatorLayout, false, ELEMENT == Element::F16 ? 15 : 30>;

template <Element ELEMENT>
struct GuessingSoftmax : RoomySoftmax<ELEMENT> {
  using Base = RoomySoftmax<ELEMENT>;
  bool guesses = false, guessed_wrong = false;

  DEVICE explicit GuessingSoftmax(float scale) : Base(scale) {}

  DEVICE auto finish() {
    guesses = guessed_wrong = false;
    return Base::finish();
  }
};

// Those of one tile: `find` them all, in any number of steps, and then `hand_over`.
template <class Softmax, int N>
class GuessedWeights {
  using Layout = AccumulatorLayout;

 public:
  DEVICE GuessedWeights(Softmax& softmax, float (&scores)[N])
      : softmax_(softmax), scores_(scores), is_guess_(softmax.guesses) {
    if (is_guess_) {
      softmax.keep_references(offset_);
    } else {
      softmax.follow_maxima(scores, offset_);
      softmax.guesses = !softmax.guessed_wrong && !softmax.has_huge_references();
    }
  }

  template <int FIRST, int END>
  DEVICE void find() {
    UNROLL for (int i = FIRST; i < END; ++i) {
      const int row = Layout::row_of(i);
      weights_[i] = fast_exp2(softmax_.exponent(scores_[i], offset_[row]));
      sums[row] = Layout::column_of(i) ? sums[row] + weights_[i] : weights_[i];
    }
  }

  // Calls `take(weights)`, and again if they were wrong.
  template <class Take>
  DEVICE void hand_over(Take take) {
    constexpr float LARGEST = 0.99f * (1 << int(Softmax::HEADROOM));  // Less the rounding of exp2
    take(weights_);
    if (any_lane(max_number(sums[0], sums[1]) > LARGEST) && is_guess_) {
      softmax_.guesses = false, softmax_.guessed_wrong = true;
      softmax_.follow_maxima(scores_, offset_);
      find<0, N>();
      take(weights_);
    }
    UNROLL for (int row = 0; row < Layout::ROWS; ++row) softmax_.add_sum(sums[row], row);
  }

  float sums[Layout::ROWS];

 private:
  Softmax& softmax_;
  float (&scores_)[N];
  const bool is_guess_;
  float offset_[Layout::ROWS], weights_[N];
};

}  // namespace sparge
