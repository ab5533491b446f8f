// The Hopper main loop. Each consumer warpgroup computes 64 queries of a Q block.
//
// The softmax of tile i overlaps the PV of tile i - 1, even across Q blocks. With PINGPONG, two
// warpgroups alternate on the tensor cores, so one's softmax overlaps the other's GEMMs. With FP8
// the softmax takes longer than the GEMMs, so they alternate on its first half instead.
#pragma once
#include "attention/logits.h"
#include "attention/mask.h"
#include "attention/pv_skip.h"
#include "attention/sm90/integer_scores.h"
#include "attention/sm90/output.h"
#include "attention/sm90/pipeline.h"
#include "attention/sm90/pv.h"
#include "attention/sm90/speculative_softmax.h"
#include "attention/sm90/weight_operands.h"

namespace sparge {

template <class Config>
class Consumer {
  static constexpr bool FP8_PV = is_byte(Config::V_ELEMENT), INTEGER_EXP = HAS_INTEGER_EXP<Config>;
  static constexpr int KEYS = Config::TILE_KEYS, SCORES = KEYS / 2;  // Per thread
  static constexpr int Q_STEPS = QK_COLUMNS<Config> / MMA_DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax =
      conditional_t<FP8_PV, OnlineSoftmax<Layout, true>, SpeculativeSoftmax<Config::ELEMENT>>;
  using RawScores = typename Logits<Config, Layout>::RawScore[SCORES];
  using Scores = float[SCORES];
  using KvTile = TileOf<Config>;

 public:
  DEVICE Consumer(const AttentionParams& params, Pipeline<Config>& pipeline, int warpgroup)
      : p_(params), pipeline_(pipeline), warpgroup_(warpgroup), logits_(params),
        softmax_(logits_.softmax_scale()), pv_(shared_address(pipeline.ones)) {
    clear_output();
  }

  DEVICE void run() {
    if (warpgroup_ == 1) pingpong_arrive();
    int k = next_stage();
    begin_q_block();
    bool needs_pv = process_tile<false, true>(k);

    for (;;) {
      k = next_stage();
      const bool new_q_block = q_block_ended_;
      const Work old_work = work_;
      if (new_q_block) {
        if (has(pipeline_.tiles[k], END_OF_WORK)) break;
        finish_softmax();
        begin_q_block();
      }
      needs_pv = needs_pv ? process_tile<true>(k) : process_tile<false>(k);
      if (new_q_block) end_q_block(old_work);
      else if (needs_pv) pv_.rescale(softmax_);
    }

    if (WIDENS<Config>) wait_for_widened(true);
    else v_ = next_stage();
    if (needs_pv) {
      pv_.start(values());
      pv_.resume(values());
      pv_.finish(values());
    }
    finish_softmax();
    end_q_block(work_);
  }

 private:
  // A float S becomes logits in place. With a second array, ptxas would spill.
  DEVICE static RawScores& raw_storage(RawScores& int_scores, Scores& scores) {
    if constexpr (Config::QK_ELEMENT == Element::INT8) return int_scores;
    else return scores;
  }

  // The vote tells the compiler that the branch is warp-uniform.
  DEVICE static bool has(const KvTile& tile, int flags) { return any_lane(tile.flags & flags); }

