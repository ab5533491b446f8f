// The kernels of Budget and Within, in launch order. Config is as for blockmap.hip, with V_DIM.
#include "common/budget/choose.h"

using namespace sparge;

struct Widest {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int DIM = Config::DIM > Config::V_DIM ? Config::DIM : Config::V_DIM;
};

KERNEL(POOL_THREADS) arrange_tokens(const BudgetParams p) { arrange_block<Widest>(p); }
KERNEL(PRODUCT_THREADS) score_keys(const BudgetParams p) { score_pooled_queries<Config>(p); }
KERNEL(WAVE) rank_blocks(const BudgetParams p) { rank_row(p, group_index()); }

// These four are for Within alone.
SHARING_KERNEL(HEAD_THREADS, 1) find_rungs(const BudgetParams p) {
  place_rungs(p, group_index());
}
SHARING_KERNEL(PRODUCT_THREADS, 1) sample_queries(const BudgetParams p) {
  compute_samples<Config>(p);
}
// Backward, since the last samples are still in the cache.
KERNEL(WAVE) measure_samples(const BudgetParams p) {
  const int samples = p.geometry.batch * p.geometry.q_heads * SAMPLES;
  measure_sample<Config::ELEMENT>(p, samples - 1 - group_index());
}
KERNEL(SUM_THREADS) sum_errors(const BudgetParams p) { sum_samples(p, group_index()); }

SHARING_KERNEL(HEAD_THREADS, 1) choose_blocks(const BudgetParams p) {
  choose_in_head(p, group_index());
}
KERNEL(WAVE) write_rows(const BudgetParams p) { write_row(p, group_index()); }
