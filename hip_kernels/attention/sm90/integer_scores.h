// A softmax for int8 with FP8 that keeps S in integers until one FMA turns it into the bits of P.
// The row maxima are found among the integers.
#pragma once
#include "arch/mma/wgmma.h"
#include "attention/integer_exp.h"
#include "attention/logits.h"
#include "attention/softmax.h"

namespace sparge {

template <class Config>
class IntegerScores {
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, true>;
  static constexpr int N = Config::TILE_KEYS / 2, ROWS = Layout::ROWS;

 public:
  DEVICE IntegerScores(int (&raw)[N], const Logits<Config, Layout>& logits,
                       const KeyScales<Config, Layout>& key_scales)
      : raw_(raw), key_scales_(key_scales) {
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      factor_[row] = logits.factor(row), shift_[row] = logits.shift(row);
  }

  // P's bits and the row maximum are rounded differently, by a fraction of one integer step and of
  // the shift's last bit. Key scales up to this keep both so small that P cannot overflow.
  DEVICE static float largest_key_scale(const Logits<Config, Layout>& logits) {
    constexpr float MAX_UNIT = 0x1p-6f;
    const bool is_small = fabs(logits.shift(0)) + fabs(logits.shift(1)) <= Softmax::HUGE_EXPONENT;
    return is_small ? MAX_UNIT * fast_reciprocal(fmax(logits.factor(0), logits.factor(1))) : 0;
  }

  DEVICE float key_scale() const {
    float scale = key_scales_.of_run[0][0];
    UNROLL_FOR (const auto& run : key_scales_.of_run) scale = fmax(scale, run[0]);
    return scale;
  }

  DEVICE void find_max(float (&tile_max)[ROWS]) const {
    // A run of keys fills 16 registers, and has one scale for this thread.
    UNROLL_FOR (int run = 0; run < N; run += 16)
      UNROLL_FOR (int row = 0; row < ROWS; ++row) {
        const int* const x = raw_ + run + 2 * row;
        const int first = ::max(::max(x[0], x[1]), x[4]), second = ::max(::max(x[5], x[8]), x[9]);
        const int largest = ::max(::max(first, second), ::max(x[12], x[13]));
        const float scaled = float(largest) * key_scales_.of_column(Layout::column_of(run));
        tile_max[row] = run == 0 ? scaled : fmax(tile_max[row], scaled);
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
    UNROLL_FOR (int row = 0; row < ROWS; ++row) factor_[row] = STEP, shift_[row] = tile_max[row];
    UNROLL_FOR (auto& run : key_scales_.of_run) run = {1};
  }

  DEVICE float bits_of_p(int i, const Softmax& softmax) const {
    const int row = Layout::row_of(i);
    const float factor =
        factor_[row] * (BITS_IN_OCTAVE * LOG2_E) * key_scales_.of_column(Layout::column_of(i));
    return fma(raw_[i], factor, bits_of_exp2(softmax.exponent_in_row(shift_[row], row)));
  }

 private:
  int (&raw_)[N];
  KeyScales<Config, Layout> key_scales_;
  float factor_[ROWS], shift_[ROWS];
};

}  // namespace sparge
