// The kernels that prepare 8-bit attention, in launch order. Config is as for budget.hip, with
// WIDE_ELEMENT, the output's. Compile without FMA contraction, since they pool as well.
#include "quantize/quantize.h"

using namespace sparge;

// These two are for 16-bit inputs. The workgroups for K come first, and then those for V.
KERNEL(reduce_head_stats, QuantizeParams, POOL_THREADS) {
  if constexpr (!is_byte(Config::ELEMENT)) {
    const int v_index = group_index() - p.geometry.batch * p.geometry.kv_heads * p.splits;
    if (v_index < 0) survey_part<Config::ELEMENT, Config::DIM, false>(p, group_index());
    else survey_part<Config::ELEMENT, Config::V_DIM, true>(p, v_index);
  }
}

KERNEL(combine_head_stats, QuantizeParams, POOL_THREADS) {
  const int v_index = group_index() - p.geometry.batch * p.geometry.kv_heads;
  if (v_index < 0) join_survey<Config::DIM, false>(p, group_index());
  else join_survey<Config::V_DIM, true>(p, v_index);
}

// K comes first, then Q, and then V, whose short workgroups let the launch end evenly.
KERNEL(quantize_blocks, QuantizeParams, POOL_THREADS) {
  const Geometry& g = p.geometry;
  const int spans = g.batch * g.kv_heads * p.to.spans;
  const int q_index = group_index() - spans / (g.blkk / SPAN), v_index = q_index - count_rows(g);
  if (q_index < 0) quantize_block<Config, false>(p, group_index());
  else if (v_index < 0) quantize_block<Config, true>(p, q_index);
  else quantize_values<Config>(p, spans - 1 - v_index);  // Attention starts with the first heads.
}

// In their place, for FP8 inputs to Budget and Within, whose means need more bits.
KERNEL(widen_blocks, QuantizeParams, POOL_THREADS) {
  if constexpr (is_byte(Config::ELEMENT)) {
    constexpr int DIM = Config::DIM > Config::V_DIM ? Config::DIM : Config::V_DIM;
    const BlockOfSide at = BlockOfSide::of_group(p.geometry);
    widen_block<Config, DIM>(p, at.side, at.index);
  }
}
