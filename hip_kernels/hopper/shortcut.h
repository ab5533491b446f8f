// From int8 dot products straight to weights, for a tile that no mask or variant changes.
//
// The exponentials leave most issue slots empty, but nothing hides the steps before them. So the
// maxima are found among the integers, and the scales join the exponent.
#pragma once
#include "common/logits.h"
#include "common/softmax.h"
#include "hopper/wgmma.h"

namespace sparge {

template <class Config>
class Shortcut {
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, true>;
  static constexpr int KEYS = Config::TILE_KEYS, ROWS = Layout::ROWS;

 public:
  static constexpr bool EXISTS = Config::QK_ELEMENT == Element::INT8 && Config::SCALE_IS_POSITIVE &&
                                 !Config::CAPPED && !Config::HOOKED;

  DEVICE Shortcut(const Logits<Config, Layout>& logits, const KeyScales<Config, Layout>& key_scales)
      : logits_(logits), key_scales_(key_scales) {}

  // Returns whether this way is safe. An exponent is rounded otherwise than its maximum, and
  // between huge ones that could make a weight overflow.
  DEVICE bool find_own_maxima(const int (&dots)[KEYS / 2], float (&top)[ROWS]) const {
    // A run of keys fills 16 registers, of which every fourth has the same row and scale.
    UNROLL for (int run = 0; run < KEYS / 2; run += 16)
      UNROLL for (int i = run; i < run + 4; ++i) {
        const int most = max(max(max(dots[i], dots[i + 4]), dots[i + 8]), dots[i + 12]);
        const float scaled = float(most) * key_scales_.of_column(Layout::column_of(i));
        float& own = top[Layout::row_of(i)];
        own = Layout::column_of(i) == 0 ? scaled : max_number(own, scaled);
      }
    float size = 0;
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const float factor = logits_.factor(row), shift = logits_.shift(row);
      size += fused_multiply_add(fabsf(top[row]), factor, fabsf(shift));
      top[row] = fused_multiply_add(top[row], factor, shift);
    }
    return size <= Softmax::HUGE_EXPONENT;
  }

  DEVICE float exponent(int dot, int i, const Softmax& softmax) const {
    const int row = Layout::row_of(i);
    const float factor = logits_.factor(row) * LOG2_E * key_scales_.of_column(Layout::column_of(i));
    return fused_multiply_add(dot, factor, softmax.exponent_in_row(logits_.shift(row), row));
  }

 private:
  const Logits<Config, Layout>& logits_;
  const KeyScales<Config, Layout>& key_scales_;
};

}  // namespace sparge
