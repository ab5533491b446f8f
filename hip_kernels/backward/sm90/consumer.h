// The backward pass's main loop on Hopper. Each consumer warpgroup has 64 rows of the own block.
//
// With own operands X0, X1 and streamed operands Y0, Y1, each tile takes these products:
//   S = X0 Y0^T      dP = X1 Y1^T      dX1 += P Y1      dX0 += dS Y0
// P is computed under the product for dP, and dS under that for dX1. The next tile's S is issued
// before the last two have finished.
#pragma once
#include "attention/sm90/output.h"
#include "backward/output.h"
#include "backward/scores.h"
#include "backward/sm90/pipeline.h"

namespace sparge {

template <class Config>
class BackwardConsumer {
  struct Layout : AccumulatorLayout {
    DEVICE static int query(int row) { return u32(AccumulatorLayout::query(row)) % Config::ROWS; }
  };
  using Tile = TileScores<Config, Layout, SPAN / 2>;
  using Values = typename Tile::Values;
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr bool SUMS_FIRST = Config::SUMS_FIRST, SUMS_SECOND = Config::SUMS_SECOND;
  static constexpr int QK_DIM = Config::QK_DIM, V_DIM = Config::V_DIM;
  static constexpr int IN_REGISTERS = Config::REGISTER_STEPS;  // Of X0, and then of X1
  static constexpr bool NEEDS_OWN_BUFFER = IN_REGISTERS * MMA_DEPTH < QK_DIM + SUMS_FIRST * V_DIM;

 public:
  DEVICE BackwardConsumer(const BackwardParams& params, BackwardPipeline<Config>& pipeline,
                          int warpgroup)
      : p_(params), pipeline_(pipeline), warpgroup_(warpgroup) {}

  DEVICE void run() {
    for (int stage; !has(stage = next_stage(), END_OF_WORK);) {
      begin_work();
      int previous = -1;
      for (; !has(stage, LAST_TILE); previous = stage, stage = next_stage())
        process_tile(stage, previous);
      end_work(stage, previous);
    }
  }

 private:
  DEVICE int next_stage() { return state_.consumer_wait(pipeline_.stages); }

  // The vote tells the compiler that the branch is warp-uniform.
  DEVICE bool has(int stage, int flags) const {
    return any_lane(pipeline_.tiles[stage].flags & flags);
  }

  DEVICE void release(int stage) { pipeline_.stages[max(stage, 0)].release_if(stage >= 0); }

  DEVICE void begin_work() {
    UNROLL_FOR (float& sum : first_sums_) sum = 0;
    UNROLL_FOR (float& sum : second_sums_) sum = 0;
    pipeline_.own.full.wait(own_state_.advance().phase);
    if constexpr (!Config::OWNS_KEYS)
      UNROLL_FOR (int i = 0; i < 2; ++i) own_stats_[i] = Values(pipeline_.stats[0][i]);
    const int row = thread_index() / WAVE * 16 % Config::ROWS;
    UNROLL_FOR (int step = 0; step < IN_REGISTERS; ++step)
      own_[step] = Fragment::ldmatrix(Fragment::address_in(pipeline_.own_matrix(), row, step));
    if (!NEEDS_OWN_BUFFER) pipeline_.own.release();
  }

  DEVICE Values stats(int stage, int which) const {
    return Config::OWNS_KEYS ? Values(pipeline_.stats[stage][which]) : own_stats_[which];
  }

  DEVICE void process_tile(int stage, int previous) {
    typename Tile::Scores scores, dp;
    typename Tile::Words p, ds;
    const BackwardTile& tile = pipeline_.tiles[stage];
    const int flags = tile.flags;
    renew_own();
    issue_scores<0, QK_DIM>(scores, stage);
    wgmma_wait<1>();
    release(previous);
    if constexpr (SUMS_FIRST) issue_scores<QK_DIM, V_DIM>(dp, stage);
    const Values lse = stats(stage, 0);
    wgmma_wait<SUMS_FIRST>(scores);
    Tile::exp(p_, tile, flags, lse, scores, p);
    if constexpr (SUMS_SECOND) issue_sums<QK_DIM, V_DIM>(second_sums_, p, stage);
    if constexpr (SUMS_FIRST) {
      const Values delta = stats(stage, 1);
      wgmma_wait<SUMS_SECOND>(dp);
      Tile::find_ds(scores, dp, delta, ds);
      issue_sums<0, QK_DIM>(first_sums_, ds, stage);
    }
  }

