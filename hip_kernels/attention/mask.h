// Masks a tile's scores, and adds log weights. See softmax.h for Layout.
#pragma once
#include "attention/tiles.h"

namespace sparge {

// Masks the keys that lie past the end of K, or after a query's diagonal.
template <class Layout, int N, int SPANS>
DEVICE void mask(float (&scores)[N], const Tile<SPANS, false>& tile, int sk) {
  UNROLL_FOR (int i = 0; i < N; ++i) {
    const int last_key = min(sk - 1, tile.diagonal + Layout::query(Layout::row_of(i)));
    // Only the constant part of the key stays on the left, so each test is one instruction.
    const int column = Layout::column_of(i);
    if (column % SPAN > last_key - tile.first_key[column / SPAN] - Layout::first_column())
      scores[i] = minus_infinity();
  }
}

// Masks score i if its key's bit is clear in the word of its query and span. It is quickest if the
// word starts at the thread's first column: the compiler would shift each score's bit, not the
// word.
template <class Layout, int N>
DEVICE void mask_by_bit(float (&scores)[N], int i, u64 visible, int first_column) {
  const int column = Layout::column_of(i);
  const u32 half = visible >> first_column >> column % SPAN / 32 * 32;
  if (!(half & 1u << column % 32)) scores[i] = minus_infinity();
}

// Masks the keys whose bit is clear in `visible_bits(query, span)`.
template <class Layout, int N, class VisibleBits>
DEVICE void mask_by_bits(float (&scores)[N], int first_column, VisibleBits visible_bits) {
  UNROLL_FOR (int i = 0; i < N; ++i) {
    const u64 visible = visible_bits(Layout::query(Layout::row_of(i)), Layout::column_of(i) / SPAN);
    mask_by_bit<Layout>(scores, i, visible, first_column);
  }
}

// Masks the keys that are not kept, or lie outside a query's window.
template <class Layout, int N, int SPANS>
DEVICE void mask(float (&scores)[N], const Tile<SPANS, true>& tile, int) {
  const int first_column = Layout::first_column();
  mask_by_bits<Layout>(scores, 0, [&](int query, int span) {
    const int shift = query - tile.first_key[span] - first_column;
    return tile.kept[span] >> first_column &
           bits_between(tile.window_start + shift, tile.diagonal + shift + 1);
  });
}

// Adds an additive attn_mask to the scores of one row and span. `biases` starts at their first key.
template <class Layout, class Row, int N>
DEVICE void add_bias(float (&scores)[N], int row, int span, const Row& biases, float scale) {
  UNROLL_FOR (int i = 0; i < N; ++i) {
    const int column = Layout::column_of(i);
    if (Layout::row_of(i) != row || column / SPAN != span) continue;
    const float bias = biases.bias(column % SPAN);
    scores[i] = bias == minus_infinity() ? bias : fma(bias, fast_reciprocal(scale), scores[i]);
    if (i % 8 == 7) sched_barrier();
  }
}

// Masks a tile with NEEDS_TOKEN_MASK, and adds any bias. `scale` is applied later.
template <class Config, class Layout, int N>
DEVICE void apply_token_mask(float (&scores)[N], const TileOf<Config>& tile, const Geometry& g,
                             const QBlock& q_block, float scale) {
  constexpr bool HAS_BIAS = Config::BIAS_DTYPE != NO_MASK_TENSOR;
  constexpr int SPANS = ceil_div(Config::TILE_KEYS, SPAN);
  const TokenMask& mask = g.token_mask;
  const int first_query = opaque(tile.first_query);
  const int first_column = opaque(Layout::first_column());
  UNROLL_FOR (int part = 0; part < SPANS * Layout::ROWS; ++part) {
    const int span = part / Layout::ROWS, row = part % Layout::ROWS;
    const int query = first_query + Layout::query(row);
    const int first_key = tile.first_key[span] + first_column;
    int entry = tile.entries[span];
    if constexpr (HAS_BIAS) {
      if (any_lane(entry >= FIRST_STORED)) {
        const TensorRow<Config::BIAS_DTYPE> biases(mask.bias, mask.row_offsets, q_block.batch,
                                                   q_block.head, min(query, g.sq - 1), g.sk);
        add_bias<Layout>(scores, row, span, biases.from(first_key), scale);
        entry = mask.key_ranges ? PARTIAL_BLOCK : FULL_BLOCK;
      }
    }
    if (!any_lane(entry != FULL_BLOCK)) continue;
    const u64 word = visible_word(g, entry, tile.batch, query, first_key);
    UNROLL_FOR (int i = 0; i < N; ++i)
      if (Layout::row_of(i) == row && Layout::column_of(i) / SPAN == span)
        mask_by_bit<Layout>(scores, i, word, 0);
  }
}

// logit += log_weight, so that a key or a block mean counts for many. `scale` is applied later.
template <class Layout, int N>
DEVICE void add_log_weights(float (&scores)[N], const u16* log_weights, float scale) {
  static_assert(Layout::CONTIGUOUS % 2 == 0, "Log weights are read in pairs, from an even column.");
  const u32* const pairs = reinterpret_cast<const u32*>(log_weights + Layout::first_column());
  const float to_score = fmax(LN_2 * fast_reciprocal(scale), 0x1p-126f);  // Never 0
  UNROLL_FOR (int i = 0; i < N; ++i) {
    const int column = Layout::column_of(i);
    const float log_weight = unpack<Element::F16>(pairs[column / 2])[column % 2];
    scores[i] = fma(log_weight, to_score, scores[i]);
  }
}

}  // namespace sparge