  // ptxas hoists a wgmma_wait to the top of its basic block, above the work that should hide it. A
  // branch that is never taken ends the block, and using `results` keeps that work before it.
  // Consecutive fences need different values of `impossible_v_dim`.
  DEVICE void scheduling_fence(const float (&results)[Layout::ROWS], int impossible_v_dim) const {
    if (p_.v_dim == impossible_v_dim)
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};\ntrap;" : : "r"(0), "f"(results[0]),
                                                                 "f"(results[1]));
  }

  DEVICE void pingpong_wait() {
    if (Config::PINGPONG) bar_sync(1 + warpgroup_, 2 * WARPGROUP);
  }

  DEVICE void pingpong_arrive() {
    if (Config::PINGPONG) bar_arrive(2 - warpgroup_, 2 * WARPGROUP);
  }

  DEVICE bool any_in_warpgroup(bool condition) {
    return any_lane(bar_red_or(3 + warpgroup_, WARPGROUP, condition));
  }

  DEVICE int next_stage() { return state_.consumer_wait(pipeline_.stages); }

  // wgmma sees the producer's stores only after a proxy fence. In the producer, that would wait for
  // all its copies in flight.
  DEVICE void wait_for_widened(bool has_values) {
    if (has_values) v_ = next_stage();
    fence_proxy_async();
  }

  DEVICE u32 values() const { return pipeline_.values(v_).address; }

  DEVICE void begin_q_block() {
    pipeline_.q.full.wait(q_state_.advance().phase);
    work_ = pipeline_.q_work;
    logits_.begin_q_block(work_.q_block(p_));
    if constexpr (INTEGER_EXP)
      largest_key_scale_ = IntegerScores<Config>::largest_key_scale(logits_);
    pv_skip_.begin_q_block(p_, work_.q_block(p_), logits_.softmax_scale());
    if constexpr (Config::Q_IN_REGISTERS) {
      const int row = thread_index() / WAVE * 16;
      UNROLL_FOR (int step = 0; step < Q_STEPS; ++step)
        q_[step] = Fragment::ldmatrix(Fragment::address_in(pipeline_.q_matrix(), row, step));
    }
  }

  // The row sums of an integer exponential are complete only after the last PV.
  DEVICE void finish_softmax() {
    stats_ = INTEGER_EXP ? softmax_.finish_without_sums() : softmax_.finish();
    if constexpr (INTEGER_EXP)  // Passes on a NaN.
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
        pv_.row_sum[row] += 0 * logits_.shift(row);
  }

  DEVICE void end_q_block(Work work) {
    if constexpr (INTEGER_EXP)
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row) stats_.set_sum(row, pv_.row_sum[row]);
    if constexpr (Config::KEY_LISTS) {
      pipeline_.output.full.wait(output_state_.advance().phase);
      pipeline_.list_output.store(p_, work, pv_.out, stats_, pipeline_.output);
    } else {
      store_output<Config>(p_, work, pv_.out, stats_);
    }
    __syncwarp();  // Or ptxas would treat the whole loop as divergent.
    clear_output();
  }

  DEVICE void clear_output() {
    UNROLL_FOR (int i = 0; i < Config::V_DIM / 2; ++i) pv_.out[i] = 0;
    if constexpr (INTEGER_EXP)
      UNROLL_FOR (float& sum : pv_.row_sum) sum = 0;
  }

  DEVICE auto q_operand(int step) const {
    if constexpr (Config::Q_IN_REGISTERS) return q_[step];
    else return pipeline_.q_matrix().descriptor(warpgroup_ * MMA_ROWS, step * MMA_DEPTH);
  }

  // S = Q K^T
  DEVICE void issue_qk(RawScores& raw, int stage, const WeightOperands<Config>& weights) {
    constexpr Element QK = Config::QK_ELEMENT;
    const auto k = pipeline_.keys(stage);
    wgmma_fence();
    Wgmma<QK, KEYS, false, false>::run(raw, q_operand(0), k.descriptor(0, 0));
    UNROLL_FOR (int step = 1; step < Q_STEPS; ++step)
      Wgmma<QK, KEYS, true, false>::run(raw, q_operand(step), k.descriptor(0, step * MMA_DEPTH));
    weights.issue(raw);
    wgmma_commit();
  }

  // Computes this tile's P into `pv_`, and returns whether it needs PV. Meanwhile it runs the
  // previous tile's PV, if HAS_PV, and releases that tile's V.
  template <bool HAS_PV, bool IS_FIRST = false>
  DEVICE bool process_tile(int k) {
    Scores scores;
    RawScores int_scores;
    RawScores& raw = raw_storage(int_scores, scores);
    const WeightOperands<Config> weights(pipeline_, k, p_.scale);
    if (WIDENS<Config>) wait_for_widened(!IS_FIRST);
    if (!IS_FIRST && !FP8_PV) pingpong_wait();
    issue_qk(raw, k, weights);
    const KvTile tile = pipeline_.tiles[k];  // These are read late, so that QK need not wait.
    const KeyScales<Config, Layout> key_scales(pipeline_.key_scales[k]);
    if (!IS_FIRST && !WIDENS<Config>) v_ = next_stage();
    if (HAS_PV) pv_.start(values());
    if (!IS_FIRST) FP8_PV ? pingpong_wait() : pingpong_arrive();

    q_block_ended_ = has(tile, LAST_TILE);
    const bool is_weighted =
        HAS_WEIGHTS<Config> && !WEIGHS_BY_PRODUCT<Config> && has(tile, WEIGHTED_TILE);
    const bool needs_stage = is_weighted || IN_QUANTIZED_ROWS<Config>;  // For the logits
    const auto wait_qk = [&] {
      wgmma_wait<HAS_PV>(raw);
      constexpr int FREES_Q = Config::Q_IN_REGISTERS ? FIRST_TILE : LAST_TILE;
      if (!needs_stage) pipeline_.stages[k].release();
      if (INTEGER_EXP) pipeline_.q.release_if(tile.flags & FREES_Q);
      else if (has(tile, FREES_Q)) pipeline_.q.release();
    };
    const auto to_logits = [&] {
      logits_.transform(scores, raw, tile, key_scales);
      if (needs_stage) {
        if (is_weighted)
          add_log_weights<Layout>(scores, pipeline_.log_weights[k], logits_.softmax_scale());
        pipeline_.stages[k].release();
      }
      if constexpr (Config::TOKEN_MASK)
        if (has(tile, NEEDS_TOKEN_MASK))
          apply_token_mask<Config, Layout>(scores, tile, p_.geometry,
                                           QBlock::at(p_.geometry, opaque(work_.q_block(p_))),
                                           logits_.softmax_scale());
      if (has(tile, NEEDS_MASK)) mask<Layout>(scores, tile, p_.geometry.sk);
    };

    if constexpr (INTEGER_EXP) {
      IntegerScores<Config> integers(raw, logits_, key_scales);
      constexpr int SPECIAL = NEEDS_MASK | NEEDS_TOKEN_MASK | WEIGHTED_TILE;
      const bool is_too_coarse = !(integers.key_scale() <= largest_key_scale_);
      const bool is_special = any_lane(is_too_coarse | bool(tile.flags & SPECIAL));
      wait_qk();
      if (is_special) {
        to_logits();
        integers.replace(scores);
      }
      float tile_max[Layout::ROWS];
      integers.find_max(tile_max);
      if (Config::HAS_PVTHRESHD && !any_in_warpgroup(pv_skip_.max_needs_pv(tile_max)))
        return skip_tile<HAS_PV, IS_FIRST>();
      integer_exp<HAS_PV, IS_FIRST>(integers, tile_max, scores);
    } else {
      wait_qk();
      to_logits();
      if (Config::HAS_PVTHRESHD && !any_in_warpgroup(pv_skip_.needs_pv(scores)))
        return skip_tile<HAS_PV, IS_FIRST>();
      if constexpr (FP8_PV) {
        float offset[Layout::ROWS];
        softmax_.update_max(scores, offset);
        UNROLL_FOR (int i = 0; i < SCORES; ++i)
          scores[i] = softmax_.exponent(scores[i], offset[Layout::row_of(i)]);
        exp_8bit<HAS_PV, IS_FIRST>(scores);
      } else {
        exp_16bit<HAS_PV, IS_FIRST>(scores);
      }
    }
    return true;
  }

  // S stays in registers in case the speculation fails. So only EARLY_EXPS values of P fit before
  // the previous PV completes and frees its own P.
  template <bool HAS_PV, bool IS_FIRST>
  DEVICE void exp_16bit(Scores& scores) {
    SpeculativeExp<Softmax, SCORES> p(softmax_, scores);
    p.template compute<0, Config::EARLY_EXPS>();
    if (HAS_PV) {
      scheduling_fence(p.sums, 0);
      pv_.finish(values());
    }
    if (!IS_FIRST) pipeline_.stages[v_].release();
    p.template compute<Config::EARLY_EXPS, SCORES>();
    p.commit([&](const Scores& all) { pv_.pack_p(all, softmax_); });
  }

  // Interleaves the steps of the previous PV, after EARLY and LATE of a thread's exponentials.
  template <bool HAS_PV, bool IS_FIRST>
  DEVICE void exp_8bit(Scores& exponents) {
    constexpr int EARLY = KEYS * 7 / 64, LATE = KEYS * 3 / 8;
    const auto keep_before_wait = [&](int impossible_v_dim) {
      fence_operand(exponents);
      scheduling_fence(softmax_.sums(), impossible_v_dim);
    };
    exp<0, EARLY>(exponents);
    if (HAS_PV) keep_before_wait(1);
    if (!IS_FIRST) pingpong_arrive();
    if (HAS_PV) pv_.resume(values());
    exp<EARLY, LATE>(exponents);
    if (HAS_PV) {
      keep_before_wait(0);
      pv_.finish(values());
    }
    if (!IS_FIRST) pipeline_.stages[v_].release();
    exp<LATE, SCORES>(exponents);
    pv_.pack_p(exponents, softmax_);
  }

  // The rest of the previous PV runs under the conversions.
  template <bool HAS_PV, bool IS_FIRST, class Integers>
  DEVICE void integer_exp(const Integers& integers, const float (&tile_max)[Layout::ROWS],
                          Scores& bits) {
    if (HAS_PV) pv_.resume(values());
    softmax_.advance_max(tile_max);
    if (HAS_PV && Config::V_DIM > Config::PV_WIDTH) scheduling_fence(tile_max, 1);
    if (!IS_FIRST) pingpong_arrive();
    UNROLL_FOR (int i = 0; i < SCORES; ++i) bits[i] = integers.bits_of_p(i, softmax_);
    if (HAS_PV) {
      fence_operand(bits);
      scheduling_fence({bits[0], bits[SCORES - 1]}, 0);
      pv_.finish(values());
    }
    if (!IS_FIRST) pipeline_.stages[v_].release();
    pv_.pack_p(bits, softmax_);
  }

  template <bool HAS_PV, bool IS_FIRST>
  DEVICE bool skip_tile() {
    if (!IS_FIRST && FP8_PV) pingpong_arrive();
    if (HAS_PV) {
      pv_.resume(values());
      pv_.finish(values());
    }
    if (!IS_FIRST) pipeline_.stages[v_].release();
    return false;
  }

  template <int FIRST, int END>
  DEVICE void exp(Scores& scores) {
    UNROLL_FOR (int i = FIRST; i < END; ++i)
      scores[i] = softmax_.exp2_and_sum(scores[i], Layout::row_of(i));
  }

  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  const int warpgroup_;
  Logits<Config, Layout> logits_;
  PvSkip<Config, Layout> pv_skip_;
  Softmax softmax_;
  typename Softmax::RowStats stats_;
  PipelineState<Config::STAGES> state_;
  PipelineState<1> q_state_, output_state_;
  Work work_;
  float largest_key_scale_;
  bool q_block_ended_;
  int v_;  // The stage of the previous tile's V
  Fragment q_[Q_STEPS];
  PvAccumulator<Config, Softmax> pv_;
};

}  // namespace sparge
