// A row's kept blocks as the tiles that a main loop multiplies.
//
// Every block is one or two spans of 64 keys, and a tile is any SPANS spans of a row. So two kept
// 64-key blocks fill one 128-key tile, and the block size is no part of a main loop. A loop that is
// short of room may take tiles of a single, shorter span.
//
// With STAND_INS, a row that skips blocks ends in tiles of means, which lie behind the keys.
#pragma once
#include "common/lut.h"
#include "common/schedule.h"

namespace sparge {

constexpr int SPAN = 64;

enum TileFlag {
  FIRST_OF_ROW = 1,
  LAST_OF_ROW = 2,
  NEEDS_MASK = 4,  // Some query may not see some key
  NO_MORE = 8,     // Not a tile: the work is done
  OF_MEANS = 16,
};

template <int SPANS>
struct alignas(16) Tile {
  int flags;
  int diagonal;          // See Row::diagonal
  int first_key[SPANS];  // A span with nothing in it starts at sk
};

DEVICE int first_mean(const Geometry& g) { return g.nk * g.blkk; }

// The keys of a head, and with stand-ins the means behind them.
template <bool STAND_INS>
DEVICE int count_keys(const Geometry& g) { return STAND_INS ? first_mean(g) + g.nk : g.sk; }

// A wave's walk over one row. A row that keeps nothing still has one, empty, tile.
template <bool STAND_INS, int SPANS, int SPAN_KEYS = SPAN>
class TileWalk {
  static_assert(SPAN_KEYS == SPAN || (SPANS == 1 && SPAN % SPAN_KEYS == 0));

 public:
  DEVICE TileWalk(const AttentionParams& p, const Row& row)
      : blocks_(p.lut ? p.lut + i64(map_row(p, row)) * p.geometry.nk : nullptr,
                uniform(row_length(p, row)), uniform(row.visible_blocks(p.geometry))),
        diagonal_(uniform(row.diagonal(p.geometry))) {
    const Geometry& g = p.geometry;
    next_key_ = next_block_start(g);
    if (STAND_INS && uniform(row_length(p, row) < row.visible_blocks(g))) {
      next_mean_ = first_mean(g);
      end_of_means_ = next_mean_ + uniform(row.first_diagonal_block(g));
    }
  }

  DEVICE Tile<SPANS> next(const Geometry& g) {
    Tile<SPANS> tile = {flags_, diagonal_};
    flags_ = 0;
    if (has_means() && next_key_ == g.sk) {
      UNROLL for (int span = 0; span < SPANS; ++span, next_mean_ += SPAN_KEYS)
        tile.first_key[span] = next_mean_;
      tile.flags |= has_means() ? OF_MEANS : OF_MEANS | LAST_OF_ROW;
      return tile;
    }
    UNROLL for (int span = 0; span < SPANS; ++span) {
      tile.first_key[span] = next_key_;
      next_key_ += SPAN_KEYS;
      if (next_key_ > lesser(g.sk, diagonal_ + 1)) tile.flags |= NEEDS_MASK;
      if (next_key_ >= g.sk || (next_key_ & (g.blkk - 1)) == 0) next_key_ = next_block_start(g);
    }
    if (next_key_ == g.sk && !has_means()) tile.flags |= LAST_OF_ROW;
    return tile;
  }

 private:
  DEVICE bool has_means() const { return STAND_INS && next_mean_ < end_of_means_; }

  DEVICE int next_block_start(const Geometry& g) {
    const int block = blocks_.next();
    return block == LutWalk::END ? g.sk : block * g.blkk;
  }

  LutWalk blocks_;
  int diagonal_, next_key_, flags_ = FIRST_OF_ROW, next_mean_ = 0, end_of_means_ = 0;
};

// Hides the keys that lie past the end of K, or after a query's diagonal.
template <class Layout, int N, int SPANS>
DEVICE void mask(float (&scores)[N], const Tile<SPANS>& tile, int sk) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int last_key = lesser(sk - 1, tile.diagonal + Layout::query(Layout::row_of(i)));
    // Only the constant part of the key stays on the left, so each test is one instruction.
    const int column = Layout::column_of(i);
    if (column % SPAN > last_key - tile.first_key[column / SPAN] - Layout::first_column())
      scores[i] = minus_infinity();
  }
}

// Those of a tile OF_MEANS.
template <int SPANS>
DEVICE const u16* log_weights_of(const AttentionParams& p, int row, const Tile<SPANS>& tile) {
  const int first_block = tile.first_key[0] - first_mean(p.geometry);
  return p.stand_ins.log_weights + i64(row) * p.stand_ins.pitch + first_block;
}

// Lets each mean count for its block's keys, or hides it. The softmax has yet to apply `scale`.
template <class Layout, int N>
DEVICE void add_log_weights(float (&scores)[N], const u16* log_weights, float scale) {
  const u32* const pairs = reinterpret_cast<const u32*>(log_weights + Layout::first_column());
  const float to_score = max_number(LN_2 * fast_reciprocal(scale), 0x1p-126f);  // Never 0
  UNROLL for (int i = 0; i < N; ++i) {
    const int column = Layout::column_of(i);
    const float log_weight = unpack<Element::F16>(pairs[column / 2])[column % 2];
    scores[i] = fused_multiply_add(log_weight, to_score, scores[i]);
  }
}

// Where in the caller's order a query of a row belongs. It must be less than sq.
template <bool STAND_INS>
DEVICE int output_token(const AttentionParams& p, const Row& row, int query) {
  const Geometry& g = p.geometry;
  const int* const order = p.stand_ins.q_order;
  if (!STAND_INS || !order) return query;
  return token_at(order + i64(row.batch * g.q_heads + row.head) * g.sq, query, g.sq);
}

}  // namespace sparge
