// Sparse attention with warp-level products, and one workgroup for each split of each Q block.
// sparge/_attention/kernels/warp_tiles.py describes the fields of Config and chooses them.
#include "arch/chiplets.h"
#include "attention/warp/main_loop.h"

using namespace sparge;

MAIN_LOOP_KERNEL(attention, StridedAttentionParams) {
  const AttentionParams& common = p.common;
  if (Config::KEY_LISTS && is_idle(common)) return;
  const int count = count_work<Config>(common);
  if (Config::PAGED && group_index() >= count) return;
  const int work_index =
      chiplet_work_index(count, p.operands.chiplets, Config::Q_BLOCKS_PER_CHIPLET);
  const Work work = {uniform(scheduled_work(common, work_index).id)};
  if (!is_in_other_launch<Config>(common, work.q_block(common))) MainLoop<Config>(p, work).run();
}
