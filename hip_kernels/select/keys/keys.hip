// The kernels that choose single keys, in launch order. Config gives ELEMENT, DIM, V_DIM, PROBES,
// PAGED, and POSITIONAL for a causal mask or a window.
#include "select/keys/choose.h"
#include "select/keys/lists.h"
#include "select/keys/prepare.h"
#include "select/keys/scores.h"

using namespace sparge;

// The first slab has more workgroups, for the values of all heads.
KERNEL(prepare_scores, KeyParams, POOL_THREADS) {
  const int probes = p.geometry.q_blocks * Config::PROBES;
  if (group_index() < probes) pool_probe<Config>(p, group_index());
  else score_values<Config>(p, group_index() - probes);
}
KERNEL(sample_lses, KeyParams, MMA_THREADS, 2) { sample_probe_lses<Config>(p); }
KERNEL(score_single_keys, KeyParams, MMA_THREADS, 2) { score_keys_for_probes<Config>(p); }
// It starts with the scores that were written last, which are still in the cache. So do the next.
KERNEL(count_keys, KeyParams, COUNT_THREADS) { count_q_block<Config>(p, group_index()); }
KERNEL(choose_for_density, KeyParams, SEGMENT_THREADS, 1) { spend_budget(p); }  // Or within.hip

// A KeySelection needs only these two.
KERNEL(draw_keys, KeyParams, DRAW_THREADS, Config::V_DIM <= 128 ? 2 : 1) {
  if (group_index() == 0 && thread_index() < p.rounds) p.used_entries[thread_index()] = 0;
  if (group_index() == 0 && thread_index() == 0) *p.key_lists.is_idle = false;
  const auto part = SegmentPart<DRAWN_Q_BLOCKS>::of_group(p, p.draw_splits);
  if (part.size > 0) Drawer<Config>(p, part).run();
}
KERNEL(write_lists, KeyParams, LIST_THREADS) { write_list_in_round<Config>(p, group_index()); }
