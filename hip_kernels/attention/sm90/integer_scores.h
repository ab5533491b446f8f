// A softmax for int8 with FP8 that keeps S in integers until it becomes the argument of exp2.
//
// The exponentials leave most issue slots free, but nothing overlaps the steps before them. So the
// row maxima are found among the integers, and the scales are applied in the exponent's FMA.
#pragma once
#include "arch/mma/wgmma.h"
#include "attention/logits.h"
#include "attention/softmax.h"

namespace sparge {

template <class Config>
class IntegerScores {
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, true>;
  static constexpr int N = Config::TILE_KEYS / 2, ROWS = Layout::ROWS;

 public:
  static constexpr bool APPLIES =
      Config::QK_ELEMENT == Element::INT8 && is_byte(Config::V_ELEMENT) && IS_PLAIN_SCALING<Config>;

  DEVICE IntegerScores(int (&raw)[N], const Logits<Config, Layout>& logits,
                       const KeyScales<Config, Layout>& key_scales)
      : raw_(raw), key_scales_(key_scales) {
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      factor_[row] = logits.factor(row), shift_[row] = logits.shift(row);
  }

  // The exponent and the row maximum are rounded differently, by a fraction of one integer step and
  // of the shift's last bit. True if either is large enough to make P overflow. Does not read S.
  DEVICE bool is_too_coarse() const {
    constexpr float MAX_UNIT = 0x1p-6f;
    float scale = 0;
    UNROLL_FOR (const auto& run : key_scales_.of_run)
      UNROLL_FOR (float x : run.items) scale = fmax(scale, x);
    bool fine = true;
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      fine &= (factor_[row] * scale <= MAX_UNIT) & (fabsf(shift_[row]) <= Softmax::HUGE_EXPONENT);
    return !fine;
  }

  DEVICE void find_max(float (&tile_max)[ROWS]) const {
    // A run of keys fills 16 registers, of which every fourth has the same row and scale.
    UNROLL_FOR (int run = 0; run < N; run += 16)
      UNROLL_FOR (int i = run; i < run + 4; ++i) {
        const int largest = ::max(::max(::max(raw_[i], raw_[i + 4]), raw_[i + 8]), raw_[i + 12]);
        const float scaled = float(largest) * key_scales_.of_column(Layout::column_of(i));
        float& row_max = tile_max[Layout::row_of(i)];
        row_max = Layout::column_of(i) == 0 ? scaled : fmax(row_max, scaled);
      }
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      tile_max[row] = fma(tile_max[row], factor_[row], shift_[row]);
  }

  // Replaces S with any logits, as fixed-point distances from the row maxima. A separate float path
  // to exp2 would be faster for these tiles, but ptxas would need registers for both paths.
  DEVICE void replace(const float (&logits)[N]) {
    constexpr float STEP = 0x1p-20f;
    float tile_max[ROWS];
    thread_row_max<Layout>(logits, tile_max);
    UNROLL_FOR (int i = 0; i < N; ++i)
      raw_[i] = __float2int_rn((logits[i] - tile_max[Layout::row_of(i)]) * (1 / STEP));
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      factor_[row] = STEP, shift_[row] = tile_max[row] + 0 * shift_[row];  // Keeps a NaN.
    UNROLL_FOR (auto& run : key_scales_.of_run) run = {1, 1};
  }

  DEVICE float exponent(int i, const Softmax& softmax) const {
    const int row = Layout::row_of(i);
    const float factor = factor_[row] * LOG2_E * key_scales_.of_column(Layout::column_of(i));
    return fma(raw_[i], factor, softmax.exponent_in_row(shift_[row], row));
  }

 private:
  int (&raw_)[N];
  KeyScales<Config, Layout> key_scales_;
  float factor_[ROWS], shift_[ROWS];
};

}  // namespace sparge
