// One tile of a segment GEMM on CDNA. Each of four waves has a quarter, as 2 x 2 accumulators.
//
// LDS holds one step of the depth while the next is on its way into registers. Another workgroup's
// wave on the same SIMD multiplies while this one stores.
#pragma once
#include "arch/mma/mfma.h"
#include "gemm/scales.h"
#include "gemm/staging.h"

namespace sparge::gemm {

constexpr int THREADS = 4 * WAVE, TILE_SIDE = 128, BAND = 8;

template <class Config>
class TileProduct {
  static constexpr int GROUPS = 2, WAVE_SIDE = GROUPS * MMA_SIDE;
  using Mma = WarpMma<MMA_SIDE, Config::INPUT>;
  using Layout = AccumulatorLayout;
  using X = TileCopy<Config, TILE_SIDE, THREADS, Config::X_ACCESS>;
  using Weights = TileCopy<Config, TILE_SIDE, THREADS, Config::WEIGHT_ACCESS>;
  using Sums = Accumulator[GROUPS][GROUPS];
  static_assert(X::COPIES == 1 && TILE_SIDE == SCALE_BLOCK);

 public:
  DEVICE TileProduct(const GemmParams& params, const Tile& tile) : p_(params), tile_(tile) {}

  DEVICE void run() {
    const int steps = tile_.count_steps<Config>(p_);
    BlockScales<Config, GROUPS, 1> scales(p_, tile_, first_row() + mma_row(), MMA_SIDE);
    if (steps) scales.load(steps == 1), load(0);
    for (int step = 0; step < steps; ++step) {
      x_.store(0, x_tile<Config>(p_, tile_, step), staged()[0]);
      weights_.store(0, weight_tile<Config>(p_, tile_, step), staged()[1]);
      float factors[GROUPS][1];
      scales.multiply(factors);
      group_barrier();
      scales.load(step + 2 >= steps);
      load(step + 1);  // Past the depth, that reads nothing.
      if (first_row() < tile_.rows) Config::BLOCK_SCALES ? add_scaled(factors) : multiply(out_);
      group_barrier();
    }
    UNROLL_FOR (int group = 0; group < GROUPS; ++group) store(group);
  }

 private:
  DEVICE static auto& staged() {
    SHARED Vec128 vecs[2][TILE_SIDE * ROW_VECS];
    return vecs;
  }

  DEVICE static int first_row() { return uniform(thread_index() / WAVE) / 2 * WAVE_SIDE; }
  DEVICE static int first_column() { return uniform(thread_index() / WAVE) % 2 * WAVE_SIDE; }

  DEVICE void load(int step) {
    x_.load(0, x_tile<Config>(p_, tile_, step));
    weights_.load(0, weight_tile<Config>(p_, tile_, step));
  }

  DEVICE static auto operand(int side, int first, int depth) {
    return Mma::read([&](u32 row, u32 vec) {
      return __builtin_bit_cast(Fragment, staged()[side][swizzled_index(first + row, depth + vec)]);
    });
  }

  DEVICE void add_scaled(const float (&factors)[GROUPS][1]) {
    Sums partial = {};
    multiply(partial);
    UNROLL_FOR (int down = 0; down < GROUPS; ++down)
      UNROLL_FOR (int across = 0; across < GROUPS; ++across)
        out_[down][across] += partial[down][across] * factors[down][0];
  }

  DEVICE static void multiply(Sums& sums) {
    constexpr Element BYTE = is_e5m2(Config::INPUT) ? Element::E5M2 : Element::E4M3;
    constexpr Element INPUT = is_byte(Config::INPUT) ? BYTE : Config::INPUT;
    UNROLL_FOR (int depth = 0; depth < ROW_VECS; depth += Mma::VECS)
      UNROLL_FOR (int down = 0; down < GROUPS; ++down)
        UNROLL_FOR (int across = 0; across < GROUPS; ++across) {
          const auto x = operand(0, first_row() + down * MMA_SIDE, depth);
          const auto weights = operand(1, first_column() + across * MMA_SIDE, depth);
          Mma::template multiply<INPUT, INPUT>(sums[down][across], weights, x);
        }
  }

  DEVICE void store(int group) const {
    constexpr int N = Layout::CONTIGUOUS;
    constexpr float SCALE = NativeFp8<Config::INPUT>::SCALE;  // Of each operand
    const int row = first_row() + group * MMA_SIDE + mma_row();
    if (row >= tile_.rows) return;
    u8* const start = as_global(p_.out.data) + (tile_.first_row + row) * p_.out.row_stride;
    const int first = opaque(tile_.first_column + first_column() + Layout::first_column());
    UNROLL_FOR (int i = 0; i < GROUPS * MMA_REGISTERS; i += N) {
      const int column = first + Layout::column_of(i);
      Vector<float, N> x;
      UNROLL_FOR (int j = 0; j < N; ++j) x[j] = element(out_[group], i + j) * (SCALE * SCALE);
      if constexpr (Config::OUT_ACCESS != ALONG_DEPTH) {
        UNROLL_FOR (int j = 0; j < N; ++j)
          if (column + j < p_.columns)
            store_element(p_, start, column + j, pack<Config::ELEMENT>(x[j], 0));
      } else if (column < p_.columns) {
        reinterpret_cast<Vector<u32, N / 2>*>(start)[u32(column) / N] = pack<Config::ELEMENT>(x);
      }
    }
  }

  const GemmParams& p_;
  const Tile tile_;
  X x_;
  Weights weights_;
  Sums out_ = {};
};

}  // namespace sparge::gemm
