// The kernels that prepare 8-bit attention, in launch order. Config is as for budget.hip, with
// FP8_PV and KEY_LISTS. Compile without FMA contraction, since they pool as well.
#include "quantize/quantize.h"

using namespace sparge;

// These two are for 16-bit inputs. The workgroups for K come first, and then any for V.
KERNEL(reduce_head_stats, QuantizeParams, POOL_THREADS) {
  if constexpr (!is_byte(Config::ELEMENT)) {
    const int v_index = group_index() - p.geometry.batch * p.geometry.kv_heads * p.splits;
    if (v_index < 0) reduce_stats<Config::ELEMENT, Config::DIM, false>(p, group_index());
    else reduce_stats<Config::ELEMENT, Config::V_DIM, true>(p, v_index);
  }
}

KERNEL(combine_head_stats, QuantizeParams, POOL_THREADS) {
  const int v_index = group_index() - p.geometry.batch * p.geometry.kv_heads;
  if (v_index < 0) combine_stats<Config::DIM, false>(p, group_index());
  else combine_stats<Config::V_DIM, true>(p, v_index);
}

// K comes first, then Q, and then V, whose short workgroups let the launch end evenly.
KERNEL(quantize_blocks, QuantizeParams, POOL_THREADS) {
  const Geometry& g = p.geometry;
  const int spans = g.batch * g.kv_heads * p.to.spans;
  const int q_index = group_index() - spans / (g.blkk / SPAN), v_index = q_index - g.q_blocks;
  if (q_index < 0) quantize_block<Config, false>(reload_params(p), group_index());
  else if (v_index < 0) quantize_block<Config, true>(reload_params(p), q_index);
  else if constexpr (Config::FP8_PV)  // First heads last, to stay in L2
    quantize_values<Config>(reload_params(p), spans - 1 - v_index);
}
