// The indexer on Hopper. A workgroup is one warpgroup, which multiplies while another one sums.
#include "indexer/sm90/main_loop.h"
#include "indexer/topk.hip"

using namespace sparge;

static_assert(Config::WORKERS == 1);

KERNEL(mqa_logits, IndexerParams, WARPGROUP, 2) {
  const indexer::Work<Config::QUERIES> work(p, group_index());
  work.clean<WARPGROUP>(p);
  if (any_lane(work.first_key < work.end_key)) indexer::MainLoop<Config>(p, work).run();
}
