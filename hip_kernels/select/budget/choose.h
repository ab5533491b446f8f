// Chooses a head's blocks by priority, and writes the LUT. Mirrors host_ref/budget/select.py.
#pragma once
#include "attention/lut.h"
#include "common/histogram.h"
#include "select/budget/estimate.h"

namespace sparge {

constexpr int HEAD_THREADS = 1024;

// A histogram of one head's priorities, made by one workgroup.
struct HeadPriorities {
  Histogram<HEAD_THREADS, PRIORITIES> histogram;
  u16* priorities;
  int count;

  DEVICE HeadPriorities(const BudgetParams& p, int batch_head) : count(p.geometry.nq * p.pitch) {
    priorities = p.priorities + i64(batch_head) * count;
    group_barrier();
    constexpr int STEP = HEAD_THREADS * LANE_ITEMS;
    UNROLL_2_FOR (int first = thread_index() * LANE_ITEMS; first < count; first += STEP) {
      const BinRun run = *reinterpret_cast<const BinRun*>(priorities + first);
      UNROLL_FOR (int priority : run.items)
        if (priority != HIDDEN) histogram.add(priority);
    }
    histogram.finish();
  }

  DEVICE int visible() const { return histogram.at_least(HIDDEN + 1); }
};

DEVICE void place_density_levels(const BudgetParams& p, int batch_head) {
  constexpr float OCTAVES = 7;
  const HeadPriorities head(p, batch_head);
  const int level = thread_index();
  if (level >= DENSITY_LEVELS) return;
  const double density =
      level == DENSITY_LEVELS - 1 ? 1 : fast_exp2((level / (DENSITY_LEVELS - 1.f) - 1) * OCTAVES);
  const int cut = head.histogram.bin_for(max(int(density * head.visible()), 1));
  p.density_grid[i64(batch_head) * DENSITY_LEVELS + level] = {cut, head.histogram.at_least(cut)};
}

// The blocks of the last queries come on top of the budget if they would take more than half of it.
DEVICE int blocks_in_budget(const BudgetParams& p, int batch_head, int visible) {
  const int nq = p.geometry.nq;
  int last = 0;
  UNROLL_1_FOR (int m_block = thread_index(); m_block < nq; m_block += HEAD_THREADS)
    last += p.last_blocks[i64(batch_head) * nq + m_block];
  last = reduce_over_group<Sum, HEAD_THREADS>(last);
  const int on_top = last > p.goal * visible / 2 ? last : 0;
  return int(p.goal * (visible - on_top)) + on_top;
}

// Overwrites the priority of each kept block with FORCED, and all others with HIDDEN.
DEVICE void choose_in_head(const BudgetParams& p, int batch_head) {
  const HeadPriorities head(p, batch_head);
  const int visible = head.visible();
  const int asked = p.density_grid ? blocks_within(p, batch_head, visible)
                                   : blocks_in_budget(p, batch_head, visible);
  const int wanted = max(asked, head.histogram.at_least(FORCED));
  const auto mark = [&](int first, const Vector<int, LANE_ITEMS>& positions) {
    BinRun run;
    UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i) run[i] = positions[i] < wanted ? FORCED : HIDDEN;
    *reinterpret_cast<BinRun*>(head.priorities + first) = run;
  };
  head.histogram.partition(head.priorities, head.count, wanted, mark);
}

// One wave writes a Q block's map row, LUT row and count, and the log weights of its block means.
DEVICE void write_q_block(const BudgetParams& p, int index) {
  constexpr u16 HALF_MINUS_INFINITY = 0xfc00;
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const BlockInfo info = BlockInfo::of(g, q_block);
  const i64 start = i64(index) * g.nk, padded_start = i64(index) * p.pitch;
  const int count = write_lut_row(p.lut + start, g.nk, [&](int first) {
    const int block = first + lane_index(), real = min(block, g.nk - 1);
    const u16 log_weight = p.scores[start + real].log_weight_bits();
    const bool chosen = p.given_map ? p.given_map[start + real] : p.priorities[padded_start + real];
    const bool visible = info.is_visible(g, block);
    const bool kept = visible && (chosen || info.is_partial(g, block));
    if (block < g.nk) p.block_map[start + block] = kept;
    const bool uses_means = visible && !kept;
    if (block < p.pitch)
      p.log_weights[padded_start + block] = uses_means ? log_weight : HALF_MINUS_INFINITY;
    return kept;
  });
  if (lane_index() == 0) p.valid_block_num[index] = count;
}

}  // namespace sparge
