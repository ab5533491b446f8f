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
      copy<Queries>(Sources(query, lane_row() < pipeline_.rows.count), [](TileInfo&) {});

      const auto describer = [&](int first, u32 valid) {
        return [&, first, valid](TileInfo& info) {
          const bool has_next = first + TILE_KEYS < split.end_key;
          const TileEnd ends = has_next ? NOT_LAST : more ? ENDS_SPLIT : ENDS_PARTITION;
          const TilePlace place = {keys.causal_end(first), ends, split.sequence, split.slot};
          if (lane_index() == 0) info.valid[lane_row() / WARP_ROWS] = valid;
          if (thread_index() % WARPGROUP == 0) info.place = place;
        };
      };
      const Token token = keys.find(split.first_key, first_entry);
      if constexpr (Config::FP8_COLUMNS) gather_fp8(split, keys, token, describer);
      else gather(split, keys, token, describer);
    }
    cp_async_wait_all();
  }

 private:
  DEVICE static int lane_row() { return Layout::first_row() + lane_index() % WARP_ROWS; }

  // Each thread arrives for its data, and one lane of each warp for the TileInfo.
  template <bool IS_COPYING>
  DEVICE void announce(int stage) {
    Mbarrier& full = pipeline_.halves[stage].full;
    IS_COPYING ? full.cp_async_arrive() : full.arrive();
    __syncwarp();
    full.arrive_if(lane_index() == 0);
  }

  // Where a half goes. A tile's RoPE and its TileInfo go with its first half.
  struct Stages {
    int half, rope;
  };

  DEVICE Stages acquire(int half) {
    const int stage = halves_.producer_acquire(pipeline_.halves);
    return {stage, half == 0 ? int(ropes_.advance().stage) : 0};
  }

  template <class Format>
  DEVICE void copy_pass(Stages to, const Sources& tokens, int half, int pass) const {
    Gather<Format, HALF>::copy(pipeline_.half(to.half), tokens, half * HALF, pass);
    if (HAS_ROPE && half == 0)
      Gather<Format, ROPE_DIM>::copy(pipeline_.rope(to.rope), tokens, V_DIM, pass);
  }

  template <class Format, class Describe>
  DEVICE void copy(const Sources& tokens, Describe describe) {
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const Stages to = acquire(half);
      UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) copy_pass<Format>(to, tokens, half, pass);
      if (half == 0) describe(pipeline_.info[to.rope]);
      announce<true>(to.half);
    }
  }

  // The next entry is loaded before the copies are issued, or it would return after them.
  template <class Describer>
  DEVICE void gather(const KeySplit& split, const Keys& keys, Token token, Describer describer) {
    int first = split.first_key;
    do {
      const int next_entry = keys.entry(first + TILE_KEYS, lane_row());
      const Sources tokens(token.data, token.exists);
      copy<Cache>(tokens, describer(first, tokens.valid));
      token = keys.find(first + TILE_KEYS, next_entry);
    } while ((first += TILE_KEYS) < split.end_key);
  }

  // While a half is dequantized, the next one's copies are issued a pass at a time. All at once
  // they would hold up the reads of shared memory.
  template <class Describer>
  DEVICE void gather_fp8(const KeySplit& split, const Keys& keys, Token token,
                         Describer describer) {
    using Half = Gather<Cache, HALF>;
    int first = split.first_key, next_entry;
    Sources tokens(token.data, token.exists);
    typename Half::Scales next_scales;
    Stages to[HALVES];
    const auto start_tile = [&] {
      to[0] = acquire(0);
      next_scales = Half::load_scales(token);
      next_entry = keys.entry(first + TILE_KEYS, lane_row());
      describer(first, tokens.valid)(pipeline_.info[to[0].rope]);
    };
    const auto copier = [&](int half, bool exists) {
      return [&, half, exists](int pass) {
        if (exists) copy_pass<Cache>(to[half], tokens, half, pass);
        cp_async_commit();
        cp_async_wait<PASSES>();
      };
    };

    start_tile();
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) copier(0, true)(pass);
    do {
      const auto scales = next_scales;
      to[1] = acquire(1);
      Half::dequantize(pipeline_.half(to[0].half), scales, 0, copier(1, true));
      Gather<Cache, ROPE_DIM>::dequantize(pipeline_.rope(to[0].rope), {}, V_DIM, [](int) {});
      announce<false>(to[0].half);

      first += TILE_KEYS;
      token = keys.find(first, next_entry);
      tokens = Sources(token.data, token.exists);
      const bool has_next = any_lane(first < split.end_key);
      if (has_next) start_tile();
      Half::dequantize(pipeline_.half(to[1].half), scales, HALF, copier(0, has_next));
      announce<false>(to[1].half);
    } while (first < split.end_key);
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
};

}  // namespace sparge::mla
