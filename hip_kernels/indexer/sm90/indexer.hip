// The indexer on Hopper. Each warpgroup works by itself, and one multiplies while another sums.
#include "indexer/sm90/main_loop.h"
#include "indexer/topk.hip"

using namespace sparge;
using Loop = indexer::MainLoop<Config>;

static_assert(Config::WORKERS * sizeof(Loop::Queries) <= Config::SHARED_BYTES);

KERNEL(mqa_logits, IndexerParams, Config::WORKERS* WARPGROUP, 1) {
  extern SHARED Loop::Queries queries[];
  const u32 warpgroup = shuffle(thread_index() / WARPGROUP, 0);
  const u32 worker = group_index() * Config::WORKERS + warpgroup;
  if (worker >= p.groups * p.splits) return;
  const indexer::Work<Config::QUERIES> work(p, worker);
  work.clean<WARPGROUP>(p);
  if (any_lane(work.first_key < work.end_key))
    Loop(p, work, queries[warpgroup]).run(Config::WORKERS > 1 && warpgroup);
}
