// Turns a Q block's kept K blocks into the tiles that a main loop multiplies.
//
// A K block is one or two spans of 64 keys, and a tile is any SPANS kept spans. So two 64-key
// blocks fill one 128-key tile, and a main loop does not depend on the block size. A loop with few
// registers may take tiles of one shorter span.
//
// Weighted tiles follow, whose logits get a log weight added. With BLOCK_MEANS they hold the means
// of the K blocks, and with KEY_LISTS the keys of the Q block's list.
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
  WEIGHTED_TILE = 16,
  HAS_HOLES = 32,         // A span has both kept and masked keys, whose values may be anything.
  NEEDS_TOKEN_MASK = 64,  // A span is a partial block of the token mask.
};

template <int SPANS, bool MASKED>
struct alignas(16) Tile {
  int flags;
  int diagonal;          // See BlockInfo
  int first_key[SPANS];  // An empty span starts at sk. For a list: the place in KeyLists
};

template <int SPANS>
struct alignas(16) Tile<SPANS, true> : Tile<SPANS, false> {
  u64 kept[SPANS];
  int window_start;
};

template <int SPANS, bool MASKED>
struct alignas(16) TokenMaskTile : Tile<SPANS, MASKED> {
  int entries[SPANS];
  int batch, first_query;  // From a Q block's index, they would take two divisions for each tile.
};

template <class Config, int SPANS = ceil_div(Config::TILE_KEYS, SPAN),
          bool MASKED = bool(Config::MASKED)>
using TileOf =
    conditional_t<bool(Config::TOKEN_MASK), TokenMaskTile<SPANS, MASKED>, Tile<SPANS, MASKED>>;

template <class Config>
constexpr bool HAS_WEIGHTS = Config::BLOCK_MEANS || Config::KEY_LISTS;

// One wave's iterator over the tiles of one split. If nothing is kept, it gives one empty tile.
template <class Config>
class TileWalk {
  static constexpr bool MASKED = Config::MASKED, TOKEN_MASK = Config::TOKEN_MASK;
  static constexpr int SPAN_KEYS = Config::TILE_KEYS < SPAN ? Config::TILE_KEYS : SPAN;
  static constexpr int SPANS = Config::TILE_KEYS / SPAN_KEYS;
  static constexpr u64 WHOLE_SPAN = ~u64(0) >> (SPAN - SPAN_KEYS);

 public:
  DEVICE TileWalk(const AttentionParams& p, const QBlock& q_block, int split)
      : info_(BlockInfo::of<MASKED, TOKEN_MASK>(p.geometry, q_block)),
        blocks_(blocks_of_split(p, q_block, split)), batch_(q_block.batch),
        first_query_(q_block.first_query(p.geometry)) {
    const Geometry& g = p.geometry;
    info_.diagonal = uniform(info_.diagonal);
    next_key_ = next_block_start(g);
    skip_masked_spans(g);
    if constexpr (Config::BLOCK_MEANS) find_means(p, q_block, split);
    if constexpr (Config::KEY_LISTS) find_list(p, q_block, split);
  }

  DEVICE TileOf<Config> next(const Geometry& g) {
    TileOf<Config> tile = {};
    tile.flags = flags_;
    tile.diagonal = info_.diagonal;
    flags_ = 0;
    if constexpr (TOKEN_MASK) tile.batch = batch_, tile.first_query = first_query_;
    if (has_weighted() && next_key_ == g.sk) {
      UNROLL_FOR (int span = 0; span < SPANS; ++span, next_weighted_ += SPAN_KEYS) {
        tile.first_key[span] = next_weighted_;
        if constexpr (MASKED) tile.kept[span] = WHOLE_SPAN;
      }
      tile.flags |= has_weighted() ? WEIGHTED_TILE : WEIGHTED_TILE | LAST_TILE;
      return tile;
    }
    UNROLL_FOR (int span = 0; span < SPANS; ++span) {
      tile.first_key[span] = next_key_;
      if (next_key_ + SPAN_KEYS > min(g.sk, info_.diagonal + 1)) tile.flags |= NEEDS_MASK;
      if constexpr (MASKED) {
        const u64 kept = tile.kept[span] = next_among(info_.kept);
        tile.window_start = info_.window_start;
        if (kept != WHOLE_SPAN) tile.flags |= kept ? NEEDS_MASK | HAS_HOLES : NEEDS_MASK;
        if (next_key_ < info_.window_start + info_.queries - 1) tile.flags |= NEEDS_MASK;
      }
      if constexpr (TOKEN_MASK) {
        tile.entries[span] = next_key_ < g.sk ? next_entry_ : int(FULL_BLOCK);
        if (tile.entries[span] != FULL_BLOCK) tile.flags |= NEEDS_TOKEN_MASK;
      }
      step(g);
      skip_masked_spans(g);
    }
    if (next_key_ == g.sk && !has_weighted()) tile.flags |= LAST_TILE;
    return tile;
  }

  struct KeyRun {
    int first, end;
  };

  // After a tile with no mask: skips those that follow it with no flag and no gap. Where there is
  // no LUT, K blocks must be spans.
  DEVICE KeyRun take_plain_tiles(const Geometry& g) {
    const int first = next_key_, unmasked = min(info_.kept.end, info_.diagonal + 1);
    int end = MASKED && info_.kept.bits ? 0 : min(blocks_.end_of_consecutive() * SPAN, unmasked);
    if (TOKEN_MASK && end > first) end = min(end, first + count_full_blocks(g) * SPAN);
    const int keys = max(end - first - 1, 0) & -Config::TILE_KEYS;
    blocks_.skip(keys / SPAN);
    return {first, next_key_ += keys};
  }

