// The producer warpgroup: it walks the splits, and copies their queries and keys into the rings.
#pragma once
#include "mla/kv.h"
#include "mla/sm90/gather.h"

namespace sparge::mla {

template <class Config>
class Producer {
  using Cache = CacheFormat<Config>;
  using Queries = Format<Config::QK_DIM>;
  using Keys = KeyList<Cache>;
  static constexpr bool HAS_ROPE = Config::QK_DIM > V_DIM;

 public:
  DEVICE Producer(const MlaParams& params, Pipeline& pipeline) : p_(params), pipeline_(pipeline) {}

  DEVICE void run(SplitIterator splits) {
    for (bool more = true; more;) {
      const KeySplit split = splits.next();
      const Keys keys(p_, split, pipeline_.rows.list);
      const int first_entry = keys.entry(split.first_key, lane_row());
      more = splits.has_next();
      const u8* const query = query_address(p_, split.sequence, pipeline_.rows.first + lane_row());
      copy<Queries>({query, nullptr, lane_row() < pipeline_.rows.count}, [](TileInfo&, u32) {});

      Token token = keys.find(split.first_key, first_entry);
      int first = split.first_key;
      do {
        // Loaded before the copies are issued, or it would return after them.
        const int next_entry = keys.entry(first + TILE_KEYS, lane_row());
        copy<Cache>(token, [&](TileInfo& info, u32 valid) {
          const bool has_next = first + TILE_KEYS < split.end_key;
          const TileEnd ends = has_next ? NOT_LAST : more ? ENDS_SPLIT : ENDS_PARTITION;
          const TilePlace place = {keys.causal_end(first), ends, split.sequence, split.slot};
          if (lane_index() == 0) info.valid[lane_row() / WARP_ROWS] = valid;
          if (thread_index() % WARPGROUP == 0) info.place = place;
        });
        token = keys.find(first + TILE_KEYS, next_entry);
      } while ((first += TILE_KEYS) < split.end_key);
    }
    cp_async_wait_all();
  }

 private:
  // Each thread arrives for its data, and one lane of each warp for the TileInfo.
  DEVICE void announce(int stage) {
    Mbarrier& full = pipeline_.halves[stage].full;
    full.cp_async_arrive();
    __syncwarp();
    full.arrive_if(lane_index() == 0);
  }

  // `token` is that of the lane's row. A tile's RoPE and its TileInfo go with its first half.
  // The second half's stage is free only shortly before its keys are needed, so they are
  // prefetched.
  template <class Format, class Describe>
  DEVICE void copy(const Token& token, Describe describe) {
    using Half = Gather<Format, HALF>;
    const Sources sources(token.data, token.exists);
    const int rope = ropes_.advance().stage;
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const int stage = halves_.producer_acquire(pipeline_.halves);
      if (half == 0) copy_scales<Format>(pipeline_.info[rope], token);
      UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
        Half::copy(pipeline_.half(stage), sources, half * HALF, pass);
        if (HAS_ROPE && half == 0)
          Gather<Format, ROPE_DIM>::copy(pipeline_.rope(rope), sources, V_DIM, pass);
      }
      if (half == 0) describe(pipeline_.info[rope], sources.valid);
      announce(stage);
      if (half == 0) Half::prefetch(token, HALF);
    }
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
};

}  // namespace sparge::mla
