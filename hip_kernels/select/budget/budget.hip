// The kernels of Budget and Within, in launch order. Config is as for blockmap.hip, with V_DIM.
#include "select/budget/choose.h"

using namespace sparge;

struct Widest {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int DIM = Config::DIM > Config::V_DIM ? Config::DIM : Config::V_DIM;
};

KERNEL(arrange_tokens, BudgetParams, POOL_THREADS) { arrange_block<Widest>(p); }
KERNEL(score_keys, BudgetParams, PRODUCT_THREADS, 2) { sweep_keys<Config>(p); }
KERNEL(rank_blocks, BudgetParams, WAVE) { rank_row(p, group_index()); }

// These three are for Within alone.
KERNEL(find_density_grid, BudgetParams, HEAD_THREADS, 1) { place_density_levels(p, group_index()); }
// Backward, since the last samples are still in the cache.
KERNEL(measure_samples, BudgetParams, WAVE) {
  const int samples = p.geometry.batch * p.geometry.q_heads * SAMPLES;
  measure_sample<Config::ELEMENT>(p, samples - 1 - group_index());
}
KERNEL(sum_errors, BudgetParams, SUM_THREADS) { sum_samples(p, group_index()); }

KERNEL(choose_blocks, BudgetParams, HEAD_THREADS, 1) { choose_in_head(p, group_index()); }
KERNEL(write_lut, BudgetParams, WAVE) { write_row(p, group_index()); }
