// The block-map kernels, in launch order. Config gives ELEMENT, and DIM: the head size rounded up
// to a multiple of 64. Compile without FMA contraction, or the host's bits will differ.
#include "select/pool.h"
#include "select/meansim/select.h"

using namespace sparge;

KERNEL(pool_blocks, BlockMapParams, POOL_THREADS) { pool_q_or_k<Config, false>(p); }

// With smooth_k, these three take its place.
KERNEL(pool_raw_keys, BlockMapParams, POOL_THREADS) {
  pool_block<Config, false>(p, false, group_index());
}
KERNEL(find_mean_key, BlockMapParams, POOL_THREADS) { average_keys<Config>(p); }
KERNEL(pool_smoothed, BlockMapParams, POOL_THREADS) { pool_q_or_k<Config, true>(p); }

KERNEL(score_blocks, BlockMapParams, SCORE_THREADS, 4) { score_tile<Config, LARGE_TILE_Q>(p); }
// Its smaller tiles are for a map whose large ones would not fill the chip.
KERNEL(score_few_blocks, BlockMapParams, SCORE_THREADS) { score_tile<Config, SMALL_TILE_Q>(p); }

KERNEL(select_blocks, BlockMapParams, WAVE) {
  extern SHARED Candidate cache[];
  select_row<false>(p, p.dense, group_index(), cache);
}
// In the place of both, for a map so small that a launch takes longer than scoring it.
KERNEL(score_and_select, BlockMapParams, WAVE) {
  extern SHARED Candidate cache[];
  score_row<Config::DIM>(p, group_index());
  select_row<false>(p, p.dense, group_index(), cache);
}
KERNEL(select_as_spargeattn, BlockMapParams, WAVE) {
  extern SHARED Candidate cache[];
  select_row<true>(p, p.dense, group_index(), cache);
}