  // The ptxas of CUDA 13.0 gives the registers of an operand that the loop never writes to a later
  // wgmma of the same shape. So each tile writes them, with no effect.
  DEVICE void renew_own() {
    const u32 zero = p_.rows % 2;
    UNROLL_FOR (int step = 0; step < IN_REGISTERS; ++step) own_[step].pairs[0] ^= zero;
  }

  // scores = X Y^T, for the operands that have these columns.
  template <int FIRST, int DIM>
  DEVICE void issue_scores(float* scores, int stage) {
    wgmma_fence();
    issue_step<false>(scores, stage, FIRST);
    UNROLL_FOR (int column = MMA_DEPTH; column < DIM; column += MMA_DEPTH)
      issue_step<true>(scores, stage, FIRST + column);
    wgmma_commit();
  }

  template <bool ACCUMULATE>
  DEVICE void issue_step(float* scores, int stage, int column) {
    using Product = Wgmma<ELEMENT, SPAN, ACCUMULATE, false>;
    const u64 y = pipeline_.streamed(stage).descriptor(0, column);
    if (column / MMA_DEPTH < IN_REGISTERS) Product::run(scores, own_[column / MMA_DEPTH], y);
    else Product::run(scores, pipeline_.own_matrix().descriptor(warpgroup_ * MMA_ROWS, column), y);
  }

  // sums += weights Y
  template <int FIRST, int DIM>
  DEVICE void issue_sums(float* sums, typename Tile::Words& weights, int stage) {
    constexpr int WIDTH = DIM % 128 ? 64 : 128;
    UNROLL_FOR (u32& pair : weights) asm volatile("" : "+r"(pair));  // Forces it here.
    wgmma_fence();
    UNROLL_FOR (int row = 0; row < SPAN; row += MMA_DEPTH) {
      const u32* const x = weights + row / 4;
      UNROLL_FOR (int column = 0; column < DIM; column += WIDTH)
        Wgmma<ELEMENT, WIDTH, true, true>::run(
            sums + column / 2, Fragment{x[0], x[1], x[2], x[3]},
            pipeline_.streamed(stage).descriptor(row, FIRST + column));
    }
    wgmma_commit();
  }

  DEVICE void end_work(int stage, int previous) {
    const BackwardWork work = pipeline_.ended[stage];
    if (NEEDS_OWN_BUFFER) pipeline_.own.release();
    pipeline_.stages[stage].release();
    wgmma_wait<0>(first_sums_);
    fence_operand(second_sums_);
    release(previous);
    if constexpr (SUMS_FIRST) store(work, 0, first_sums_);
    if constexpr (SUMS_SECOND) store(work, 1, second_sums_);
    __syncwarp();  // Or ptxas would treat the whole loop as divergent.
  }

  template <int N>
  DEVICE void store(const BackwardWork& work, int operand, float (&sums)[N]) const {
    const GradientRow rows[] = {GradientRow::of_work<Config>(p_, work, operand, Layout::query(0)),
                                GradientRow::of_work<Config>(p_, work, operand, Layout::query(1))};
    __syncwarp();
    UNROLL_FOR (int i = 0; i < N; ++i) sums[i] *= rows[Layout::row_of(i)].factor;
    store_query<ELEMENT, 0>(rows[0].to, p_.dims[operand], sums, 0);
    store_query<ELEMENT, 1>(rows[1].to, p_.dims[operand], sums, 0);
  }

  const BackwardParams& p_;
  BackwardPipeline<Config>& pipeline_;
  const int warpgroup_;
  PipelineState<Config::STAGES> state_;
  PipelineState<1> own_state_;
  Values own_stats_[2];
  Fragment own_[max(IN_REGISTERS, 1)];
  float first_sums_[SUMS_FIRST ? QK_DIM / 2 : 1], second_sums_[SUMS_SECOND ? V_DIM / 2 : 1];
};

}  // namespace sparge
