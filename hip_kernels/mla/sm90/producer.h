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
      copy<Queries>(lane_row() < pipeline_.rows.count ? query : nullptr, [](TileInfo&) {});

      const auto describer = [&](int first, const u8* token) {
        return [&, first, valid = u16(ballot(token))](TileInfo& info) {
          if (lane_index() == 0) info.valid[lane_row() / WARP_ROWS] = valid;
          if (thread_index() % WARPGROUP) return;
          info.causal_end = keys.causal_end(first);
          const bool has_next = first + TILE_KEYS < split.end_key;
          info.ends = has_next ? NOT_LAST : more ? ENDS_SPLIT : ENDS_PARTITION;
          info.sequence = split.sequence, info.slot = split.slot;
        };
      };
      const Token token = keys.find(split.first_key, first_entry);
      if constexpr (Config::FP8_COLUMNS) gather_fp8(split, keys, token, describer);
      else gather(split, keys, token.data, describer);
    }
    cp_async_wait_all();
  }

 private:
  DEVICE static int lane_row() { return Layout::first_row() + lane_index() % WARP_ROWS; }

  DEVICE int acquire_half() { return halves_.producer_acquire(pipeline_.halves); }

  // Each thread arrives for its data, and one lane of each warp for the TileInfo.
  template <bool IS_COPYING>
  DEVICE void announce(int stage) {
    Mbarrier& full = pipeline_.halves[stage].full;
    IS_COPYING ? full.cp_async_arrive() : full.arrive();
    __syncwarp();
    full.arrive_if(lane_index() == 0);
  }

  template <class Format, class Describe>
  DEVICE void copy(const u8* token, Describe describe) {
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const int stage = acquire_half();
      Gather<Format, HALF>::copy(pipeline_.half(stage), token, half * HALF);
      if (half == 0) copy_rope<Format>(token, describe);
      announce<true>(stage);
    }
  }

  template <class Format, class Describe>
  DEVICE int copy_rope(const u8* token, Describe describe) {
    const int stage = ropes_.advance().stage;
    if (HAS_ROPE) Gather<Format, ROPE_DIM>::copy(pipeline_.rope(stage), token, V_DIM);
    describe(pipeline_.info[stage]);
    return stage;
  }

  // The next entry is loaded before the copies are issued, or it would return after them.
  template <class Describer>
  DEVICE void gather(const KeySplit& split, const Keys& keys, const u8* token,
                     Describer describer) {
    int first = split.first_key;
    do {
      const int next_entry = keys.entry(first + TILE_KEYS, lane_row());
      copy<Cache>(token, describer(first, token));
      token = keys.find(first + TILE_KEYS, next_entry).data;
    } while ((first += TILE_KEYS) < split.end_key);
  }

  // Two lanes hold a token, and each asks for every other line of it.
  DEVICE static void prefetch(Token token) {
    constexpr int LINE = 128, BYTES = Cache::byte_of(Config::QK_DIM - 1) + 1;
    if (!token.data) return;
    UNROLL_FOR (int at = 0; at < BYTES + LINE - 16; at += 2 * LINE)
      prefetch_l2(token.data + min<int>(at + lane_index() / WARP_ROWS * LINE, BYTES - 1));
    if (Cache::SCALES == E8M0_SCALES) prefetch_l2(token.scales);
  }

  // Each half is dequantized while the next is in flight. That would not hide the latency of DRAM,
  // so the next tile is already on its way to L2.
  template <class Describer>
  DEVICE void gather_fp8(const KeySplit& split, const Keys& keys, Token token,
                         Describer describer) {
    using Half = Gather<Cache, HALF>;
    int first = split.first_key, stages[HALVES], rope;
    int next_entry = keys.entry(first + TILE_KEYS, lane_row());
    Token next;
    typename Half::Scales next_scales;
    const auto start = [&](int half) {
      if (half == 0) {
        next = keys.find(first + TILE_KEYS, next_entry);
        next_entry = keys.entry(first + 2 * TILE_KEYS, lane_row());
        next_scales = Half::load_scales(token.scales);
      }
      stages[half] = acquire_half();
      Half::copy(pipeline_.half(stages[half]), token.data, half * HALF);
      if (half == 0) rope = copy_rope<Cache>(token.data, describer(first, token.data));
      if (half == 0) prefetch(next);
    };
    const auto finish = [&](int half, typename Half::Scales scales) {
      constexpr Element ELEMENT = Config::ELEMENT;
      cp_async_commit();
      cp_async_wait<1>();
      Half::template dequantize<ELEMENT>(pipeline_.half(stages[half]), scales, half * HALF);
      if (half == 0)
        Gather<Cache, ROPE_DIM>::template dequantize<ELEMENT>(pipeline_.rope(rope), {}, V_DIM);
      announce<false>(stages[half]);
    };

    start(0);
    cp_async_commit();
    do {
      const auto scales = next_scales;
      start(1);
      finish(0, scales);
      token = next;
      if ((first += TILE_KEYS) < split.end_key) start(0);
      finish(1, scales);
    } while (first < split.end_key);
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
};

}  // namespace sparge::mla
