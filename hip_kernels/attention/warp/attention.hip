// Sparse attention on CDNA, with one workgroup for each row, or part of one.
// sparge/_attention/kernels/warp.py describes the fields of Config and chooses them.
#include "arch/cdna/launch.h"
#include "attention/warp/main_loop.h"

using namespace sparge;

MAIN_LOOP(Config::WAVES* WAVE, Config::WAVES_PER_SIMD) attention(const StridedAttentionParams params) {
  const AttentionParams& p = params.common;
  const int ticket = own_ticket(count_tickets(p), params.operands.chiplets, Config::Q_BLOCKS_PER_CHIPLET);
  MainLoop<Config>(params, {uniform(scheduled_work(p, ticket).index)}).run();
}
