// A warpgroup that computes 64 rows of each of a worker's tiles.
#pragma once
#include "gemm/sm90/pipeline.h"
#include "attention/sm90/output.h"

namespace sparge::gemm {

template <class Config>
class Consumer {
  using Ring = Pipeline<Config>;
  using Layout = AccumulatorLayout;
  static constexpr bool TRANSPOSED = Ring::WEIGHTS_ARE_TRANSPOSED;
  // Whether a tile is stored under the next one's first products. FP8 has no registers for that.
  static constexpr bool DEFERS = !is_byte(Config::INPUT) && Config::OUT_ACCESS == ALONG_DEPTH;
  static constexpr int WORDS = STEP_BYTES / sizeof(u16);

 public:
  DEVICE Consumer(const GemmParams& params, Ring& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), first_row_(warpgroup * MMA_ROWS) {}

  DEVICE void run() {
    for (;;) {
      const int slot = next_slot();
      const Tile tile = pipeline_.tiles[slot];
      if (any_lane(tile.rows == 0)) break;
      const int steps = shuffle(tile.count_steps<Config>(p_), 0);
      const bool has_rows = any_lane(tile.rows > first_row_);
      UNROLL for (float& sum : out_) sum = 0;
      if (!has_rows || !steps) pass_over(slot, steps);
      else if constexpr (is_byte(Config::INPUT)) multiply_in_parts(slot, steps);
      else multiply(slot, steps);
      if (has_rows) {
        hold(tile);
        if (!DEFERS) store_held();
      }
    }
    if (DEFERS) store_held();
  }

 private:
  DEVICE int next_slot() { return ring_.take_filled(pipeline_.slots); }

  DEVICE void pass_over(int slot, int steps) {
    if (DEFERS) store_held();
    pipeline_.release(slot);
    for (int step = 1; step < steps; ++step) pipeline_.release(next_slot());
  }

  template <int N, bool ACCUMULATE>
  DEVICE void start(float (&sums)[N / 2], int slot, int column) const {
    const Vec128* const own_rows = pipeline_.x[slot] + first_row_ * ROW_CHUNKS;
    const ClusterMatrix<TILE_ROWS> x = {shared_address(own_rows)};
    const ClusterMatrix<WORDS> weights = {shared_address(pipeline_.weights[slot])};
    const auto of_weights = [&](int depth) {
      return TRANSPOSED ? weights.descriptor(depth, column) : weights.descriptor(column, depth);
    };
    begin_multiplies();
    Mma<Config::INPUT, N, ACCUMULATE, TRANSPOSED>::run(sums, x.descriptor(0, 0), of_weights(0));
    UNROLL for (int depth = MMA_DEPTH; depth < WORDS; depth += MMA_DEPTH)
      Mma<Config::INPUT, N, true, TRANSPOSED>::run(sums, x.descriptor(0, depth), of_weights(depth));
    commit_multiplies();
  }

  DEVICE void multiply(int slot, int steps) {
    pin(out_);
    start<TILE_COLUMNS, true>(out_, slot, 0);
    UNROLL_BY(1) for (int step = 1; step < steps; ++step) {
      const int next = next_slot();
      start<TILE_COLUMNS, true>(out_, next, 0);
      await_multiplies<1>();
      pipeline_.release(slot);
      slot = next;
      if (DEFERS && step == 1) store<0>();
      if (DEFERS && step == 2) store<1>(), held_rows_ = 0;
    }
    if (DEFERS) store_held();
    await_multiplies<0>(out_);
    pipeline_.release(slot);
  }

  // In FP8 the tensor cores keep only about 14 bits of a sum. So they sum one step, for half the
  // columns, and that joins the result in float32 while the other warpgroup multiplies.
  DEVICE void multiply_in_parts(int slot, int steps) {
    constexpr int WIDTH = TILE_COLUMNS / 2;
    UNROLL_BY(1) for (int step = 1;; ++step) {
      UNROLL for (int column = 0; column < TILE_COLUMNS; column += WIDTH) {
        float part[WIDTH / 2];
        start<WIDTH, false>(part, slot, column);
        await_multiplies<0>(part);
        if (column > 0) pipeline_.release(slot);
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) out_[column / 2 + i] += part[i];
        pin(out_);
      }
      if (step == steps) return;
      slot = next_slot();
    }
  }

  DEVICE void hold(const Tile& tile) {
    UNROLL for (int i = 0; i < TILE_COLUMNS / 4; ++i)
      held_[i] = pack<Config::ELEMENT>(out_[2 * i], out_[2 * i + 1]);
    held_rows_ = shuffle(tile.rows, 0);
    held_row_ = shuffle(tile.first_row, 0), held_column_ = shuffle(tile.first_column, 0);
  }

  DEVICE void store_held() {
    store<0>(), store<1>();
    held_rows_ = 0;
  }

  template <int R>
  DEVICE void store() const {
    if (DEFERS && any_lane(!held_rows_)) return;
    const int columns = Layout::query(R) < held_rows_ ? p_.columns - held_column_ : 0;
    u8* const row = p_.out.data + (held_row_ + Layout::query(R)) * p_.out.row_stride +
                    held_column_ * p_.out.depth_stride;
    if constexpr (Config::OUT_ACCESS == ALONG_DEPTH) {
      store_pairs<R, TILE_COLUMNS / 2>(row, columns, [&](int i) { return held_[i / 2]; });
    } else {
      const int first = opaque(Layout::first_column());
      UNROLL for (int i = 0; i < TILE_COLUMNS / 2; ++i)
        if (Layout::row_of(i) == R && first + Layout::column_of(i) < columns)
          store_element(p_, row, first + Layout::column_of(i), held_[i / 2] >> i % 2 * 16);
    }
    __syncwarp();
  }

  const GemmParams& p_;
  Ring& pipeline_;
  const int first_row_;
  Cursor<SLOTS> ring_;
  float out_[TILE_COLUMNS / 2];
  u32 held_[TILE_COLUMNS / 4];
  int held_rows_ = 0, held_row_, held_column_;
};

}  // namespace sparge::gemm
