// Ranks blocks by the error expected from replacing each with its block means.
// Mirrors host_ref/budget/rank.py, which gives the reasons.
#pragma once
#include "select/budget/arrange.h"
#include "select/budget/block_softmax.h"
#include "select/queries.h"

namespace sparge {

constexpr int PRIORITIES = 4096, HIDDEN = 0, FORCED = PRIORITIES - 1;

// A Q block's mean query against one K block.
struct alignas(8) BlockScore {
  float lse;
  u32 halves;  // Two float16

  DEVICE float log_unevenness() const { return unpack<Element::F16>(halves)[0]; }
  DEVICE float log_weight() const { return unpack<Element::F16>(halves)[1]; }
  DEVICE u16 log_weight_bits() const { return halves >> 16; }
};

DEVICE BlockScore score_block(const Geometry& g, const BlockSoftmax& block) {
  constexpr float BONUS_SHARE = 0.75f, MAX_BONUS = 8, EXPLAINED = 0.9f;
  float squares = 0;
  UNROLL_FOR (float x : block.p) squares = fma(x, x, squares);
  squares = reduce_quarters<Sum>(squares) * block.inverse_sum * block.inverse_sum;
  const float log_keys = fast_log2(block.keys);
  const float shortfall = block.lse - block.mean_logit - log_keys;
  const float log_unevenness = fast_log2(squares - EXPLAINED * fast_reciprocal(block.keys)) / 2;
  const float bonus = fclamp(BONUS_SHARE * shortfall, 0, MAX_BONUS);
  const u32 halves = g.is_causal ? pack<Element::F16>(0, log_keys)
                                 : pack<Element::F16>(log_unevenness, log_keys + bonus);
  return {block.lse, halves};
}

template <class Config>
DEVICE void score_pooled_queries(const BudgetParams& p, const KeyLoop<Config>& loop) {
  const Geometry& g = p.geometry;
  const QBlock& head = loop.head;
  const QBlock first = {head.batch, head.head, loop.first_row_of_group()};
  const auto pooled_query = [&](int r) {
    return token_address(p.sides[0].means, head.batch, head.head, min(loop.row(r), g.nq - 1));
  };
  BlockScore* const scores = p.scores + i64(loop.batch_head) * g.nq * g.nk;
  const BlockInfo info =
      BlockInfo::of_several<Config::TOKEN_MASK>(g, first, KeyLoop<Config>::Rows::IN_GROUP);
  const auto all_keys = [&](int) { return KeyRange{0, g.sk}; };
  loop.run(pooled_query, all_keys, info, [&](int block, const BlockSoftmax* results) {
    UNROLL_FOR (int r = 0; r < KeyLoop<Config>::Rows::LANE_ROWS; ++r) {
      const BlockScore score = score_block(g, results[r]);
      const int row = loop.row(r);
      if (lane_quarter() == 0 && row < g.nq) scores[row * g.nk + block] = score;
    }
  });
}

// One wave gives each K block of one Q block its priority.
DEVICE void rank_q_block(const BudgetParams& p, int index) {
  constexpr float STEPS_IN_OCTAVE = 32, PRIORITY_OF_ONE = 3072, OUTLIER_POWER = 0.75f;
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const BlockInfo info = BlockInfo::of(g, q_block);
  const BlockScore* const scores = p.scores + i64(index) * g.nk;
  const i64 first_k_block = q_block.batch_kv_head(g) * g.nk;
  const bool is_last = holds_last_queries(g, q_block, p.dense_last_queries);
  const bool is_dense_q = is_last || p.sides[0].log_deviation[index] == HOLDS_DENSE;
  u16* const priorities = p.priorities + i64(index) * p.pitch;
  const float total = row_lse(g, scores, info);

  int best_priority = HIDDEN, best_block = 0, visible = 0;
  UNROLL_4_FOR (int block = lane_index(); block < p.pitch; block += WAVE) {
    const BlockScore score = scores[min(block, g.nk - 1)];
    const i64 k_block = first_k_block + min(block, g.nk - 1);
    const float log_deviation = p.sides[1].log_deviation[k_block];
    float log_error = score.lse - total + log_deviation + score.log_unevenness();
    if (p.log_excess) log_error += OUTLIER_POWER * p.log_excess[k_block];
    const int steps = fclamp(log_error * STEPS_IN_OCTAVE + PRIORITY_OF_ONE, HIDDEN + 1, FORCED - 1);
    const bool is_sink = g.is_causal && block == info.sink_block(g);
    const bool forced =
        is_dense_q || log_deviation == HOLDS_DENSE || info.is_partial(g, block) || is_sink;
    const int priority = !info.is_visible(g, block) ? HIDDEN : forced ? FORCED : steps;
    priorities[block] = priority;
    visible += priority != HIDDEN;
    if (priority > best_priority) {
      best_priority = priority;
      best_block = block;
    }
  }
  const int best = reduce<Min>(best_priority == reduce<Max>(best_priority) ? best_block : g.nk);
  if (best_block == best && best_priority != HIDDEN) priorities[best] = FORCED;
  visible = sum_lanes(visible);
  if (lane_index() == 0) p.last_blocks[index] = is_last ? visible : 0;
}

}  // namespace sparge
