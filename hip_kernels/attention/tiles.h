// A row's kept blocks as the tiles that a main loop multiplies.
//
// Every block is one or two spans of 64 keys, and a tile is any SPANS spans of a row. So two kept
// 64-key blocks fill one 128-key tile, and the block size is no part of a main loop. A loop that is
// short of room may take tiles of a single, shorter span.
//
// With BLOCK_MEANS, a row that skips blocks ends in tiles of means, which lie behind the keys.
#pragma once
#include "attention/lut.h"
#include "attention/queue.h"

namespace sparge {

enum TileFlag {
  FIRST_OF_ROW = 1,
  LAST_OF_ROW = 2,
  NEEDS_MASK = 4,  // Some query may not see some key
  NO_MORE = 8,     // Not a tile: the work is done
  OF_MEANS = 16,
  HAS_HOLES = 32,  // A span has both kept keys and hidden ones, whose values may be anything.
};

template <int SPANS, bool MASKED>
struct alignas(16) Tile {
  int flags;
  int diagonal;          // See BlockInfo
  int first_key[SPANS];  // A span with nothing in it starts at sk
};

template <int SPANS>
struct alignas(16) Tile<SPANS, true> : Tile<SPANS, false> {
  u64 kept[SPANS];
  int lowest;
};

template <class Config>
using TileOf = Tile<(Config::TILE_KEYS + SPAN - 1) / SPAN, bool(Config::MASKED)>;

// The keys of a head, and with stand-ins the means behind them.
template <bool BLOCK_MEANS>
DEVICE int count_keys(const Geometry& g) { return BLOCK_MEANS ? first_mean(g) + g.nk : g.sk; }

// A wave's walk over one part of a row. One that keeps nothing still has one, empty, tile.
template <class Config>
class TileWalk {
  static constexpr bool MASKED = Config::MASKED, BLOCK_MEANS = Config::BLOCK_MEANS;
  static constexpr int SPAN_KEYS = Config::TILE_KEYS < SPAN ? Config::TILE_KEYS : SPAN;
  static constexpr int SPANS = Config::TILE_KEYS / SPAN_KEYS;
  static constexpr u64 WHOLE_SPAN = ~u64(0) >> (SPAN - SPAN_KEYS);

 public:
  DEVICE TileWalk(const AttentionParams& p, const Row& row, int part)
      : sight_(BlockInfo::of<MASKED>(p.geometry, row)), blocks_(blocks_of_part(p, row, part)) {
    const Geometry& g = p.geometry;
    sight_.diagonal = uniform(sight_.diagonal);
    next_key_ = next_block_start(g);
    pass_hidden_spans(g);
    const bool skips = row_length(p, row, sight_) < sight_.end_block - sight_.first_block;
    if (BLOCK_MEANS && uniform(skips && part == p.split.count - 1)) {
      const int end = lesser(sight_.first_diagonal_block(g), sight_.end_block);
      next_mean_ = first_mean(g) + uniform(sight_.first_block & -Config::TILE_KEYS);
      end_of_means_ = first_mean(g) + uniform(end);
    }
  }

  DEVICE TileOf<Config> next(const Geometry& g) {
    TileOf<Config> tile = {};
    tile.flags = flags_;
    tile.diagonal = sight_.diagonal;
    flags_ = 0;
    if (has_means() && next_key_ == g.sk) {
      UNROLL for (int span = 0; span < SPANS; ++span, next_mean_ += SPAN_KEYS) {
        tile.first_key[span] = next_mean_;
        if constexpr (MASKED) tile.kept[span] = WHOLE_SPAN;
      }
      tile.flags |= has_means() ? OF_MEANS : OF_MEANS | LAST_OF_ROW;
      return tile;
    }
    UNROLL for (int span = 0; span < SPANS; ++span) {
      tile.first_key[span] = next_key_;
      if (next_key_ + SPAN_KEYS > lesser(g.sk, sight_.diagonal + 1)) tile.flags |= NEEDS_MASK;
      if constexpr (MASKED) {
        const u64 kept = tile.kept[span] = sight_.kept.from(next_key_) & WHOLE_SPAN;
        tile.lowest = sight_.lowest;
        if (kept != WHOLE_SPAN) tile.flags |= kept ? NEEDS_MASK | HAS_HOLES : NEEDS_MASK;
        if (next_key_ < sight_.lowest + sight_.queries - 1) tile.flags |= NEEDS_MASK;
      }
      step(g);
      pass_hidden_spans(g);
    }
    if (next_key_ == g.sk && !has_means()) tile.flags |= LAST_OF_ROW;
    return tile;
  }

 private:
  DEVICE LutWalk blocks_of_part(const AttentionParams& p, const Row& row, u32 part) const {
    const u32 length = row_length(p, row, sight_), parts = p.split.count;
    const u32 start = p.lut ? 0 : sight_.first_block;
    const int* const lut = p.lut ? p.lut + i64(map_row(p, row)) * p.geometry.nk : nullptr;
    const u32 first = parts > 1 ? length * part / parts : 0;
    const u32 end = parts > 1 ? length * (part + 1) / parts : length;
    return {lut, int(uniform(start + first)), int(uniform(end - first)),
            int(uniform(sight_.end_block))};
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

  DEVICE void pass_hidden_spans(const Geometry& g) {
    while (MASKED && uniform(next_key_ < g.sk && !(sight_.seen.from(next_key_) & WHOLE_SPAN)))
      step(g);
  }

  BlockInfo sight_;
  LutWalk blocks_;
  int next_key_, flags_ = FIRST_OF_ROW, next_mean_ = 0, end_of_means_ = 0;
};

// Those of a tile OF_MEANS.
template <class Tile>
DEVICE const u16* log_weights_of(const AttentionParams& p, int row, const Tile& tile) {
  const int first_block = tile.first_key[0] - first_mean(p.geometry);
  return p.block_means.log_weights + i64(row) * p.block_means.pitch + first_block;
}

}  // namespace sparge
