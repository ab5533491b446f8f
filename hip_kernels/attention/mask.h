// Hides keys in a tile's scores, and weighs its stand-ins. See softmax.h for Layout.
#pragma once
#include "attention/tiles.h"

namespace sparge {

// Hides the keys that lie past the end of K, or after a query's diagonal.
template <class Layout, int N, int SPANS>
DEVICE void mask(float (&scores)[N], const Tile<SPANS, false>& tile, int sk) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int last_key = lesser(sk - 1, tile.diagonal + Layout::query(Layout::row_of(i)));
    // Only the constant part of the key stays on the left, so each test is one instruction.
    const int column = Layout::column_of(i);
    if (column % SPAN > last_key - tile.first_key[column / SPAN] - Layout::first_column())
      scores[i] = minus_infinity();
  }
}

// Hides the keys whose bit is clear in `seen_by(query, span)`.
template <class Layout, int N, class SeenBy>
DEVICE void hide_unseen(float (&scores)[N], int first_column, SeenBy seen_by) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int column = Layout::column_of(i);
    const u64 seen = seen_by(Layout::query(Layout::row_of(i)), column / SPAN);
    const u32 half = seen >> first_column >> column % SPAN / 32 * 32;
    if (!(half & 1u << column % 32)) scores[i] = minus_infinity();
  }
}

// Hides the keys that are not kept, or lie outside a query's window.
template <class Layout, int N, int SPANS>
DEVICE void mask(float (&scores)[N], const Tile<SPANS, true>& tile, int) {
  hide_unseen<Layout>(scores, Layout::first_column(), [&](int query, int span) {
    const int shift = query - tile.first_key[span];
    return tile.kept[span] & bits_between(tile.lowest + shift, tile.diagonal + shift + 1);
  });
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

}  // namespace sparge
