// A consumer warpgroup of the segment GEMM. It computes 64 rows of each of a worker's tiles.
#pragma once
#include "gemm/scales.h"
#include "gemm/sm90/pipeline.h"

namespace sparge::gemm {

template <class Config>
class Consumer {
  using Smem = Pipeline<Config>;
  using Layout = AccumulatorLayout;
  static constexpr bool TRANSPOSED = Smem::WEIGHTS_ARE_TRANSPOSED;
  // Whether a tile's stores overlap the next tile's first steps. FP8 has no registers for that.
  static constexpr bool DEFERS = !is_byte(Config::INPUT) && Config::OUT_ACCESS == ALONG_DEPTH;
  static constexpr int WORDS = STEP_BYTES / sizeof(u16);

 public:
  DEVICE Consumer(const GemmParams& params, Smem& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), first_row_(warpgroup * MMA_ROWS) {}

  DEVICE void run() {
    for (;;) {
      const int stage = next_stage();
      const Tile tile = pipeline_.tiles[stage];
      if (any_lane(tile.rows == 0)) break;
      const int steps = shuffle(tile.count_steps<Config>(p_), 0);
      const bool has_rows = any_lane(tile.rows > first_row_);
      UNROLL_FOR (float& sum : out_) sum = 0;
      if (!has_rows || !steps) skip_tile(stage, steps);
      else if constexpr (is_byte(Config::INPUT)) multiply_fp8(tile, stage, steps);
      else multiply(stage, steps);
      if (has_rows) {
        pack_output(tile);
        if (!DEFERS) store_pending();
      }
    }
    if (DEFERS) store_pending();
  }

 private:
  DEVICE int next_stage() { return state_.consumer_wait(pipeline_.stages); }

  DEVICE void skip_tile(int stage, int steps) {
    if (DEFERS) store_pending();
    pipeline_.release(stage);
    for (int step = 1; step < steps; ++step) pipeline_.release(next_stage());
  }

  template <int N, bool ACCUMULATE>
  DEVICE void start(float (&sums)[N / 2], int stage, int column) const {
    const Vec128* const first = pipeline_.x[stage] + first_row_ * ROW_VECS;
    const ClusterMatrix<TILE_ROWS> x = {shared_address(first)};
    const ClusterMatrix<WORDS> weights = {shared_address(pipeline_.weights[stage])};
    const auto of_weights = [&](int depth) {
      return TRANSPOSED ? weights.descriptor(depth, column) : weights.descriptor(column, depth);
    };
    wgmma_fence();
    Wgmma<Config::INPUT, N, ACCUMULATE, TRANSPOSED>::run(sums, x.descriptor(0, 0), of_weights(0));
    UNROLL_FOR (int depth = MMA_DEPTH; depth < WORDS; depth += MMA_DEPTH)
      Wgmma<Config::INPUT, N, true, TRANSPOSED>::run(sums, x.descriptor(0, depth),
                                                     of_weights(depth));
    wgmma_commit();
  }

  DEVICE void multiply(int stage, int steps) {
    fence_operand(out_);
    start<TILE_COLUMNS, true>(out_, stage, 0);
    UNROLL_1_FOR (int step = 1; step < steps; ++step) {
      const int next = next_stage();
      start<TILE_COLUMNS, true>(out_, next, 0);
      wgmma_wait<1>();
      pipeline_.release(stage);
      stage = next;
      if (DEFERS && step == 1) store<0>();
      if (DEFERS && step == 2) store<1>(), pending_rows_ = 0;
    }
    if (DEFERS) store_pending();
    wgmma_wait<0>(out_);
    pipeline_.release(stage);
  }

  // An FP8 wgmma accumulates with only about 14 bits. So it sums one step, for half the columns,
  // and that is scaled and added to the result in float32 while the other warpgroup multiplies.
  DEVICE void multiply_fp8(const Tile& tile, int stage, int steps) {
    constexpr int WIDTH = SCALE_BLOCK, BLOCKS = TILE_COLUMNS / WIDTH;
    const int row_step = Layout::query(1) - Layout::query(0);
    BlockScales<Config, Layout::ROWS, BLOCKS> scales(p_, tile, Layout::query(0), row_step);
    scales.load(steps == 1);
    UNROLL_1_FOR (int step = 1;; ++step) {
      float factors[Layout::ROWS][BLOCKS];
      UNROLL_FOR (int block = 0; block < BLOCKS; ++block) {
        float partial[WIDTH / 2];
        start<WIDTH, false>(partial, stage, block * WIDTH);
        if (block == 0) scales.multiply(factors), scales.load(step + 1 >= steps);
        wgmma_wait<0>(partial);
        if (block > 0) pipeline_.release(stage);
        UNROLL_FOR (int i = 0; i < WIDTH / 2; ++i)
          out_[block * WIDTH / 2 + i] += partial[i] * factors[Layout::row_of(i)][block];
        fence_operand(out_);
      }
      if (step == steps) return;
      stage = next_stage();
    }
  }

  DEVICE void pack_output(const Tile& tile) {
    UNROLL_FOR (int i = 0; i < TILE_COLUMNS / 4; ++i)
      packed_[i] = pack<Config::ELEMENT>(out_[2 * i], out_[2 * i + 1]);
    pending_rows_ = shuffle(tile.rows, 0);
    pending_row_ = shuffle(tile.first_row, 0), pending_column_ = shuffle(tile.first_column, 0);
  }

  DEVICE void store_pending() {
    store<0>(), store<1>();
    pending_rows_ = 0;
  }

  template <int R>
  DEVICE void store() const {
    if (DEFERS && any_lane(!pending_rows_)) return;
    const int columns = Layout::query(R) < pending_rows_ ? p_.columns - pending_column_ : 0;
    u8* const row = p_.out.data + (pending_row_ + Layout::query(R)) * p_.out.row_stride +
                    pending_column_ * p_.out.depth_stride;
    if constexpr (Config::OUT_ACCESS == ALONG_DEPTH) {
      store_pairs<R, TILE_COLUMNS / 2>(row, columns, [&](int i) { return packed_[i / 2]; });
    } else {
      const int first = opaque(Layout::first_column());
      UNROLL_FOR (int i = 0; i < TILE_COLUMNS / 2; ++i)
        if (Layout::row_of(i) == R && first + Layout::column_of(i) < columns)
          store_element(p_, row, first + Layout::column_of(i), packed_[i / 2] >> i % 2 * 16);
    }
    __syncwarp();
  }

  const GemmParams& p_;
  Smem& pipeline_;
  const int first_row_;
  PipelineState<STAGES> state_;
  float out_[TILE_COLUMNS / 2];
  u32 packed_[TILE_COLUMNS / 4];
  int pending_rows_ = 0, pending_row_, pending_column_;
};

}  // namespace sparge::gemm
