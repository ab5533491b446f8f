// The Hopper main loop. Each consumer warpgroup computes 64 queries of a row.
//
// The softmax of one tile runs under the weighted sum of the tile before it, also where that tile
// ends another row. Two warpgroups take turns on the tensor cores, so that one's softmax runs
// under the other's products as well.
#pragma once
#include "common/softmax.h"
#include "hopper/output.h"
#include "hopper/pipeline.h"

namespace sparge {

template <class Config>
class Consumer {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int KEYS = Config::TILE_KEYS, Q_STEPS = Config::QK_DIM / MMA_DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout>;
  using Scores = float[KEYS / 2];
  using KvTile = Tile<Pipeline<Config>::SPANS>;

 public:
  DEVICE Consumer(const AttentionParams& params, Pipeline<Config>& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), warpgroup_(warpgroup), logits_{params.scale},
        softmax_(logits_.scale_left()) {
    clear_output();
  }

  DEVICE void run() {
    if (warpgroup_ == 1) pass_turn();
    Scores scores;
    int k = next_slot();
    KvTile tile = pipeline_.tiles[k];
    open_row();
    start_scores(scores, k);
    await_multiplies<0>(scores);
    weigh(scores, k, tile);
    pack_weights(scores);

    for (;;) {
      k = next_slot();
      tile = pipeline_.tiles[k];
      if (has(tile, NO_MORE)) break;
      const bool new_row = has(tile, FIRST_OF_ROW);
      const int old_row = row_;
      if (new_row) {
        totals_ = softmax_.finish();
        open_row();
      }

      await_turn();
      start_scores(scores, k);
      const int v = next_slot();
      start_weighted_sum(v);
      pass_turn();

      await_multiplies<1>(scores);
      weigh(scores, k, tile);
      keep_order();
      await_multiplies<0>(out_);
      pipeline_.slots[v].release();
      if (new_row) close_row(old_row);
      else softmax_.rescale(out_);
      pack_weights(scores);
    }

    start_weighted_sum(next_slot());
    totals_ = softmax_.finish();
    await_multiplies<0>(out_);
    close_row(row_);
  }

 private:
  // The vote tells the compiler that the whole warp branches alike.
  DEVICE static bool has(const KvTile& tile, TileFlag flag) { return any_lane(tile.flags & flag); }

  // ptxas lifts a wait to the top of its basic block, above the exponentials that should hide it.
  // A branch that it cannot remove ends the block.
  DEVICE void keep_order() const {
    if (p_.v_dim == 0) asm volatile("trap;");
  }

  DEVICE void await_turn() {
    if (Config::TAKE_TURNS) wait_at_named_barrier(1 + warpgroup_, 2 * WARPGROUP);
  }

  DEVICE void pass_turn() {
    if (Config::TAKE_TURNS) arrive_at_named_barrier(2 - warpgroup_, 2 * WARPGROUP);
  }

  DEVICE int next_slot() {
    const auto at = ring_.take();
    pipeline_.slots[at.slot].filled.wait(at.parity);
    return at.slot;
  }

  DEVICE void open_row() {
    pipeline_.q.filled.wait(q_cursor_.take().parity);
    row_ = pipeline_.q_row;
    if constexpr (Config::Q_IN_REGISTERS) {
      // For ldmatrix, lanes 0 to 15 name the rows of the first 8 columns and the rest of the next.
      const int row = thread_index() / WAVE * 16 + lane_index() % 16;
      UNROLL for (int step = 0; step < Q_STEPS; ++step) {
        const int column = step * MMA_DEPTH + lane_index() / 16 * 8;
        q_[step] = RegisterOperand::load(pipeline_.q_matrix().swizzled_address(row, column));
      }
    }
  }

  DEVICE void close_row(int row) {
    store_output<Config>(p_, row, out_, totals_);
    clear_output();
  }

  DEVICE void clear_output() {
    UNROLL for (int i = 0; i < Config::V_DIM / 2; ++i) out_[i] = 0;
  }

  DEVICE auto q_operand(int step) const {
    if constexpr (Config::Q_IN_REGISTERS) return q_[step];
    else return pipeline_.q_matrix().descriptor(warpgroup_ * MMA_ROWS, step * MMA_DEPTH);
  }

  // scores = q k^T
  DEVICE void start_scores(Scores& scores, int slot) {
    const auto k = pipeline_.matrix(slot);
    begin_multiplies();
    Mma<ELEMENT, KEYS, false, false>::run(scores, q_operand(0), k.descriptor(0, 0));
    UNROLL for (int step = 1; step < Q_STEPS; ++step)
      Mma<ELEMENT, KEYS, true, false>::run(scores, q_operand(step),
                                           k.descriptor(0, step * MMA_DEPTH));
    commit_multiplies();
  }

  // out += weights v
  DEVICE void start_weighted_sum(int slot) {
    constexpr int WIDTH = Config::V_DIM % 128 ? 64 : 128;
    const auto v = pipeline_.matrix(slot);
    pin(out_);
    begin_multiplies();
    UNROLL for (int step = 0; step < KEYS / MMA_DEPTH; ++step)
      UNROLL for (int column = 0; column < Config::V_DIM; column += WIDTH)
        Mma<ELEMENT, WIDTH, true, true>::run(out_ + column / 2, weights_[step],
                                             v.descriptor(step * MMA_DEPTH, column));
    commit_multiplies();
  }

  // Frees what the finished scores were made from, and turns them into softmax weights.
  DEVICE void weigh(Scores& scores, int k, const KvTile& tile) {
    const bool of_means = Config::STAND_INS && has(tile, OF_MEANS);
    if (!of_means) pipeline_.slots[k].release();
    if (has(tile, Config::Q_IN_REGISTERS ? FIRST_OF_ROW : LAST_OF_ROW)) pipeline_.q.release();
    logits_.transform(scores);
    if constexpr (Config::STAND_INS) {
      if (of_means) {
        add_log_weights<Layout>(scores, pipeline_.log_weights[k], logits_.scale_left());
        pipeline_.slots[k].release();
      }
    }
    if (has(tile, NEEDS_MASK)) mask<Layout>(scores, tile, p_.geometry.sk);
    softmax_.update(scores);
    pin(scores);
  }

  DEVICE void pack_weights(const Scores& scores) {
    UNROLL for (int i = 0; i < KEYS / 4; ++i)
      weights_[i / 4].pairs[i % 4] = pack<ELEMENT>(scores[2 * i], scores[2 * i + 1]);
  }

  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  const int warpgroup_;
  const ScaledLogits<Config::SCALE_IS_POSITIVE> logits_;
  Softmax softmax_;
  typename Softmax::Totals totals_;
  Cursor<Config::SLOTS> ring_;
  Cursor<1> q_cursor_;
  int row_;
  RegisterOperand q_[Q_STEPS], weights_[KEYS / MMA_DEPTH];
  float out_[Config::V_DIM / 2];
};

}  // namespace sparge
