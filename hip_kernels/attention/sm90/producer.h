// The producer takes Q blocks from the queue, walks their tiles, and has a Loader fill the ring.
#pragma once
#include "attention/logits.h"
#include "attention/sm90/gather_loader.h"
#include "attention/sm90/tma_loader.h"

namespace sparge {

template <class Config>
using LoaderFor = conditional_t<GATHERS<Config>, GatherLoader<Config>, TmaLoader<Config>>;

// Loader::WARPS warps call this.
template <class Config, class Loader = LoaderFor<Config>>
DEVICE void produce(const typename Loader::Params& params, Pipeline<Config>& pipeline) {
  const AttentionParams& p = params.common;
  const Geometry& g = p.geometry;
  Loader loader(params, pipeline);
  typename Loader::Source previous = {};
  Work previous_work = {};
  bool has_previous = false;
  const int count = count_work<Config>(p);
  for (int i = group_index(); i < count; i = loader.next_work(i)) {
    const Work work = scheduled_work(p, i);
    const QBlock q_block = QBlock::at(g, work.q_block(p));
    // Skip Q blocks with no work here, except the first: the consumers need at least one.
    if (Config::MASKED && has_previous &&
        q_block.first_query(g) >= sequence_of(g, q_block.batch).sq)
      continue;
    if (has_previous && is_in_other_launch<Config>(p, work.q_block(p))) continue;
    const KvLayout kv = {q_block.batch, q_block.kv_head(g)};
    TileWalk<Config> walk(p, q_block, work.split(p));
    // Q in registers frees its buffer early, so it can be loaded first. Otherwise the buffer is
    // busy until the previous Q block ends, and K and V must not wait behind it.
    if (Config::Q_IN_REGISTERS) loader.load_q(work);
    for (int flags = 0; !(flags & LAST_TILE);) {
      const TileOf<Config> tile = walk.next(g);
      flags = tile.flags;
      const auto source = loader.load_k(tile, kv, work.q_block(p));
      if (has_previous) loader.load_v(previous);
      if (!Config::Q_IN_REGISTERS && (flags & FIRST_TILE)) loader.load_q(work);
      if constexpr (Config::KEY_LISTS)
        if (has_previous && (flags & FIRST_TILE)) loader.describe_output(previous_work);
      previous = source, previous_work = work, has_previous = true;
      if constexpr (GATHERS<Config> && !READS_POSITIONS<Config>)
        if (!(flags & ~FIRST_TILE)) {
          const auto keys = walk.take_plain_tiles(g);
          loader.load_plain_tiles(keys.first, keys.end, previous);
        }
      if constexpr (Config::KEY_LISTS) {
        if (!(flags & WEIGHTED_TILE)) continue;
        loader.load_rest_of_list(tile.first_key[0], walk.end_of_list(), previous);
        break;
      }
    }
  }
  loader.announce_end();
  loader.load_v(previous);
  if constexpr (Config::KEY_LISTS) loader.describe_output(previous_work);
}

}  // namespace sparge
