// Turns the blocks that an own block meets into the tiles that a main loop multiplies.
//
// A tile has the Config::ROWS own tokens as its rows, and Config::COLUMNS streamed tokens of one
// span as its columns. So on the key side it is a tile of S^T.
#pragma once
#include "attention/tiles.h"
#include "backward/own_block.h"

namespace sparge {

// Of the TileFlags, LAST_TILE marks one that follows all real tiles, and has no column.
struct alignas(16) BackwardTile {
  int flags;
  int batch, q_head, kv_head;
  int first_query, first_key;
  int window_start, diagonal;  // Query i sees keys i + window_start to i + diagonal.
  u64 kept;                    // A bit for each column. The others must read as zeros.

  template <bool OF_KEYS>
  DEVICE int head() const {
    return OF_KEYS ? kv_head : q_head;
  }
  template <bool OF_KEYS>
  DEVICE int first() const {
    return OF_KEYS ? first_key : first_query;
  }
};

// The token mask's entry for a tile's queries and the span of this key.
DEVICE int mask_entry(const Geometry& g, const BackwardTile& tile, int key) {
  const i64 row = mask_row(g, tile.batch, tile.q_head, tile.first_query);
  return load_constant(g.token_mask.blocks + row * ceil_div(g.sk, SPAN) +
                       u32(min(key, g.sk - 1)) / SPAN);
}

// One wave's iterator over the tiles of one BackwardWork. It leaves out those that are all masked.
template <class Config>
class BackwardWalk {
  static constexpr bool OWNS_KEYS = Config::OWNS_KEYS, MASKED = Config::MASKED;
  static constexpr int QUERIES = OWNS_KEYS ? Config::COLUMNS : Config::ROWS;
  static constexpr int KEYS = OWNS_KEYS ? Config::ROWS : Config::COLUMNS;
  static constexpr u64 ALL_COLUMNS = ~u64(0) >> (SPAN - Config::COLUMNS);

 public:
  DEVICE BackwardWalk(const BackwardParams& p, const BackwardWork& work)
      : own_(OwnBlock<OWNS_KEYS>::at(p, work.block)), to_skip_(work.first), left_(work.count) {
    const Geometry& g = p.geometry;
    own_ = {int(uniform(own_.batch)), int(uniform(own_.head)), int(uniform(own_.first))};
    kv_head_ = uniform(own_.kv_head(g));
    q_head_ = uniform(own_.q_head(g, 0));
    const BlockInfo band = BlockInfo::of<true, false>(g, {own_.batch, q_head_, 0});
    window_start_ = uniform(band.window_start), diagonal_ = uniform(band.diagonal);
  }

  DEVICE const OwnBlock<OWNS_KEYS>& own() const { return own_; }

  DEVICE BackwardTile next(const BackwardParams& p) {
    while (step(p))
      if (const BackwardTile tile = classify(p); uniform(tile.kept != 0)) return tile;
    return tile_at(0, LAST_TILE | NEEDS_MASK);
  }

 private:
  DEVICE BackwardTile tile_at(int column, int flags) const {
    const int query = OWNS_KEYS ? column : own_.first, key = OWNS_KEYS ? own_.first : column;
    return {flags, own_.batch, q_head_, kv_head_, query, key, window_start_, diagonal_, 0};
  }

  DEVICE bool step(const BackwardParams& p) {
    const int block_rows = OWNS_KEYS ? p.geometry.blkq : p.geometry.blkk;
    if ((column_ += Config::COLUMNS) & (block_rows - 1)) return true;
    for (;; begin_run(reload_params(p))) {
      const int block = uniform(blocks_.next());
      column_ = block == LutWalk::END ? -Config::COLUMNS : block * block_rows;
      if (block != LutWalk::END) return true;
      if (!left_) return false;
    }
  }

  DEVICE void begin_run(const BackwardParams& p) {
    q_head_ = uniform(own_.q_head(p.geometry, next_run_));
    const BlockRun run = own_.run(p, next_run_++);
    const int skipped = uniform(min(to_skip_, run.count));
    const int count = uniform(min(left_, run.count - skipped));
    to_skip_ -= skipped, left_ -= count;
    blocks_ = {count ? run.lut : nullptr, int(uniform(run.first + skipped)), count,
               int(uniform(run.end))};
  }

  // No column is kept if all of the tile is masked.
  DEVICE BackwardTile classify(const BackwardParams& p) const {
    const Geometry& g = p.geometry;
    BackwardTile tile = tile_at(column_, 0);
    const bool has_means = Config::BLOCK_MEANS && tile.first_key >= KvLayout::first_mean(g);
    const KeptTokens tokens = OWNS_KEYS   ? kept_queries<MASKED>(p, tile.batch, q_head_)
                              : has_means ? KeptTokens{nullptr, 0, KvLayout::first_mean(g) + g.nk}
                                          : KeptTokens::keys<MASKED>(g, tile.batch, kv_head_);
    const bool is_inside =
        !tokens.bits && column_ >= tokens.first && column_ + Config::COLUMNS <= tokens.end;
    const u64 kept = is_inside ? ALL_COLUMNS : tokens.from(column_) & ALL_COLUMNS;
    if (kept != ALL_COLUMNS) tile.flags = NEEDS_MASK | HAS_HOLES;
    if (has_means) {
      tile.flags |= WEIGHTED_TILE;
    } else {
      const int lowest = tile.first_key - tile.first_query - (QUERIES - 1);  // Of key - query
      const int highest = lowest + QUERIES + KEYS - 2;
      if (lowest > diagonal_ || highest < window_start_) return tile;
      if (highest > diagonal_ || lowest < window_start_) tile.flags |= NEEDS_MASK;
      if constexpr (Config::TOKEN_MASK) {
        const int first = mask_entry(g, tile, tile.first_key);
        const int last = KEYS > SPAN ? mask_entry(g, tile, tile.first_key + SPAN) : first;
        if (first == EMPTY_BLOCK && last == EMPTY_BLOCK) return tile;
        if (first != FULL_BLOCK || last != FULL_BLOCK) tile.flags |= NEEDS_MASK | NEEDS_TOKEN_MASK;
      }
    }
    tile.kept = kept;
    return tile;
  }

  OwnBlock<OWNS_KEYS> own_;
  int q_head_, kv_head_, window_start_, diagonal_;
  int to_skip_, left_;  // Of the blocks in the runs that have not begun
  int next_run_ = 0, column_ = -Config::COLUMNS;
  LutWalk blocks_ = {nullptr, 0, 0, 0};
};

}  // namespace sparge
