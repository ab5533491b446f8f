// The kernels that come before and after the main loops of the backward pass, in launch order.
#include "attention/lut.h"
#include "backward/output.h"
#include "backward/query_stats.h"
#include "backward/scheduler.h"

using namespace sparge;

KERNEL(clear_memory, ClearParams, GRADIENT_THREADS) {
  const i64 step = i64(p.groups) * GRADIENT_THREADS;
  for (i64 i = i64(group_index()) * GRADIENT_THREADS + thread_index(); i < p.count; i += step)
    p.vecs[i] = {};
}

// One wave marks the blocks of one LUT row. `encode_lut` then makes the transposed LUT.
KERNEL(transpose_lut, TransposeLutParams, WAVE) {
  const u32 row = group_index(), head = row / p.nq;
  LutWalk blocks(p.lut + i64(row) * p.nk, 0, uniform(clamp(p.valid_block_num[row], 0, p.nk)), p.nk);
  u8* const column = p.transposed_map + i64(head) * p.nk * p.nq + row % p.nq;
  for (int block; (block = blocks.next()) != LutWalk::END;)
    if (lane_index() == 0) column[i64(block) * p.nq] = 1;
}

KERNEL(find_query_stats, QueryStatsParams, SPAN* STATS_LANES) {
  write_query_stats<Config::ELEMENT>(p, group_index());
}

KERNEL(measure_own_blocks, BackwardParams, MEASURE_THREADS) {
  const int block = group_index() * MEASURE_THREADS + thread_index();
  if (block < p.blocks)
    p.queue.lengths[block] =
        p.owns_keys ? measure_own_block<true>(p, block) : measure_own_block<false>(p, block);
}

KERNEL(schedule_own_blocks, BackwardParams, QUEUE_THREADS) { write_queue(p); }

KERNEL(combine_gradients, BackwardParams, GRADIENT_THREADS) {
  const u32 groups = p.rows / COMBINED_ROWS, slot = group_index() / groups;
  const int first_row = group_index() % groups * COMBINED_ROWS;
  if (p.owns_keys) combine_rows<Config::ELEMENT, true>(p, slot, first_row);
  else combine_rows<Config::ELEMENT, false>(p, slot, first_row);
}

KERNEL(spread_mean_gradients, BackwardParams, GRADIENT_THREADS) {
  add_mean_gradients<Config::ELEMENT>(p, group_index());
}
