// Segment GEMM on CDNA. Persistent workgroups take tiles round-robin.
// sparge/_gemm/plan.py chooses the fields of Config.
#include "arch/amd_main_loop.h"
#include "gemm/warp/main_loop.h"

using namespace sparge;

MAIN_LOOP(gemm::THREADS, 2) segment_gemm(const GemmParams p) {
  gemm::TileWalk<gemm::TILE_SIDE, gemm::TILE_SIDE, gemm::BAND> walk(p);
  const u32 first = chiplet_work_index(p.workers, p.chiplets, ceil_div(p.workers, p.chiplets));
  for (u32 work_index = first;; work_index += p.workers) {
    const gemm::Tile tile = walk.find(work_index);
    if (!tile.rows) return;
    gemm::TileProduct<Config>(reload_params(p), tile).run();
  }
}
