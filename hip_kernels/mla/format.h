// The formats of a cached token. host_ref/mla_cache.py describes them.
#pragma once
#include "arch/bfloat16.h"
#include "arch/bytes.h"
#include "mla/params.h"

namespace sparge::mla {

// All columns of a token are its key, and the first V_DIM are also its value.
constexpr int V_DIM = 512;
constexpr int SCALE_RUN = 128;  // The columns that share a float scale, or two e8m0 scales

enum Scales { NO_SCALES, FLOAT_SCALES, E8M0_SCALES };

// A token has FP8_COLUMNS of OCP e4m3, then any float scales, and then the other columns in 16
// bits. Its e8m0 scales are at the end of its page.
template <int QK_DIM_, int FP8_COLUMNS_ = 0, int SCALES_ = NO_SCALES>
struct Format {
  static constexpr int QK_DIM = QK_DIM_, FP8_COLUMNS = FP8_COLUMNS_, SCALES = SCALES_;
  static constexpr int SCALE_BYTES = SCALES == FLOAT_SCALES ? 16 : SCALES == E8M0_SCALES ? 8 : 0;

  DEVICE static constexpr int byte_of(int column) {
    if (column < FP8_COLUMNS) return column;
    return 2 * column - FP8_COLUMNS + (SCALES == FLOAT_SCALES ? SCALE_BYTES : 0);
  }

  // Where the scales of token number `index` of a page are.
  DEVICE static const u8* scales_of(const u8* token, u32 index, int page_size) {
    if (SCALES != E8M0_SCALES) return token + FP8_COLUMNS;
    return token + u64(page_size - index) * byte_of(QK_DIM) + u64(index) * SCALE_BYTES;
  }

  // Eight e4m3 values times their scale, each rounded once to bfloat16. They lie in the lower (0)
  // or the upper half of a run, and `scales` has the words of their token's scales.
  template <class Words>
  DEVICE static Vec128 dequantize(u32 first, u32 second, const Words& scales, int run, int upper) {
    const u32 pairs[] = {e4m3_to_halves<0>(first), e4m3_to_halves<1>(first),
                         e4m3_to_halves<0>(second), e4m3_to_halves<1>(second)};
    Vec128 words;
    UNROLL_FOR (int i = 0; i < 4; ++i) {
      const Float2 x = unpack<Element::F16>(pairs[i]);
      if constexpr (SCALES == FLOAT_SCALES) {
        const float scale = bits_to_float(scales[run]);
        words[i] = pack<Element::BF16>(x[0] * scale, x[1] * scale);
      } else if constexpr (SCALES == E8M0_SCALES) {
        const float scale = e8m0_to_float(scales[run / 2] >> (run % 2 * 2 + upper) * 8 & 255);
        words[i] = (BFloat16x2::of_exact(x[0], x[1]) * BFloat16x2::of_exact(scale, scale)).bits();
      } else {
        words[i] = widen_pair<Element::E4M3, Element::BF16>(i < 2 ? first : second, i % 2);
      }
    }
    return words;
  }

 private:
  // 2**(byte - 127), which is subnormal for 0. The fma turns the infinity of 255 into NaN.
  DEVICE static float e8m0_to_float(u32 byte) {
    const float x = bits_to_float(max<u32>(byte << 23, 1 << 22));
    return fma(x, 0, x);
  }
};

template <class Config>
using CacheFormat = Format<Config::QK_DIM, Config::FP8_COLUMNS, Config::SCALES>;

}  // namespace sparge::mla
