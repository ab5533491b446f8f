// The Hopper main loop. Each consumer warpgroup computes 64 queries of a row.
//
// The softmax of one tile starts under the weighted sum of the tile before it, also where that tile
// ends another row. Two warpgroups take turns on the tensor cores, so that one's softmax runs
// under the other's products. In 8 bits the softmax is the longer part, so they take turns at its
// first half, and do not both want the same unit at once.
#pragma once
#include "attention/logits.h"
#include "attention/mask.h"
#include "attention/pv_skip.h"
#include "attention/sm90/guess.h"
#include "attention/sm90/integer_scores.h"
#include "attention/sm90/output.h"
#include "attention/sm90/pipeline.h"
#include "attention/sm90/weighted_sum.h"

namespace sparge {

template <class Config>
class Consumer {
  static constexpr bool QUANTIZED = Pipeline<Config>::QUANTIZED;
  static constexpr int KEYS = Config::TILE_KEYS, SCORES = KEYS / 2;  // Of a thread
  static constexpr int Q_STEPS = Config::QK_DIM * Pipeline<Config>::BYTES / 2 / MMA_DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax = Either<QUANTIZED, OnlineSoftmax<Layout, true>, GuessingSoftmax<Config::ELEMENT>>;
  using Dots = typename Logits<Config, Layout>::Dot[SCORES];
  using Scores = float[SCORES];
  using KvTile = TileOf<Config>;

 public:
  DEVICE Consumer(const AttentionParams& params, Pipeline<Config>& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), warpgroup_(warpgroup), logits_(params),
        softmax_(logits_.scale_left()) {
    clear_output();
  }

  DEVICE void run() {
    if (warpgroup_ == 1) pass_turn();
    int k = next_slot();
    open_row();
    bool matters = take_tile<false, true>(k);

    for (;;) {
      k = next_slot();
      const bool new_row = row_has_ended_;
      const Work old_work = work_;
      if (new_row) {
        if (has(pipeline_.tiles[k], NO_MORE)) break;
        totals_ = softmax_.finish();
        open_row();
      }
      matters = matters ? take_tile<true>(k) : take_tile<false>(k);
      if (new_row) close_row(old_work);
      else if (matters) sum_.rescale(softmax_);
    }

    v_ = next_slot();
    if (matters) {
      sum_.start(values());
      sum_.go_on(values());
      sum_.finish(values());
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
  DEVICE static bool has(const KvTile& tile, int flags) { return any_lane(tile.flags & flags); }

  // ptxas lifts a wait to the top of its basic block, above the work that should hide it. A branch
  // that is never taken ends the block, and using that work's results keeps the work before it.
  // Branches in a row need different conditions.
  DEVICE void keep_order(const float (&results)[Layout::ROWS], int no_v_dim) const {
    if (p_.v_dim == no_v_dim)
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};\ntrap;" ::"r"(0), "f"(results[0]),
                   "f"(results[1]));
  }

  DEVICE void await_turn() {
    if (Config::PINGPONG) wait_at_named_barrier(1 + warpgroup_, 2 * WARPGROUP);
  }

  DEVICE void pass_turn() {
    if (Config::PINGPONG) arrive_at_named_barrier(2 - warpgroup_, 2 * WARPGROUP);
  }

  DEVICE bool any_in_warpgroup(bool condition) {
    return any_lane(vote_at_named_barrier(3 + warpgroup_, WARPGROUP, condition));
  }

  DEVICE int next_slot() { return ring_.take_filled(pipeline_.slots); }

  DEVICE u32 values() const { return pipeline_.matrix(v_).address; }

  DEVICE void open_row() {
    pipeline_.q.filled.wait(q_cursor_.take().parity);
    work_ = pipeline_.q_work;
    logits_.open_row(work_.row(p_));
    judge_.open_row(p_, work_.row(p_), logits_.scale_left());
    if constexpr (Config::Q_IN_REGISTERS) {
      const int row = thread_index() / WAVE * 16;
      UNROLL for (int step = 0; step < Q_STEPS; ++step)
        q_[step] =
            RegisterOperand::load(RegisterOperand::address_in(pipeline_.q_matrix(), row, step));
    }
  }

  DEVICE void close_row(Work work) {
    store_output<Config>(p_, work, sum_.out, totals_);
    __syncwarp();  // Or ptxas would take the whole loop for divergent.
    clear_output();
  }

