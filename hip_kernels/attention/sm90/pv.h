// A consumer's output accumulator: out += P V.
//
// For each tile: `pack_p`, `rescale` (except for a Q block's first), `start`, `resume`, `finish`.
#pragma once
#include "arch/mma/wgmma.h"
#include "attention/integer_exp.h"

namespace sparge {

// In 16 bits, wgmma accumulates into the output itself.
template <class Config, class Softmax, bool FP8 = is_byte(Config::V_ELEMENT)>
struct PvAccumulator {
  static constexpr int KEYS = Config::TILE_KEYS, WIDTH = Config::PV_WIDTH;
  Fragment p[KEYS / MMA_DEPTH];
  float out[Config::V_DIM / 2];

  DEVICE explicit PvAccumulator(u32) {}

  DEVICE void pack_p(const float (&scores)[KEYS / 2], const Softmax&) {
    UNROLL_FOR (int i = 0; i < KEYS / 4; ++i)
      p[i / 4].pairs[i % 4] = pack<Config::V_ELEMENT>(scores[2 * i], scores[2 * i + 1]);
    UNROLL_FOR (Fragment& operand : p)
      UNROLL_FOR (u32& pair : operand.pairs) asm volatile("" : "+r"(pair));  // Forces it here.
  }

  DEVICE void rescale(const Softmax& softmax) { softmax.rescale(out); }

  DEVICE void start(u32 values) {
    const SwizzledMatrix<KEYS> v = {values};
    fence_operand(out);
    wgmma_fence();
    UNROLL_FOR (int step = 0; step < KEYS / MMA_DEPTH; ++step)
      UNROLL_FOR (int column = 0; column < Config::V_DIM; column += WIDTH)
        Wgmma<Config::V_ELEMENT, WIDTH, true, true>::run(out + column / 2, p[step],
                                                         v.descriptor(step * MMA_DEPTH, column));
    wgmma_commit();
  }

  DEVICE void resume(u32) {}
  DEVICE void finish(u32) { wgmma_wait<0>(out); }
};

// An FP8 wgmma accumulates with only about 14 bits, which would lose the late keys of a long
// sequence. So it sums one tile, WIDTH columns at a time, and that is added to `out` in float32.
//
// With HAS_INTEGER_EXP it also sums P's rows, by a product with ones.
template <class Config, class Softmax>
struct PvAccumulator<Config, Softmax, true> {
  static constexpr int KEYS = Config::TILE_KEYS, WIDTH = Config::PV_WIDTH, DEPTH = 2 * MMA_DEPTH;
  using Layout = AccumulatorLayout;
  Fragment p[KEYS / DEPTH];
  float out[Config::V_DIM / 2], of_tile[WIDTH / 2], correction[Layout::ROWS];
  float row_sum[Layout::ROWS], sum_of_tile[4];
  const u32 ones;

  DEVICE explicit PvAccumulator(u32 address_of_ones) : ones(address_of_ones) {}

  DEVICE void pack_p(const float (&scores)[KEYS / 2], const Softmax& softmax) {
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) correction[row] = softmax.correction(row);
    UNROLL_FOR (int i = 0; i < KEYS / 8; ++i) {
      const float* const x = scores + i / 2 * 8 + i % 2 * 2;
      p[i / 4].pairs[i % 4] = HAS_INTEGER_EXP<Config> ? pack_bytes(x[0], x[1], x[4], x[5])
                                                      : pack_fp8(x[0], x[1], x[4], x[5]);
    }
  }

  DEVICE void rescale(const Softmax&) {}  // `add` rescales.

  DEVICE void start(u32 values, int column = 0) {
    const auto v = [&](int key) {
      const ByteMatrix<SPAN> span = {values + key / SPAN * SPAN * Config::V_DIM};
      return span.descriptor(column, key % SPAN / 2);
    };
    fence_operand(of_tile);
    if (sums_rows(column)) fence_operand(sum_of_tile);
    wgmma_fence();
    Wgmma<Config::V_ELEMENT, WIDTH, false, false, Element::E4M3>::run(of_tile, p[0], v(0));
    UNROLL_FOR (int step = 1; step < KEYS / DEPTH; ++step)
      Wgmma<Config::V_ELEMENT, WIDTH, true, false, Element::E4M3>::run(of_tile, p[step],
                                                                       v(step * DEPTH));
    if (sums_rows(column)) {
      const u64 b = ones / VEC_BYTES;  // With no strides, every core matrix is that one.
      Wgmma<Element::E4M3, 8, false, false>::run(sum_of_tile, p[0], b);
      UNROLL_FOR (int step = 1; step < KEYS / DEPTH; ++step)
        Wgmma<Element::E4M3, 8, true, false>::run(sum_of_tile, p[step], b);
    }
    wgmma_commit();
  }

  DEVICE void resume(u32 values) {
    if (WIDTH == Config::V_DIM) return;
    add(0);
    fence_operand(out);
    start(values, WIDTH);
  }

  DEVICE void finish(u32 values) {
    UNROLL_FOR (int column = WIDTH % Config::V_DIM; column < Config::V_DIM; column += WIDTH) {
      if (column > WIDTH) start(values, column);
      add(column);
    }
  }

 private:
  DEVICE static constexpr bool sums_rows(int column) {
    return HAS_INTEGER_EXP<Config> && column == 0;
  }

  DEVICE void add(int column) {
    wgmma_wait<0>(of_tile);
    float* const columns = out + column / 2;
    UNROLL_FOR (int i = 0; i < WIDTH / 2; ++i)
      columns[i] = fma(columns[i], correction[Layout::row_of(i)], of_tile[i]);
    if (!sums_rows(column)) return;
    fence_operand(sum_of_tile);
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
      row_sum[row] = fma(row_sum[row], correction[row], sum_of_tile[2 * row]);
  }
};

}  // namespace sparge
