// The kernels of Budget and Within, in launch order. Config is as for blockmap.hip, with V_DIM,
// and IN_PLACE if K and V are not copied.
#include "select/budget/choose.h"

using namespace sparge;

KERNEL(arrange_tokens, BudgetParams, POOL_THREADS) { arrange_block<Config>(p); }

// These three are for Within alone.
KERNEL(survey_values, BudgetParams, SURVEY_THREADS) {
  const Outliers outliers(p, group_index());
  list_outliers(p, group_index(), outliers);
  draw_columns<Config>(p, group_index(), outliers);
}
KERNEL(find_exposures, BudgetParams, MMA_THREADS) { write_exposures<Config>(p); }
KERNEL(draw_samples, BudgetParams, SAMPLES) { draw_queries(p, group_index()); }

// Samples and mean queries share a launch, so that K is read from memory once.
KERNEL(score_keys, BudgetParams, MMA_THREADS, 2) {
  const KeyLoop<Config> loop(p, p.sampled ? SAMPLES : 0);
  if (loop.has_samples) compute_samples(p, loop);
  else score_pooled_queries(p, loop);
}
KERNEL(rank_blocks, BudgetParams, WAVE) { rank_q_block(p, group_index()); }

// These three are for Within alone too.
KERNEL(find_density_grid, BudgetParams, HEAD_THREADS, 1) { place_density_levels(p, group_index()); }
// In reverse order, since the last samples are still in the cache.
KERNEL(measure_samples, BudgetParams, WAVE) {
  const int samples = p.geometry.batch * p.geometry.q_heads * SAMPLES;
  measure_sample<Config::ELEMENT>(p, samples - 1 - group_index());
}
KERNEL(sum_errors, BudgetParams, SUM_THREADS) { sum_samples(p, group_index()); }

KERNEL(choose_blocks, BudgetParams, HEAD_THREADS, 1) { choose_in_head(p, group_index()); }
KERNEL(write_lut, BudgetParams, WAVE) { write_q_block(p, group_index()); }
