// One tile of a segment GEMM on CDNA. Each of four waves has a quarter, as 2 x 2 accumulators.
//
// LDS holds one step of the depth while the next is on its way into registers. Another workgroup's
// wave on the same SIMD multiplies while this one stores.
#pragma once
#include "attention/warp/output.h"
#include "gemm/staging.h"

namespace sparge::gemm {

constexpr int THREADS = 4 * WAVE, TILE_SIDE = 128, BAND = 8;

template <class Config>
class TileProduct {
  static constexpr int GROUPS = 2, WAVE_SIDE = GROUPS * MMA_SIDE;
  using Layout = AccumulatorLayout;
  using X = Piece<Config, TILE_SIDE, THREADS, Config::X_ACCESS>;
  using Weights = Piece<Config, TILE_SIDE, THREADS, Config::WEIGHT_ACCESS>;
  static_assert(X::PIECES == 1);

 public:
  DEVICE TileProduct(const GemmParams& params, const Tile& tile) : p_(params), tile_(tile) {}

  DEVICE void run() {
    const int steps = tile_.count_steps<Config>(p_);
    if (steps) load(0);
    for (int step = 0; step < steps; ++step) {
      x_.store(0, slab_of_x<Config>(p_, tile_, step), staged()[0]);
      weights_.store(0, slab_of_weights<Config>(p_, tile_, step), staged()[1]);
      group_barrier();
      load(step + 1);  // Past the depth, that reads nothing.
      if (first_row() < tile_.rows) multiply();
      group_barrier();
    }
    UNROLL for (int group = 0; group < GROUPS; ++group) store(group);
  }

 private:
  DEVICE static auto& staged() {
    SHARED Vec128 chunks[2][TILE_SIDE * ROW_CHUNKS];
    return chunks;
  }

  DEVICE static int first_row() { return uniform(thread_index() / WAVE) / 2 * WAVE_SIDE; }
  DEVICE static int first_column() { return uniform(thread_index() / WAVE) % 2 * WAVE_SIDE; }

  DEVICE void load(int step) {
    x_.load(0, slab_of_x<Config>(p_, tile_, step));
    weights_.load(0, slab_of_weights<Config>(p_, tile_, step));
  }

  DEVICE static Cell operand(int side, int first, int depth) {
    const u32 index = chunk_index(first + mma_row(), depth + mma_half());
    return __builtin_bit_cast(Cell, staged()[side][index]);
  }

  DEVICE void multiply() {
    constexpr Element BYTE = is_e5m2(Config::INPUT) ? Element::E5M2 : Element::E4M3;
    UNROLL for (int depth = 0; depth < ROW_CHUNKS; depth += 2)
      UNROLL for (int down = 0; down < GROUPS; ++down)
        UNROLL for (int across = 0; across < GROUPS; ++across) {
          const Cell x = operand(0, first_row() + down * MMA_SIDE, depth);
          const Cell weights = operand(1, first_column() + across * MMA_SIDE, depth);
          Accumulator& sums = out_[down][across];
          if constexpr (is_byte(Config::INPUT)) multiply_add_bytes<BYTE, BYTE>(sums, weights, x);
          else multiply_add<Config::INPUT>(sums, weights, x);
        }
  }

  DEVICE void store(int group) const {
    constexpr int N = Layout::NEIGHBOURS;
    constexpr float SCALE = NativeFp8<Config::INPUT>::SCALE;  // Of each operand
    const int row = first_row() + group * MMA_SIDE + mma_row();
    if (row >= tile_.rows) return;
    u8* const start = in_memory(p_.out.data) + (tile_.first_row + row) * p_.out.row_stride;
    const int first = opaque(tile_.first_column + first_column() + Layout::first_column());
    UNROLL for (int i = 0; i < GROUPS * MMA_REGISTERS; i += N) {
      const int column = first + Layout::column_of(i);
      Vector<float, N> x;
      UNROLL for (int j = 0; j < N; ++j) x[j] = element(out_[group], i + j) * (SCALE * SCALE);
      if constexpr (Config::OUT_ACCESS != ALONG_DEPTH) {
        UNROLL for (int j = 0; j < N; ++j)
          if (column + j < p_.columns)
            store_element(p_, start, column + j, pack<Config::ELEMENT>(x[j], 0));
      } else if (column < p_.columns) {
        store_columns<Config::ELEMENT>({true, false, start, nullptr}, column, x);
      }
    }
  }

  const GemmParams& p_;
  const Tile tile_;
  X x_;
  Weights weights_;
  Accumulator out_[GROUPS][GROUPS] = {};
};

}  // namespace sparge::gemm
