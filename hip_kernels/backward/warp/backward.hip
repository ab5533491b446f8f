// One side of the backward pass with warp-level products, and one workgroup for each BackwardWork.
// sparge/_attention/backward/warp.py describes the fields of Config and chooses them.
#include "arch/chiplets.h"
#include "backward/warp/main_loop.h"

using namespace sparge;

MAIN_LOOP_KERNEL(attention_backward, BackwardParams) {
  const int count = load_constant(p.queue.work_count);
  if (group_index() >= count) return;
  const BackwardWork* const work =
      p.queue.work + uniform(chiplet_work_index(count, p.chiplets, Config::BLOCKS_PER_CHIPLET));
  BackwardLoop<Config>(p, {load_constant(&work->block), load_constant(&work->first),
                           load_constant(&work->count), load_constant(&work->slot)})
      .run();
}
