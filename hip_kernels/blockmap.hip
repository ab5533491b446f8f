// The block-map kernels, in launch order. Config gives ELEMENT, and DIM: the head size rounded up
// to a multiple of 64. Compile without FMA contraction, or the host's bits will differ.
#include "common/pool.h"
#include "common/select.h"

using namespace sparge;

KERNEL(POOL_THREADS) pool_blocks(const BlockMapParams p) { pool_q_or_k<Config, false>(p); }

// With smooth_k, these three take its place.
KERNEL(POOL_THREADS) pool_raw_keys(const BlockMapParams p) {
  pool_block<Config, false>(p, false, group_index());
}
KERNEL(POOL_THREADS) find_mean_key(const BlockMapParams p) { average_keys<Config>(p); }
KERNEL(POOL_THREADS) pool_smoothed(const BlockMapParams p) { pool_q_or_k<Config, true>(p); }

SHARING_KERNEL(SCORE_THREADS, 4) score_blocks(const BlockMapParams p) { score_tile<Config>(p); }

KERNEL(WAVE) select_blocks(const BlockMapParams p) {
  extern SHARED Candidate cache[];
  select_row<false>(p, p.dense, group_index(), cache);
}
KERNEL(WAVE) select_as_spargeattn(const BlockMapParams p) {
  extern SHARED Candidate cache[];
  select_row<true>(p, p.dense, group_index(), cache);
}
