// Where a Q block lies, and which keys are visible to it. Mirrors host_ref/mask.py.
//
// With MASKED false, only the causal mask is compiled in, and with TOKEN_MASK false no token mask.
#pragma once
#include "arch/wave.h"
#include "attention/token_mask.h"

namespace sparge {

DEVICE double value_at(const ScalarOrArray& x, int i) {
  return x.each ? load_constant(x.each + i) : x.all;
}

// `start` is the sequence's q_start or k_start.
DEVICE u16* token_address(const Tensor& x, int batch, int head, int token, int start = 0) {
  return x.data + batch * x.batch_stride + start * x.start_stride + head * x.head_stride +
         token * x.token_stride;
}

// order[position], or `position` without an order. The clamp keeps a damaged order in bounds.
DEVICE int token_at(const int* order, int position, int tokens) {
  return order ? min<u32>(order[position], tokens - 1) : position;
}

template <bool MASKED = true>
DEVICE Sequence sequence_of(const Geometry& g, int batch) {
  if (!MASKED || !g.sequences) return {0, 0, g.sq, 0, g.sk, g.sk, false};
  const Sequence* const x = g.sequences + batch;
  return {load_constant(&x->q_start),
          load_constant(&x->k_start),
          g.is_varlen ? load_constant(&x->sq) : g.sq,
          load_constant(&x->first_key),
          load_constant(&x->end_key),
          load_constant(&x->kept_keys),
          load_constant(&x->has_key_bits)};
}

// The tokens of one head that remain after the length and padding masks.
struct KeptTokens {
  const u64* bits;  // Null keeps all from `first` to `end`.
  int first, end;

  template <bool MASKED = true>
  DEVICE static KeptTokens keys(const Geometry& g, int batch, int kv_head) {
    const i64 spans = ceil_div(g.sk, SPAN);
    if (MASKED && g.keys_are_ordered)
      return {g.key_bits + (batch * g.kv_heads + kv_head) * spans, 0, g.sk};
    const Sequence x = sequence_of<MASKED>(g, batch);
    return {x.has_key_bits ? g.key_bits + batch * spans : nullptr, x.first_key, x.end_key};
  }

  DEVICE KeptTokens between(int from, int to) const {
    return {bits, max(first, from), min(end, to)};
  }

  // A bit for each token from this one to the end of its span.
  DEVICE u64 from(u32 token) const {
    const int start = token / SPAN * SPAN;
    const u64 range = bits_between(first - start, end - start);
    return (bits && range ? range & load_constant(bits + token / SPAN) : range) >> token % SPAN;
  }

  DEVICE bool has(int token) const {
    if (token < first || token >= end) return false;
    return !bits || load_constant(bits + u32(token) / SPAN) >> u32(token) % SPAN & 1;
  }

  DEVICE int count_in_block(int block, int block_rows) const {
    const int count = popcount(from(block * block_rows));
    return block_rows == SPAN ? count : count + popcount(from(block * block_rows + SPAN));
  }
};

// One Q block of one head.
struct QBlock {
  int batch, head, m_block;

  DEVICE static QBlock at(const Geometry& g, u32 index) {
    index += g.first_q_block;
    const u32 batch_head = index / u32(g.nq);
    const u32 batch = batch_head / u32(g.q_heads);
    return {int(batch), int(batch_head - batch * g.q_heads), int(index - batch_head * g.nq)};
  }

  DEVICE int kv_head(const Geometry& g) const { return u32(head) / (u32(g.q_heads) / g.kv_heads); }
  DEVICE i64 batch_kv_head(const Geometry& g) const { return batch * g.kv_heads + kv_head(g); }
  DEVICE int first_query(const Geometry& g) const { return m_block * g.blkq; }

  // The token of one of its queries, in a sequence of `sq`. `order` may be null.
  DEVICE int token(const Geometry& g, const int* order, int query, int sq) const {
    const i64 head_start = i64(batch * g.q_heads + head) * g.sq;
    return token_at(order ? order + head_start : order, first_query(g) + query, sq);
  }
};

// The mask of one Q block, or of several consecutive ones. Its query r sees the kept keys from
// `window_start + r` to `diagonal + r`, less those that a token mask hides. A bound that no mask
// sets lies outside the keys.
struct BlockInfo {
  int queries;  // At most 0 past the end of a sequence
  int window_start, diagonal;
  KeptTokens kept, visible;
  int first_block, end_block;  // All visible K blocks lie in this range.
  const int* entries;          // One Q block's row of the token mask, or null