  DEVICE void clear_output() {
    UNROLL for (int i = 0; i < Config::V_DIM / 2; ++i) sum_.out[i] = 0;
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

  // Leaves a tile's weights with `sum_`, and returns whether it matters. Meanwhile the tile before
  // it is released, and with SUMS added to the output.
  template <bool SUMS, bool IS_FIRST = false>
  DEVICE bool take_tile(int k) {
    Scores scores;
    Dots own_dots;
    Dots& dots = own_or_same(own_dots, scores);
    const KeyScales<Config, Layout> key_scales(pipeline_.key_scales[k]);
    if (!IS_FIRST && !QUANTIZED) await_turn();
    start_dots(dots, k);
    const KvTile tile = pipeline_.tiles[k];  // Only now, so that the products need not wait for it
    if (!IS_FIRST) v_ = next_slot();
    if (SUMS) sum_.start(values());
    if (!IS_FIRST) QUANTIZED ? await_turn() : pass_turn();

    row_has_ended_ = has(tile, LAST_OF_ROW);
    const bool of_means = Config::BLOCK_MEANS && has(tile, OF_MEANS);
    const auto await_dots = [&] {
      await_multiplies<SUMS>(dots);
      if (!of_means) pipeline_.slots[k].release();
      if (has(tile, Config::Q_IN_REGISTERS ? FIRST_OF_ROW : LAST_OF_ROW)) pipeline_.q.release();
    };
    const auto to_logits = [&] {
      logits_.transform(scores, dots, tile, key_scales);
      if (of_means) {
        add_log_weights<Layout>(scores, pipeline_.log_weights[k], logits_.scale_left());
        pipeline_.slots[k].release();
      }
      if (has(tile, NEEDS_MASK)) mask<Layout>(scores, tile, p_.geometry.sk);
    };

    if constexpr (IntegerScores<Config>::APPLY) {
      IntegerScores<Config> integers(dots, logits_, key_scales);
      const bool is_special =
          any_lane(integers.are_coarse() | bool(tile.flags & (NEEDS_MASK | OF_MEANS)));
      await_dots();
      if (is_special) {
        to_logits();
        integers.replace(scores);
      }
      float top[Layout::ROWS];
      integers.find_maxima(top);
      if (Config::HAS_PVTHRESHD && !any_in_warpgroup(judge_.maxima_matter(top)))
        return drop_tile<SUMS, IS_FIRST>();
      softmax_.move_references(top);
      UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = integers.exponent(i, softmax_);
      weigh_in_8_bits<SUMS, IS_FIRST>(scores);
    } else {
      await_dots();
      to_logits();
      if (Config::HAS_PVTHRESHD && !any_in_warpgroup(judge_.matters(scores)))
        return drop_tile<SUMS, IS_FIRST>();
      if constexpr (QUANTIZED) {
        float offset[Layout::ROWS];
        softmax_.follow_maxima(scores, offset);
        UNROLL for (int i = 0; i < SCORES; ++i)
          scores[i] = softmax_.exponent(scores[i], offset[Layout::row_of(i)]);
        weigh_in_8_bits<SUMS, IS_FIRST>(scores);
      } else {
        weigh_in_16_bits<SUMS, IS_FIRST>(scores);
      }
    }
    return true;
  }

  // The scores stay, in case of a wrong guess. So only a few weights find registers before the sum
  // of the tile before is done with its own.
  template <bool SUMS, bool IS_FIRST>
  DEVICE void weigh_in_16_bits(Scores& scores) {
    GuessedWeights<Softmax, SCORES> weights(softmax_, scores);
    weights.template find<0, Config::EARLY_EXPS>();
    if (SUMS) {
      keep_order(weights.sums, 0);
      sum_.finish(values());
    }
    if (!IS_FIRST) pipeline_.slots[v_].release();
    weights.template find<Config::EARLY_EXPS, SCORES>();
    weights.hand_over([&](const Scores& all) { sum_.take(all, softmax_); });
  }

  // The steps of the sum go among the exponentials, after EARLY and LATE of a thread's.
  template <bool SUMS, bool IS_FIRST>
  DEVICE void weigh_in_8_bits(Scores& exponents) {
    constexpr int EARLY = KEYS * 7 / 64, LATE = KEYS * 3 / 8;
    const auto keep_before_wait = [&](int no_v_dim) {
      pin(exponents);
      keep_order(softmax_.sums(), no_v_dim);
    };
    weigh<0, EARLY>(exponents);
    if (SUMS) keep_before_wait(1);
    if (!IS_FIRST) pass_turn();
    if (SUMS) sum_.go_on(values());
    weigh<EARLY, LATE>(exponents);
    if (SUMS) {
      keep_before_wait(0);
      sum_.finish(values());
    }
    if (!IS_FIRST) pipeline_.slots[v_].release();
    weigh<LATE, SCORES>(exponents);
    sum_.take(exponents, softmax_);
  }

  template <bool SUMS, bool IS_FIRST>
  DEVICE bool drop_tile() {
    if (!IS_FIRST && QUANTIZED) pass_turn();
    if (SUMS) {
      sum_.go_on(values());
      sum_.finish(values());
    }
    if (!IS_FIRST) pipeline_.slots[v_].release();
    return false;
  }

  template <int FIRST, int END>
  DEVICE void weigh(Scores& scores) {
    UNROLL for (int i = FIRST; i < END; ++i)
      scores[i] = softmax_.add_weight(scores[i], Layout::row_of(i));
  }

  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  const int warpgroup_;
  Logits<Config, Layout> logits_;
  TileJudge<Config, Layout> judge_;
  Softmax softmax_;
  typename Softmax::Totals totals_;
  Cursor<Config::STAGES> ring_;
  Cursor<1> q_cursor_;
  Work work_;
  bool row_has_ended_;
  int v_;  // The slot of the values of the tile before
  RegisterOperand q_[Q_STEPS];
  WeightedSum<Config> sum_;
};

}  // namespace sparge
