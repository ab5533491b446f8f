// The indexer on CDNA. Each wave works by itself, with no LDS.
#include "arch/amd_main_loop.h"
#include "indexer/topk.hip"
#include "indexer/warp/main_loop.h"

using namespace sparge;

MAIN_LOOP(Config::WORKERS* WAVE, 2) mqa_logits(const IndexerParams p) {
  const u32 worker = group_index() * Config::WORKERS + uniform(thread_index() / WAVE);
  if (worker >= p.groups * p.splits) return;
  const indexer::Work<Config::QUERIES> work(p, worker);
  work.clean<WAVE>(p);
  if (work.first_key < work.end_key) indexer::MainLoop<Config>(p, work).run();
}
