// A consumer's output, to which it adds each tile's weights times its values.
//
// For each tile: `take`, `rescale` unless it is a row's first, `start`, `go_on` and `finish`.
#pragma once
#include "arch/mma/wgmma.h"

namespace sparge {

// With 16 bits, the tensor cores add to the output itself.
template <class Config, bool FP8 = is_byte(Config::V_ELEMENT)>
struct WeightedSum {
  static constexpr int KEYS = Config::TILE_KEYS, WIDTH = Config::PV_WIDTH;
  RegisterOperand weights[KEYS / MMA_DEPTH];
  float out[Config::V_DIM / 2];

  template <class Softmax>
  DEVICE void take(const float (&scores)[KEYS / 2], const Softmax&) {
    UNROLL for (int i = 0; i < KEYS / 4; ++i)
      weights[i / 4].pairs[i % 4] = pack<Config::V_ELEMENT>(scores[2 * i], scores[2 * i + 1]);
    UNROLL for (RegisterOperand& operand : weights)
      UNROLL for (u32& pair : operand.pairs) asm volatile("" : "+r"(pair));  // Packs them here.
  }

  template <class Softmax>
  DEVICE void rescale(const Softmax& softmax) { softmax.rescale(out); }

  DEVICE void start(u32 values) {
    const SharedMatrix<KEYS> v = {values};
    pin(out);
    begin_multiplies();
    UNROLL for (int step = 0; step < KEYS / MMA_DEPTH; ++step)
      UNROLL for (int column = 0; column < Config::V_DIM; column += WIDTH)
        Mma<Config::V_ELEMENT, WIDTH, true, true>::run(out + column / 2, weights[step],
                                                       v.descriptor(step * MMA_DEPTH, column));
    commit_multiplies();
  }

  DEVICE void go_on(u32) {}
  DEVICE void finish(u32) { await_multiplies<0>(out); }
};

// With FP8 they keep only about 14 bits of a sum, which would lose a long row's later keys. So they
// sum one tile, WIDTH columns at a time, and that joins the output in float32.
template <class Config>
struct WeightedSum<Config, true> {
  static constexpr int KEYS = Config::TILE_KEYS, WIDTH = Config::PV_WIDTH, DEPTH = 2 * MMA_DEPTH;
  using Layout = AccumulatorLayout;
  RegisterOperand weights[KEYS / DEPTH];
  float out[Config::V_DIM / 2], of_tile[WIDTH / 2], correction[Layout::ROWS];

  template <class Softmax>
  DEVICE void take(const float (&scores)[KEYS / 2], const Softmax& softmax) {
    UNROLL for (int row = 0; row < Layout::ROWS; ++row) correction[row] = softmax.correction(row);
    UNROLL for (int i = 0; i < KEYS / 8; ++i) {
      const float* const x = scores + i / 2 * 8 + i % 2 * 2;
      weights[i / 4].pairs[i % 4] = pack_fp8(x[0], x[1], x[4], x[5]);
    }
  }

  template <class Softmax>
  DEVICE void rescale(const Softmax&) {}  // That comes with the addition.

  DEVICE void start(u32 values, int column = 0) {
    const auto v = [&](int key) {
      const CellMatrix<SPAN> span = {values + key / SPAN * SPAN * Config::V_DIM};
      return span.descriptor(column, key % SPAN / 2);
    };
    pin(of_tile);
    begin_multiplies();
    Mma<Config::V_ELEMENT, WIDTH, false, false, Element::E4M3>::run(of_tile, weights[0], v(0));
    UNROLL for (int step = 1; step < KEYS / DEPTH; ++step)
      Mma<Config::V_ELEMENT, WIDTH, true, false, Element::E4M3>::run(of_tile, weights[step],
                                                                     v(step * DEPTH));
    commit_multiplies();
  }

  DEVICE void go_on(u32 values) {
    if (WIDTH == Config::V_DIM) return;
    add(0);
    pin(out);
    start(values, WIDTH);
  }

  DEVICE void finish(u32 values) {
    UNROLL for (int column = WIDTH % Config::V_DIM; column < Config::V_DIM; column += WIDTH) {
      if (column > WIDTH) start(values, column);
      add(column);
    }
  }

 private:
  DEVICE void add(int column) {
    await_multiplies<0>(of_tile);
    float* const part = out + column / 2;
    UNROLL for (int i = 0; i < WIDTH / 2; ++i)
      part[i] = fused_multiply_add(part[i], correction[Layout::row_of(i)], of_tile[i]);
  }
};

}  // namespace sparge
