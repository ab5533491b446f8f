// The block-map kernels, in launch order. Config gives ELEMENT, PAGED, and DIM: the head size
// rounded up to a multiple of 64. Compile without FMA contraction, or the host's bits will differ.
#include "select/meansim/select.h"
#include "select/pool.h"

using namespace sparge;

// Ten workgroups on an SM hide more latency, and leave enough registers for these inputs.
KERNEL(pool_blocks, BlockMapParams, POOL_THREADS, Config::DIM <= 128 && !Config::PAGED ? 10 : 0) {
  pool_q_or_k<Config, false>(p);
}

// With smooth_k, these three replace pool_blocks.
KERNEL(pool_raw_keys, BlockMapParams, POOL_THREADS) {
  pool_block<Config, false>(p, false, group_index());
}
KERNEL(find_mean_key, BlockMapParams, POOL_THREADS) { average_keys<Config>(p); }
KERNEL(pool_smoothed, BlockMapParams, POOL_THREADS) { pool_q_or_k<Config, true>(p); }

KERNEL(score_blocks, BlockMapParams, SCORE_THREADS, LARGE_TILE_GROUPS) {
  score_tile<Config, LARGE_TILE_Q, LARGE_TILE_K>(p);
}
// With smaller tiles, for a map whose large tiles would not fill the chip.
KERNEL(score_few_blocks, BlockMapParams, SCORE_THREADS) {
  score_tile<Config, SMALL_TILE_Q, SMALL_TILE_K>(p);
}

// The last rows come first, while their scores are still in L2.
KERNEL(select_blocks, BlockMapParams, WAVE) {
  select_q_block<Config, true>(p, p.dense, p.geometry.q_blocks - 1 - group_index());
}
// For rows that are too long to be cached in shared memory.
KERNEL(select_in_place, BlockMapParams, WAVE) {
  select_q_block<Config, false>(p, p.dense, p.geometry.q_blocks - 1 - group_index());
}
// Both in one kernel, for a map so small that a launch takes longer than scoring it.
KERNEL(score_and_select, BlockMapParams, WAVE) {
  score_q_block<Config::DIM>(p, group_index());
  select_q_block<Config, true>(p, p.dense, group_index());
}
