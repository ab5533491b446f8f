// The choice among all blocks of a head, and the rows that it leaves.
// Mirrors host_ref/budget/method.py.
#pragma once
#include "select/budget/estimate.h"
#include "select/budget/histogram.h"
#include "attention/lut.h"

namespace sparge {

constexpr int HEAD_THREADS = 1024;

// The levels of one head, counted by one workgroup.
struct HeadLevels {
  Histogram<HEAD_THREADS, LEVELS> histogram;
  u16* levels;
  int count;

  DEVICE HeadLevels(const BudgetParams& p, int batch_head) : count(p.geometry.nq * p.pitch) {
    levels = p.priorities + i64(batch_head) * count;
    group_barrier();
    constexpr int STEP = HEAD_THREADS * RUN;
    UNROLL_BY(2) for (int first = thread_index() * RUN; first < count; first += STEP) {
      const LevelRun run = *reinterpret_cast<const LevelRun*>(levels + first);
      UNROLL for (int level : run.items)
        if (level != HIDDEN) histogram.add(level);
    }
    histogram.finish();
  }

  DEVICE int visible() const { return histogram.at_least(HIDDEN + 1); }
};

DEVICE void place_density_levels(const BudgetParams& p, int batch_head) {
  constexpr float OCTAVES = 7;
  const HeadLevels head(p, batch_head);
  const int rung = thread_index();
  if (rung >= DENSITY_LEVELS) return;
  const double density = rung == DENSITY_LEVELS - 1 ? 1 : fast_exp2((rung / (DENSITY_LEVELS - 1.f) - 1) * OCTAVES);
  const int level = head.histogram.level_for(greater(int(density * head.visible()), 1));
  p.density_grid[i64(batch_head) * DENSITY_LEVELS + rung] = {level, head.histogram.at_least(level)};
}

// Leaves FORCED in the place of each kept block's level, and HIDDEN in that of any other.
DEVICE void choose_in_head(const BudgetParams& p, int batch_head) {
  const HeadLevels head(p, batch_head);
  const int visible = head.visible();
  const int asked = p.density_grid ? blocks_within(p, batch_head, visible) : int(p.goal * visible);
  const int wanted = greater(asked, head.histogram.at_least(FORCED));
  const auto mark = [&](int first, const Vector<int, RUN>& places) {
    LevelRun run;
    UNROLL for (int i = 0; i < RUN; ++i) run[i] = places[i] < wanted ? FORCED : HIDDEN;
    *reinterpret_cast<LevelRun*>(head.levels + first) = run;
  };
  head.histogram.partition(head.levels, head.count, wanted, mark);
}

// One wave writes a row's map, LUT and count, and the weights of its stand-ins.
DEVICE void write_row(const BudgetParams& p, int index) {
  constexpr u16 HALF_MINUS_INFINITY = 0xfc00;
  const Geometry& g = p.geometry;
  const Row row = Row::at(g, index);
  const BlockInfo sight = BlockInfo::of(g, row);
  const i64 start = i64(index) * g.nk, padded_start = i64(index) * p.pitch;
  const int count = write_lut_row(p.lut + start, g.nk, [&](int first) {
    const int block = first + lane_index(), real = lesser(block, g.nk - 1);
    const u16 log_weight = p.scores[start + real].log_weight_bits();
    const bool chosen = p.given_map ? p.given_map[start + real] : p.priorities[padded_start + real];
    const bool visible = sight.sees(g, block), kept = visible && (chosen || sight.cuts(g, block));
    if (block < g.nk) p.block_map[start + block] = kept;
    const bool stands_in = visible && !kept;
    if (block < p.pitch)
      p.log_weights[padded_start + block] = stands_in ? log_weight : HALF_MINUS_INFINITY;
    return kept;
  });
  if (lane_index() == 0) p.valid_block_num[index] = count;
}

}  // namespace sparge
