// Segment GEMM on CDNA. Workgroups stay on the chip and take tiles in turn.
// sparge/_gemm/plan.py chooses the fields of Config.
#include "gemm/warp/main_loop.h"
#include "arch/cdna/launch.h"

using namespace sparge;

MAIN_LOOP(gemm::THREADS, 2) segment_gemm(const GemmParams p) {
  gemm::TileWalk<gemm::TILE_SIDE, gemm::TILE_SIDE, gemm::BAND> walk(p);
  const u32 first = own_ticket(p.workers, p.chiplets, ceil_div(p.workers, p.chiplets));
  for (u32 ticket = first;; ticket += p.workers) {
    const gemm::Tile tile = walk.find(ticket);
    if (!tile.rows) return;
    gemm::TileProduct<Config>(read_again<GemmParams>(), tile).run();
  }
}
