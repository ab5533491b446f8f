// Logits that stay integers, with their scales beside them, until they become exponents.
//
// The exponentials leave most issue slots empty, but nothing hides the steps before them. So the
// maxima of int8 dot products are found among the integers, and the scales join the exponent.
#pragma once
#include "attention/logits.h"
#include "attention/softmax.h"
#include "arch/mma/wgmma.h"

namespace sparge {

template <class Config>
class IntegerScores {
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, true>;
  static constexpr int N = Config::TILE_KEYS / 2, ROWS = Layout::ROWS;

 public:
  static constexpr bool APPLY = Config::QK_ELEMENT == Element::INT8 && Config::SCALE_IS_POSITIVE &&
                                !Config::HAS_SOFTCAP && !Config::HAS_SCORE_MOD;

  DEVICE IntegerScores(int (&dots)[N], const Logits<Config, Layout>& logits,
                       const KeyScales<Config, Layout>& key_scales)
      : dots_(dots), key_scales_(key_scales) {
    UNROLL for (int row = 0; row < ROWS; ++row)
      factor_[row] = logits.factor(row), shift_[row] = logits.shift(row);
  }

  // An exponent is rounded otherwise than its maximum: by a fraction of a dot's unit, and of the
  // shift's last bit. Where either is large, that could make a weight overflow. Reads no dot.
  DEVICE bool are_coarse() const {
    constexpr float LARGEST_UNIT = 0x1p-6f;
    float scale = 0;
    UNROLL for (const auto& run : key_scales_.of_run)
      UNROLL for (float x : run.items) scale = max_number(scale, x);
    bool fine = true;
    UNROLL for (int row = 0; row < ROWS; ++row)
      fine &= (factor_[row] * scale <= LARGEST_UNIT) &
              (fabsf(shift_[row]) <= Softmax::HUGE_EXPONENT);
    return !fine;
  }

  DEVICE void find_maxima(float (&top)[ROWS]) const {
    // A run of keys fills 16 registers, of which every fourth has the same row and scale.
    UNROLL for (int run = 0; run < N; run += 16)
      UNROLL for (int i = run; i < run + 4; ++i) {
        const int most = max(max(max(dots_[i], dots_[i + 4]), dots_[i + 8]), dots_[i + 12]);
        const float scaled = float(most) * key_scales_.of_column(Layout::column_of(i));
        float& own = top[Layout::row_of(i)];
        own = Layout::column_of(i) == 0 ? scaled : max_number(own, scaled);
      }
    UNROLL for (int row = 0; row < ROWS; ++row)
      top[row] = fused_multiply_add(top[row], factor_[row], shift_[row]);
  }

  // Takes any logits in their place, as fixed-point distances from the maxima. A second way to the
  // exponents would be quicker for these, but ptxas would then need registers for both.
  DEVICE void replace(const float (&logits)[N]) {
    constexpr float STEP = 0x1p-20f;
    float top[ROWS];
    find_own_maxima<Layout>(logits, top);
    UNROLL for (int i = 0; i < N; ++i)
      dots_[i] = __float2int_rn((logits[i] - top[Layout::row_of(i)]) * (1 / STEP));  // Saturates
    UNROLL for (int row = 0; row < ROWS; ++row)
      factor_[row] = STEP, shift_[row] = top[row] + 0 * shift_[row];  // A NaN stays.
    UNROLL for (auto& run : key_scales_.of_run) run = {1, 1};
  }

  DEVICE float exponent(int i, const Softmax& softmax) const {
    const int row = Layout::row_of(i);
    const float factor = factor_[row] * LOG2_E * key_scales_.of_column(Layout::column_of(i));
    return fused_multiply_add(dots_[i], factor, softmax.exponent_in_row(shift_[row], row));
  }

 private:
  int (&dots_)[N];
  KeyScales<Config, Layout> key_scales_;
  float factor_[ROWS], shift_[ROWS];
};

}  // namespace sparge
