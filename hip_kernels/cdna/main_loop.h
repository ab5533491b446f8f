// The CDNA main loop. A workgroup computes one row, and each of its waves 32 of the queries.
//
// It takes scores^T = K Q^T and out^T += V^T weights^T. A lane then holds one query throughout, and
// the weights are already in the layout of an operand. While one of K and V is read from LDS, the
// other is replaced there. The exponentials run under the second product. What is left of the
// softmax runs under the products of another workgroup's wave on the same SIMD.
#pragma once
#include "cdna/staging.h"
#include "common/softmax.h"
#include "common/tiles.h"

namespace sparge {

template <class Config>
class MainLoop {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int KEYS = Config::TILE_KEYS, AHEAD = Config::READS_AHEAD;
  static constexpr int Q_STEPS = Config::QK_DIM / MMA_DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout>;
  using K = KeyTile<Config>;
  using V = ValueTile<Config>;
  using Scores = float[KEYS / 2];
  // gfx90a's MFMA takes denormals for zero, so float16 weights go to the top of their range.
  static constexpr int WEIGHT_EXPONENT = ELEMENT == Element::F16 ? 15 - Softmax::HEADROOM : 0;

 public:
  DEVICE MainLoop(const CdnaAttentionParams& params, const Row& row)
      : in_(params.operands), p_(params.common), g_(p_.geometry), row_(row), logits_{p_.scale},
        softmax_(logits_.scale_left()) {}

  DEVICE void run() {
    load_q();
    const int tokens = count_keys<Config::STAND_INS>(g_);
    const Head keys(in_.k, row_.batch, row_.kv_head(g_), tokens, in_.dim);
    const Head values(in_.v, row_.batch, row_.kv_head(g_), tokens, p_.v_dim);
    TileWalk<Config::STAND_INS, 1, KEYS> walk(p_, row_);
    Tile<1> tile = walk.next(g_), next = walk.next(g_);
    K k(keys, part(keys, tile));
    V v(values, part(values, tile));
    UNROLL for (int chore = 0; chore < K::CHORES; ++chore) k.do_chore(chore, part(keys, next));
    group_barrier();
    UNROLL for (int step = 0; step < AHEAD; ++step) operands_[step] = K::operand(step);

    // Past the row's end the walk gives empty tiles, whose loads touch no memory.
    for (bool last = false; !last;) {
      const Tile<1> after_next = walk.next(g_);
      Scores scores;
      multiply_keys(scores, v, part(values, next));
      logits_.transform(scores);
      if (tile.flags & NEEDS_MASK) mask<Layout>(scores, tile, g_.sk);
      if (Config::STAND_INS && (tile.flags & OF_MEANS))
        add_log_weights<Layout>(scores, log_weights_of(p_, map_row(p_, row_), tile),
                                logits_.scale_left());
      softmax_.follow_maxima(scores, offset_);
      offset_[0] -= WEIGHT_EXPONENT;
      if (softmax_.must_rescale()) rescale_output();
      add_weighted_values(scores, k, part(keys, after_next));
      last = tile.flags & LAST_OF_ROW;
      tile = next;
      next = after_next;
    }
    store_output();
  }

 private:
  DEVICE static Head::Run part(const Head& head, const Tile<1>& tile) {
    return head.run(tile.first_key[0], KEYS);
  }

  DEVICE void load_q() {
    const Head head(in_.q, row_.batch, row_.head, g_.sq, in_.dim);
    const int wave = uniform(thread_index() / WAVE);
    const Head::Run queries = head.run(row_.first_query(g_) + wave * MMA_SIDE, MMA_SIDE);
    UNROLL for (int step = 0; step < Q_STEPS; ++step)
      q_[step] = queries.load(head.offset(mma_row(), step * MMA_DEPTH + mma_half() * CELL));
  }

  // Calls `multiply(step, operand)` for each operand of the Current tile, and meanwhile brings the
  // `other` one into LDS. Reads run AHEAD steps early, straight into the other tile, so the barrier
  // that parts the two comes while there is still work in hand.
  template <class Current, int VECTOR_OPS, class Other, class Multiply>
  DEVICE void sweep(Other& other, const Head::Run& to_load, Multiply multiply) {
    constexpr int HANDOVER = Current::STEPS - AHEAD;
    constexpr int CHORES_IN_STEP = ceil_div(Other::CHORES, HANDOVER);
    static_assert(HANDOVER > 0 && Current::STEPS % AHEAD == 0);
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(1);
    __builtin_amdgcn_sched_barrier(0);
    UNROLL for (int step = 0; step < Current::STEPS; ++step) {
      Cell& operand = operands_[step % AHEAD];
      multiply(step, operand);
      UNROLL for (int chore = 0; chore < Other::CHORES; ++chore)
        if (chore / CHORES_IN_STEP == step) other.do_chore(chore, to_load);
      end_step<VECTOR_OPS>();
      if (step == HANDOVER) group_barrier();
      operand = step < HANDOVER ? Current::operand(step + AHEAD) : Other::operand(step - HANDOVER);
      __builtin_amdgcn_sched_barrier(0);
    }
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(0);
  }

