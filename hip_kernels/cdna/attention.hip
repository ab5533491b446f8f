// Sparse attention on CDNA, with one workgroup for each row, or part of one.
// sparge/plans/cdna.py describes the fields of Config and chooses them.
#include "cdna/main_loop.h"
#include "common/combine.h"

using namespace sparge;

// The hardware deals workgroups to the chiplets in turn, and each has an L2 cache of its own. So
// that neighbouring rows share K and V there, a chiplet takes runs of neighbouring tickets. Odd
// rounds go backward, which evens out work that rises or falls along the queue.
DEVICE int own_ticket(u32 rows, u32 chiplets) {
  const u32 group = group_index(), full_round = chiplets * Config::ROWS_IN_RUN;
  const u32 round = group / full_round, first = round * full_round;
  const u32 run = lesser(rows - first, full_round) / chiplets;
  const u32 chiplet = group % chiplets, turn = (group - first) / chiplets;
  if (turn >= run) return group;  // The last few rows, fewer than there are chiplets
  return first + (round % 2 ? chiplets - 1 - chiplet : chiplet) * run + turn;
}

extern "C" __attribute__((
    global, amdgpu_flat_work_group_size(Config::WAVES* WAVE, Config::WAVES* WAVE),
    amdgpu_waves_per_eu(Config::WAVES_PER_SIMD, Config::WAVES_PER_SIMD))) void
attention(const CdnaAttentionParams params) {
  const AttentionParams& p = params.common;
  const int ticket = own_ticket(count_tickets(p), params.operands.chiplets);
  MainLoop<Config>(params, {uniform(scheduled_work(p, ticket).index)}).run();
}

KERNEL(COMBINE_THREADS) combine_parts(const AttentionParams p) { combine_row_parts<Config>(p); }