  template <bool MASKED = true, bool TOKEN_MASK = MASKED>
  DEVICE static BlockInfo of(const Geometry& g, const QBlock& q_block) {
    BlockInfo x = of_band<MASKED>(g, q_block, 1);
    if (TOKEN_MASK && g.token_mask.blocks) {
      const i64 row = mask_row(g, q_block.batch, q_block.head, q_block.first_query(g));
      const int* const extent = g.token_mask.extents + 2 * row;
      x.visible = x.visible.between(load_constant(extent), load_constant(extent + 1));
      x.entries = g.token_mask.blocks + row * ceil_div(g.sk, SPAN);
    }
    x.find_blocks<MASKED>(g);
    return x;
  }

  // Of the token mask, it has only the joint extent. A whole wave calls this for the same Q blocks.
  template <bool TOKEN_MASK>
  DEVICE static BlockInfo of_several(const Geometry& g, const QBlock& q_block, int count) {
    BlockInfo x = of_band<true>(g, q_block, count);
    if constexpr (TOKEN_MASK) {
      int first = g.sk, end = 0;
      UNROLL_1_FOR (int query = lane_index() * g.blkq; query < x.queries; query += WAVE * g.blkq) {
        const i64 row = mask_row(g, q_block.batch, q_block.head, q_block.first_query(g) + query);
        const int* const extent = g.token_mask.extents + 2 * row;
        if (extent[1]) first = min(first, extent[0]), end = max(end, extent[1]);
      }
      x.visible = x.visible.between(uniform(reduce<Min>(first)), uniform(reduce<Max>(end)));
    }
    x.find_blocks<true>(g);
    return x;
  }

  DEVICE int entry(const Geometry& g, int span) const {
    return entries ? load_constant(entries + min(span, ceil_div(g.sk, SPAN) - 1)) : int(FULL_BLOCK);
  }

  DEVICE bool is_visible(const Geometry& g, int block) const {
    if (block < first_block || block >= end_block) return false;
    if (entries && !has_other_than(EMPTY_BLOCK, g, block)) return false;
    return !visible.bits || visible.count_in_block(block, g.blkk);
  }

  DEVICE bool is_cut_by_token_mask(const Geometry& g, int block) const {
    return entries && has_other_than(FULL_BLOCK, g, block);
  }

  // The first K block that the diagonal crosses, or nk if there is no diagonal.
  DEVICE int first_diagonal_block(const Geometry& g) const {
    return g.has_diagonal ? in_blocks(g, max(min(diagonal, kept.end - 1), 0)) : g.nk;
  }

  // Whether the causal mask, the window or the token mask may hide a part of this block.
  DEVICE bool is_partial(const Geometry& g, int block) const {
    return block >= first_diagonal_block(g) || block * g.blkk < window_start + queries - 1 ||
           is_cut_by_token_mask(g, block);
  }

  // The K blocks that the causal mask and the window leave whole, as a range of keys.
  DEVICE KeptTokens visible_to_all(const Geometry& g) const {
    const int first = max(ceil_div(max(window_start + queries - 1, 0), g.blkk), first_block);
    return kept.between(first * g.blkk, min(first_diagonal_block(g), end_block) * g.blkk);
  }

  DEVICE int sink_block(const Geometry& g) const { return in_blocks(g, kept.first); }

 private:
  template <bool MASKED>
  DEVICE static BlockInfo of_band(const Geometry& g, const QBlock& q_block, int q_blocks) {
    const int first = q_block.first_query(g);
    const auto bound = [&](double reach) {
      return first + int(clamp<double>(value_at(g.q_offset, q_block.batch) + reach, -g.sq, g.sk));
    };
    BlockInfo x;
    x.queries = min(q_blocks * g.blkq, sequence_of<MASKED>(g, q_block.batch).sq - first);
    x.window_start = MASKED ? bound(-g.window_left) : -g.sq;
    x.diagonal = g.has_diagonal ? bound(g.window_right) : g.sk;
    x.kept = KeptTokens::keys<MASKED>(g, q_block.batch, q_block.kv_head(g));
    x.visible = x.kept.between(MASKED ? x.window_start : 0, x.diagonal + x.queries);
    x.entries = nullptr;
    return x;
  }

  template <bool MASKED>
  DEVICE void find_blocks(const Geometry& g) {
    const bool is_empty = visible.first >= visible.end || (MASKED && queries <= 0);
    first_block = is_empty ? 0 : in_blocks(g, visible.first);
    end_block = is_empty ? 0 : in_blocks(g, visible.end - 1) + 1;
  }

  DEVICE bool has_other_than(int kind, const Geometry& g, int block) const {
    if (g.blkk == SPAN) return entry(g, block) != kind;
    return entry(g, 2 * block) != kind || entry(g, 2 * block + 1) != kind;
  }

  DEVICE static int in_blocks(const Geometry& g, u32 key) { return key / SPAN >> (g.blkk > SPAN); }
};

}  // namespace sparge