  DEVICE void multiply_keys(Scores& scores, V& v, const Head::Run& next_values) {
    constexpr int VECTOR_OPS = 4;  // What a chore of V takes
    Accumulator sums[K::GROUPS] = {};
    sweep<K, VECTOR_OPS>(v, next_values, [&](int step, Cell keys) {
      multiply_add<ELEMENT>(sums[step % K::GROUPS], keys, q_[step / K::GROUPS]);
    });
    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i] = element(sums, i);
  }

  DEVICE void rescale_output() {
    UNROLL for (Accumulator& sums : out_) {
      pin(sums);
      float values[MMA_REGISTERS];
      UNROLL for (int i = 0; i < MMA_REGISTERS; ++i) values[i] = sums[i];
      softmax_.rescale(values);
      UNROLL for (int i = 0; i < MMA_REGISTERS; ++i) sums[i] = values[i];
      pin(sums);
    }
  }

  // A wave with a SIMD to itself has its sums in a second file of registers, which only MFMAs can
  // work on. Unpinned, LLVM before 22 copies them out for each tile, in case it must rescale.
  DEVICE static void pin(Accumulator& sums) {
    constexpr bool NEEDED = Config::WAVES_PER_SIMD == 1 && __clang_major__ < 22;
    if constexpr (NEEDED) asm volatile("" : "+a"(sums));
  }

  // Each 16 keys are weighed under the products of the 16 before them.
  DEVICE void add_weighted_values(Scores& scores, K& k, const Head::Run& next_keys) {
    constexpr int DEPTHS = KEYS / MMA_DEPTH, PAIRS = CELL / 2;
    Cell weights[DEPTHS];
    const auto weigh_pair = [&](int depth, int pair) {
      float* two = scores + depth * CELL + 2 * pair;
      UNROLL for (int i = 0; i < 2; ++i) softmax_.weigh(two[i], 0, offset_);
      weights[depth][pair] = pack<ELEMENT, true>(two[0], two[1]);  // The sum keeps any NaN.
    };
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) weigh_pair(0, pair);
    // A third of what a pair takes, with the slow exponentials among them
    constexpr int VECTOR_OPS = 3 * ceil_div(PAIRS, V::GROUPS);
    sweep<V, VECTOR_OPS>(k, next_keys, [&](int step, Cell values) {
      const int depth = step / V::GROUPS, group = step % V::GROUPS;
      multiply_add<ELEMENT>(out_[group], values, weights[depth]);
      UNROLL for (int pair = 0; pair < PAIRS; ++pair)
        if (depth + 1 < DEPTHS && pair * V::GROUPS / PAIRS == group) weigh_pair(depth + 1, pair);
    });
  }

  DEVICE void store_output() {
    const auto totals = softmax_.finish();
    const int query = row_.first_query(g_) + Layout::query(0);
    if (query >= g_.sq) return;
    const int token = output_token<Config::STAND_INS>(p_, row_, query);
    u16* const to = token_address(p_.out, row_.batch, row_.head, token) + V::first_column();
    UNROLL for (int panel = 0; panel < Config::V_DIM; panel += PANEL)
      UNROLL for (int column = panel; column < panel + PANEL / 2; column += CELL) {
        const auto value = [&](int i) {
          return element(out_, V::register_of(column + i)) * totals.inverse_sum[0];
        };
        Cell cell;
        UNROLL for (int i = 0; i < CELL; i += 2)
          cell[i / 2] = pack<ELEMENT>(value(i), value(i + 1));
        if (column < p_.v_dim - V::first_column()) *reinterpret_cast<Cell*>(to + column) = cell;
      }
    const float lse = totals.lse[0] - WEIGHT_EXPONENT * LN_2;
    if (p_.lse && mma_half() == 0)
      p_.lse[i64(row_.batch * g_.q_heads + row_.head) * g_.sq + token] = lse;
  }

  const CdnaOperands& in_;
  const AttentionParams& p_;
  const Geometry& g_;
  const Row row_;
  const ScaledLogits<Config::SCALE_IS_POSITIVE> logits_;
  Softmax softmax_;
  float offset_[Layout::ROWS];
  Cell q_[Q_STEPS], operands_[AHEAD];
  Accumulator out_[V::GROUPS] = {};
};

}  // namespace sparge
