// Turns a Q block's kept K blocks into the tiles that a main loop multiplies.
//
// A K block is one or two spans of 64 keys, and a tile is any SPANS kept spans. So two 64-key
// blocks fill one 128-key tile, and a main loop does not depend on the block size. A loop with few
// registers may take tiles of one shorter span.
//
// With BLOCK_MEANS, a Q block that skips K blocks ends with tiles of block means.
#pragma once
#include "attention/kv.h"
#include "attention/lut.h"
#include "attention/scheduler.h"

namespace sparge {

enum TileFlag {
  FIRST_TILE = 1,
  LAST_TILE = 2,
  NEEDS_MASK = 4,   // Some key may be masked for some query.
  END_OF_WORK = 8,  // Not a tile
  MEANS_TILE = 16,
  HAS_HOLES = 32,  // A span has both kept and masked keys, whose values may be anything.
};

template <int SPANS, bool MASKED>
struct alignas(16) Tile {
  int flags;
  int diagonal;          // See BlockInfo
  int first_key[SPANS];  // An empty span starts at sk.
};

template <int SPANS>
struct alignas(16) Tile<SPANS, true> : Tile<SPANS, false> {
  u64 kept[SPANS];
  int window_start;
};

template <class Config>
using TileOf = Tile<(Config::TILE_KEYS + SPAN - 1) / SPAN, bool(Config::MASKED)>;

// One wave's iterator over the tiles of one split. If nothing is kept, it gives one empty tile.
template <class Config>
class TileWalk {
  static constexpr bool MASKED = Config::MASKED, BLOCK_MEANS = Config::BLOCK_MEANS;
  static constexpr int SPAN_KEYS = Config::TILE_KEYS < SPAN ? Config::TILE_KEYS : SPAN;
  static constexpr int SPANS = Config::TILE_KEYS / SPAN_KEYS;
  static constexpr u64 WHOLE_SPAN = ~u64(0) >> (SPAN - SPAN_KEYS);

 public:
  DEVICE TileWalk(const AttentionParams& p, const QBlock& q_block, int split)
      : info_(BlockInfo::of<MASKED>(p.geometry, q_block)),
        blocks_(blocks_of_split(p, q_block, split)) {
    const Geometry& g = p.geometry;
    info_.diagonal = uniform(info_.diagonal);
    next_key_ = next_block_start(g);
    skip_masked_spans(g);
    const bool skips = count_kept_blocks(p, q_block, info_) < info_.end_block - info_.first_block;
    if (BLOCK_MEANS && uniform(skips && split == p.split.count - 1)) {
      const int end = min(info_.first_diagonal_block(g), info_.end_block);
      next_mean_ = KvLayout::first_mean(g) + uniform(info_.first_block & -Config::TILE_KEYS);
      end_of_means_ = KvLayout::first_mean(g) + uniform(end);
    }
  }

  DEVICE TileOf<Config> next(const Geometry& g) {
    TileOf<Config> tile = {};
    tile.flags = flags_;
    tile.diagonal = info_.diagonal;
    flags_ = 0;
    if (has_means() && next_key_ == g.sk) {
      UNROLL_FOR (int span = 0; span < SPANS; ++span, next_mean_ += SPAN_KEYS) {
        tile.first_key[span] = next_mean_;
        if constexpr (MASKED) tile.kept[span] = WHOLE_SPAN;
      }
      tile.flags |= has_means() ? MEANS_TILE : MEANS_TILE | LAST_TILE;
      return tile;
    }
    UNROLL_FOR (int span = 0; span < SPANS; ++span) {
      tile.first_key[span] = next_key_;
      if (next_key_ + SPAN_KEYS > min(g.sk, info_.diagonal + 1)) tile.flags |= NEEDS_MASK;
      if constexpr (MASKED) {
        const u64 kept = tile.kept[span] = info_.kept.from(next_key_) & WHOLE_SPAN;
        tile.window_start = info_.window_start;
        if (kept != WHOLE_SPAN) tile.flags |= kept ? NEEDS_MASK | HAS_HOLES : NEEDS_MASK;
        if (next_key_ < info_.window_start + info_.queries - 1) tile.flags |= NEEDS_MASK;
      }
      step(g);
      skip_masked_spans(g);
    }
    if (next_key_ == g.sk && !has_means()) tile.flags |= LAST_TILE;
    return tile;
  }

 private:
  DEVICE LutWalk blocks_of_split(const AttentionParams& p, const QBlock& q_block, u32 split) const {
    const u32 length = count_kept_blocks(p, q_block, info_), splits = p.split.count;
    const u32 start = p.lut ? 0 : info_.first_block;
    const int* const lut = p.lut ? p.lut + i64(map_row(p, q_block)) * p.geometry.nk : nullptr;
    const u32 first = splits > 1 ? length * split / splits : 0;
    const u32 end = splits > 1 ? length * (split + 1) / splits : length;
    return {lut, int(uniform(start + first)), int(uniform(end - first)),
            int(uniform(info_.end_block))};
  }

  DEVICE bool has_means() const { return BLOCK_MEANS && next_mean_ < end_of_means_; }

  DEVICE int next_block_start(const Geometry& g) {
    const int block = blocks_.next();
    return block == LutWalk::END ? g.sk : block * g.blkk;
  }

  DEVICE void step(const Geometry& g) {
    next_key_ += SPAN_KEYS;
    if (next_key_ >= g.sk || (next_key_ & (g.blkk - 1)) == 0) next_key_ = next_block_start(g);
  }

  DEVICE void skip_masked_spans(const Geometry& g) {
    while (MASKED && uniform(next_key_ < g.sk && !(info_.visible.from(next_key_) & WHOLE_SPAN)))
      step(g);
  }

  BlockInfo info_;
  LutWalk blocks_;
  int next_key_, flags_ = FIRST_TILE, next_mean_ = 0, end_of_means_ = 0;
};

// The log weights of a MEANS_TILE.
template <class Tile>
DEVICE const u16* log_weights_of(const AttentionParams& p, int q_block, const Tile& tile) {
  const int first_block = tile.first_key[0] - KvLayout::first_mean(p.geometry);
  return p.block_means.log_weights + i64(q_block) * p.block_means.pitch + first_block;
}

}  // namespace sparge
