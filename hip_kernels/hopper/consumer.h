// The Hopper main loop. Each consumer warpgroup computes 64 queries of a row.
//
// The softmax of one tile runs under the weighted sum of the tile before it, also where that tile
// ends another row. Two warpgroups take turns on the tensor cores, so that one's softmax runs
// under the other's products as well.
#pragma once
#include "common/logits.h"
#include "common/skipping.h"
#include "hopper/output.h"
#include "hopper/pipeline.h"
#include "hopper/weighted_sum.h"

namespace sparge {

template <class Config>
class Consumer {
  static constexpr bool QUANTISED = Pipeline<Config>::QUANTISED;
  static constexpr int KEYS = Config::TILE_KEYS;
  static constexpr int Q_STEPS = Config::QK_DIM * Pipeline<Config>::BYTES / 2 / MMA_DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, QUANTISED>;
  using Dots = typename Logits<Config, Layout>::Dot[KEYS / 2];
  using Scores = float[KEYS / 2];
  using KvTile = TileOf<Config>;

 public:
  DEVICE Consumer(const AttentionParams& params, Pipeline<Config>& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), warpgroup_(warpgroup), logits_(params),
        softmax_(logits_.scale_left()) {
    clear_output();
  }

  DEVICE void run() {
    if (warpgroup_ == 1) pass_turn();
    Scores scores;
    Dots integers;
    Dots& dots = own_or_same(integers, scores);
    int k = next_slot();
    KvTile tile = pipeline_.tiles[k];
    open_row();
    start_dots(dots, k);
    await_multiplies<0>(dots);
    bool matters = weigh(scores, dots, k, tile);
    if (matters) sum_.take(scores, softmax_, true);

    for (;;) {
      k = next_slot();
      tile = pipeline_.tiles[k];
      if (has(tile, NO_MORE)) break;
      const bool new_row = has(tile, FIRST_OF_ROW);
      const Work old_work = work_;
      if (new_row) {
        totals_ = softmax_.finish();
        open_row();
      }

      await_turn();
      int v;
      if (matters) {
        start_dots(dots, k);
        v = next_slot();
        sum_.start(address_of(v));
        pass_turn();
        await_multiplies<1>(dots);
        matters = weigh(scores, dots, k, tile);
        keep_order();
        sum_.finish(address_of(v));
      } else {
        start_dots(dots, k);
        v = next_slot();
        pass_turn();
        await_multiplies<0>(dots);
        matters = weigh(scores, dots, k, tile);
      }
      pipeline_.slots[v].release();
      if (new_row) close_row(old_work);
      if (matters) sum_.take(scores, softmax_, new_row);
    }

    const int v = next_slot();
    if (matters) {
      sum_.start(address_of(v));
      sum_.finish(address_of(v));
    }
    totals_ = softmax_.finish();
    close_row(work_);
  }

 private:
  // Float dots turn into scores in place. Otherwise ptxas would spill.
  DEVICE static Dots& own_or_same(Dots& own, Scores& scores) {
    if constexpr (Config::QK_ELEMENT == Element::INT8) return own;
    else return scores;
  }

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

  DEVICE bool any_in_warpgroup(bool condition) {
    return any_lane(vote_at_named_barrier(3 + warpgroup_, WARPGROUP, condition));
  }

  DEVICE int next_slot() {
    const auto at = ring_.take();
    pipeline_.slots[at.slot].filled.wait(at.parity);
    return at.slot;
  }

  DEVICE u32 address_of(int slot) const { return pipeline_.matrix(slot).address; }

  DEVICE void open_row() {
    pipeline_.q.filled.wait(q_cursor_.take().parity);
    work_ = pipeline_.q_work;
    logits_.open_row(work_.row(p_));
    judge_.open_row(p_, work_.row(p_), logits_.scale_left());
    if constexpr (Config::Q_IN_REGISTERS) {
      // For ldmatrix, lanes 0 to 15 name the rows of the first 8 columns and the rest of the next.
      const int row = thread_index() / WAVE * 16 + lane_index() % 16;
      UNROLL for (int step = 0; step < Q_STEPS; ++step) {
        const int column = step * MMA_DEPTH + lane_index() / 16 * 8;
        q_[step] = RegisterOperand::load(pipeline_.q_matrix().address_of(row, column));
      }
    }
  }

  DEVICE void close_row(Work work) {
    store_output<Config>(p_, work, sum_.out, totals_);
    clear_output();
  }

  DEVICE void clear_output() {
    UNROLL for (float& x : sum_.out) x = 0;
  }

  DEVICE auto q_operand(int step) const {
    if constexpr (Config::Q_IN_REGISTERS) return q_[step];
    else return pipeline_.q_matrix().descriptor(warpgroup_ * MMA_ROWS, step * MMA_DEPTH);
  }

  // dots = q k^T
  DEVICE void start_dots(Dots& dots, int slot) {
    constexpr Element ELEMENT = Config::QK_ELEMENT;
    const auto k = pipeline_.matrix(slot);
    begin_multiplies();
    Mma<ELEMENT, KEYS, false, false>::run(dots, q_operand(0), k.descriptor(0, 0));
    UNROLL for (int step = 1; step < Q_STEPS; ++step)
      Mma<ELEMENT, KEYS, true, false>::run(dots, q_operand(step),
                                           k.descriptor(0, step * MMA_DEPTH));
    commit_multiplies();
  }

  // Frees what the finished dots were made from, and turns them into softmax weights, unless the
  // tile is to be skipped.
  DEVICE bool weigh(Scores& scores, const Dots& dots, int k, const KvTile& tile) {
    const KeyScales<Config, Layout> key_scales(pipeline_.key_scales[k]);
    const bool of_means = Config::STAND_INS && has(tile, OF_MEANS);
    if (!of_means) pipeline_.slots[k].release();
    if (has(tile, Config::Q_IN_REGISTERS ? FIRST_OF_ROW : LAST_OF_ROW)) pipeline_.q.release();
    logits_.transform(scores, dots, tile, key_scales);
    if constexpr (Config::STAND_INS) {
      if (of_means) {
        add_log_weights<Layout>(scores, pipeline_.log_weights[k], logits_.scale_left());
        pipeline_.slots[k].release();
      }
    }
    if (has(tile, NEEDS_MASK)) mask<Layout>(scores, tile, p_.geometry.sk);
    if (Config::SKIPS && !any_in_warpgroup(judge_.matters(scores))) return false;
    softmax_.update(scores);
    pin(scores);
    return true;
  }

  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  const int warpgroup_;
  Logits<Config, Layout> logits_;
  TileJudge<Config, Layout> judge_;
  Softmax softmax_;
  typename Softmax::Totals totals_;
  Cursor<Config::SLOTS> ring_;
  Cursor<1> q_cursor_;
  Work work_;
  RegisterOperand q_[Q_STEPS];
  WeightedSum<Config> sum_;
};

}  // namespace sparge
