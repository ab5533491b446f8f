// How much error each block would leave if its means stood in for it.
// Mirrors host_ref/budget/rank.py, which gives the reasons.
#pragma once
#include "select/budget/arrange.h"
#include "select/budget/sweep.h"

namespace sparge {

constexpr int LEVELS = 4096, HIDDEN = 0, FORCED = LEVELS - 1;

// A pooled query against one K block.
struct alignas(8) BlockScore {
  float log_mass;
  u32 halves;  // Two float16

  DEVICE float log_unevenness() const { return unpack<Element::F16>(halves)[0]; }
  DEVICE float log_weight() const { return unpack<Element::F16>(halves)[1]; }
  DEVICE u16 log_weight_bits() const { return halves >> 16; }
};

DEVICE BlockScore score_block(const Geometry& g, const BlockWeights& block) {
  constexpr float BONUS_SHARE = 0.75f, MOST_BONUS = 8, EXPLAINED = 0.9f;
  float squares = 0;
  UNROLL for (float weight : block.weights) squares = fused_multiply_add(weight, weight, squares);
  squares = across_quarters<Sum>(squares) * block.inverse_mass * block.inverse_mass;
  const float log_keys = fast_log2(block.keys);
  const float shortfall = block.log_mass - block.mean_logit - log_keys;
  const float log_unevenness = fast_log2(squares - EXPLAINED * fast_reciprocal(block.keys)) / 2;
  const float bonus = confine(BONUS_SHARE * shortfall, 0, MOST_BONUS);
  const u32 halves = g.is_causal ? pack<Element::F16>(0, log_keys)
                                 : pack<Element::F16>(log_unevenness, log_keys + bonus);
  return {block.log_mass, halves};
}

template <class Config>
DEVICE void score_pooled_queries(const BudgetParams& p, const Sweep<Config>& sweep) {
  const Geometry& g = p.geometry;
  const Row& head = sweep.head;
  const Row first = {head.batch, head.head, sweep.first_row_of_group()};
  const auto pooled_query = [&](int own) {
    return token_address(p.sides[0].means, head.batch, head.head, lesser(sweep.row(own), g.nq - 1));
  };
  BlockScore* const scores = p.scores + i64(sweep.batch_head) * g.nq * g.nk;
  sweep.run(pooled_query, [&](int) { return KeyRange{0, g.sk}; },
            BlockInfo::of(g, first, Sweep<Config>::Rows::IN_GROUP),
            [&](int block, const typename Sweep<Config>::Results& results) {
    UNROLL for (int own = 0; own < Sweep<Config>::Rows::OWN; ++own) {
      const BlockScore score = score_block(g, results[own]);
      const int row = sweep.row(own);
      if (own_quarter() == 0 && row < g.nq) scores[row * g.nk + block] = score;
    }
  });
}

// One wave gives each block of a row its level.
DEVICE void rank_row(const BudgetParams& p, int index) {
  constexpr float LEVELS_IN_OCTAVE = 32, LEVEL_OF_ONE = 3072;
  const Geometry& g = p.geometry;
  const Row row = Row::at(g, index);
  const BlockInfo sight = BlockInfo::of(g, row);
  const BlockScore* const scores = p.scores + i64(index) * g.nk;
  const float* const log_spreads =
      p.sides[1].log_spread + i64(row.batch * g.kv_heads + row.kv_head(g)) * g.nk;
  const bool dense_row = p.sides[0].log_spread[index] == HOLDS_DENSE;
  u16* const levels = p.priorities + i64(index) * p.pitch;
  const float total = log_total(g, scores, sight);

  int best_level = HIDDEN, best_block = 0;
  UNROLL_BY(4) for (int block = lane_index(); block < p.pitch; block += WAVE) {
    const BlockScore score = scores[lesser(block, g.nk - 1)];
    const float log_spread = log_spreads[lesser(block, g.nk - 1)];
    const float log_error = score.log_mass - total + log_spread + score.log_unevenness();
    const int steps = confine(log_error * LEVELS_IN_OCTAVE + LEVEL_OF_ONE, HIDDEN + 1, FORCED - 1);
    const bool is_sink = g.is_causal && block == sight.sink_block(g);
    const bool forced = dense_row || log_spread == HOLDS_DENSE || sight.cuts(g, block) || is_sink;
    const int level = !sight.sees(g, block) ? HIDDEN : forced ? FORCED : steps;
    levels[block] = level;
    if (level > best_level) {
      best_level = level;
      best_block = block;
    }
  }
  const int best = reduce<Min>(best_level == reduce<Max>(best_level) ? best_block : g.nk);
  if (best_block == best && best_level != HIDDEN) levels[best] = FORCED;
}

}  // namespace sparge