  DEVICE int end_of_list() const { return end_of_weighted_; }

 private:
  DEVICE LutWalk blocks_of_split(const AttentionParams& p, const QBlock& q_block, u32 split) const {
    const u32 length = count_kept_blocks(p, q_block, info_), splits = p.split.count;
    const bool is_dense = Config::KEY_LISTS && int(length) == info_.end_block - info_.first_block;
    const bool has_lut = p.lut && !is_dense;
    const u32 start = has_lut ? 0 : info_.first_block;
    const int* const lut = has_lut ? p.lut + i64(map_row(p, q_block)) * p.geometry.nk : nullptr;
    const u32 first = splits > 1 ? length * split / splits : 0;
    const u32 end = splits > 1 ? length * (split + 1) / splits : length;
    return {lut, int(uniform(start + first)), int(uniform(end - first)),
            int(uniform(info_.end_block))};
  }

  DEVICE void find_means(const AttentionParams& p, const QBlock& q_block, int split) {
    const Geometry& g = p.geometry;
    const bool skips = count_kept_blocks(p, q_block, info_) < info_.end_block - info_.first_block;
    if (!uniform(skips && split == p.split.count - 1)) return;
    const int end = min(info_.first_diagonal_block(g), info_.end_block);
    next_weighted_ = KvLayout::first_mean(g) + uniform(info_.first_block & -Config::TILE_KEYS);
    end_of_weighted_ = KvLayout::first_mean(g) + uniform(end);
  }

  DEVICE void find_list(const AttentionParams& p, const QBlock& q_block, u32 split) {
    const KeyList list = p.key_lists.lists[map_row(p, q_block)];
    const u32 tiles = ceil_div(list.length, Config::TILE_KEYS), splits = p.split.count;
    const u32 first = splits > 1 ? tiles * split / splits : 0;
    const u32 end = splits > 1 ? tiles * (split + 1) / splits : tiles;
    next_weighted_ = uniform(list.start + first * Config::TILE_KEYS);
    end_of_weighted_ = uniform(list.start + end * Config::TILE_KEYS);
  }

  DEVICE bool has_weighted() const {
    return HAS_WEIGHTS<Config> && next_weighted_ < end_of_weighted_;
  }

  DEVICE int next_block_start(const Geometry& g) {
    const int block = blocks_.next();
    return block == LutWalk::END ? g.sk : block * g.blkk;
  }

  DEVICE void step(const Geometry& g) {
    next_key_ += SPAN_KEYS;
    if (next_key_ >= g.sk || (next_key_ & (g.blkk - 1)) == 0) next_key_ = next_block_start(g);
  }

  DEVICE void skip_masked_spans(const Geometry& g) {
    while ((MASKED || TOKEN_MASK) && uniform(next_key_ < g.sk && is_next_masked())) step(g);
  }

  DEVICE bool is_next_masked() {
    if (TOKEN_MASK &&
        (next_entry_ = load_constant(info_.entries + u32(next_key_) / SPAN)) == EMPTY_BLOCK)
      return true;
    if (!MASKED) return false;
    const u64* const bits = info_.visible.bits;  // A span of padding needs no other test.
    return (bits && !load_constant(bits + u32(next_key_) / SPAN)) || !next_among(info_.visible);
  }

  // A bit for each key of the next span. Most spans need none of a range's arithmetic.
  DEVICE u64 next_among(const KeptTokens& keys) const {
    const u32 key = next_key_;
    if (next_key_ < keys.first || next_key_ + SPAN_KEYS > keys.end)
      return keys.from(key) & WHOLE_SPAN;
    return keys.bits ? load_constant(keys.bits + key / SPAN) >> key % SPAN & WHOLE_SPAN
                     : WHOLE_SPAN;
  }

  // Those that follow without a break, up to WAVE.
  DEVICE int count_full_blocks(const Geometry& g) const {
    const LaneMask others = ballot(info_.entry(g, next_key_ / SPAN + lane_index()) != FULL_BLOCK);
    return others ? highest_lane(others & -others) : WAVE;
  }

  BlockInfo info_;
  LutWalk blocks_;
  int batch_, first_query_;
  int next_key_, next_entry_, flags_ = FIRST_TILE, next_weighted_ = 0, end_of_weighted_ = 0;
};

// The log weights of a WEIGHTED_TILE.
template <class Config>
DEVICE const u16* log_weights_of(const AttentionParams& p, int q_block,
                                 const TileOf<Config>& tile) {
  if (Config::KEY_LISTS) return p.key_lists.log_weights + tile.first_key[0];
  const int first_block = tile.first_key[0] - KvLayout::first_mean(p.geometry);
  return p.block_means.log_weights + i64(q_block) * p.block_means.pitch + first_block;
}

// The key in a column of any tile, or -1 if it must read as zeros.
template <class Config>
DEVICE int key_in_column(const AttentionParams& p, const TileOf<Config>& tile, u32 column) {
  if (Config::KEY_LISTS && (tile.flags & WEIGHTED_TILE))
    return p.key_lists.keys[tile.first_key[0] + column];
  constexpr int LAST = (Config::TILE_KEYS - 1) / SPAN;  // Of one or two spans
  const int key = (column < SPAN ? tile.first_key[0] : tile.first_key[LAST]) + column % SPAN;
  if (Config::BLOCK_MEANS && (tile.flags & WEIGHTED_TILE))
    return key < KvLayout::first_mean(p.geometry) + p.geometry.nk ? key : -1;
  if constexpr (Config::MASKED)
    return (column < SPAN ? tile.kept[0] : tile.kept[LAST]) >> column % SPAN & 1 ? key : -1;
  else return key < p.geometry.sk ? key : -1;
}

}  // namespace sparge
