// The kernels that prepare 8-bit attention, in launch order. Config is as for budget.hip, with
// FP8_PV and KEY_LISTS. Compile without FMA contraction, since they pool as well.
#include "quantize/quantize.h"

using namespace sparge;

// These two are for 16-bit inputs. The workgroups for any V come first, so that K stays in L2.
KERNEL(reduce_head_stats, QuantizeParams, POOL_THREADS) {
  constexpr Element ELEMENT = Config::ELEMENT;
  if constexpr (!is_byte(ELEMENT)) {
    const u32 each = p.geometry.batch * p.geometry.kv_heads * p.splits;
    const u32 step = group_index() / each + !Config::FP8_PV, index = group_index() % each;
    if (Config::FP8_PV && step == 0)
      reduce_stats<ELEMENT, Config::V_DIM, 2>(reload_params(p), index);
    else if (step == 1) reduce_stats<ELEMENT, Config::DIM, 0>(reload_params(p), index);
    else reduce_stats<ELEMENT, Config::DIM, 1>(reload_params(p), index);
  }
}

KERNEL(combine_head_stats, QuantizeParams, POOL_THREADS, 1) {
  const int v_index = group_index() - p.geometry.batch * p.geometry.kv_heads;
  if (v_index < 0) combine_qk_stats<Config::DIM>(p, group_index());
  else combine_v_stats<Config::V_DIM>(p, v_index);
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
