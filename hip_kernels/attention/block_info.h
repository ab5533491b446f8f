// Where a row lies, and which keys it sees. Mirrors host_ref/geometry.py.
//
// Without MASKED, the compiler may leave out all masks but the causal one.
#pragma once
#include "attention/params.h"

namespace sparge {

DEVICE double value_at(const ScalarOrArray& series, int i) {
  return series.each ? load_constant(series.each + i) : series.all;
}

// `start` is the sequence's, from `Sequence`.
DEVICE u16* token_address(const Tensor& x, int batch, int head, int token, int start = 0) {
  return x.data + batch * x.batch_stride + start * x.start_stride + head * x.head_stride +
         token * x.token_stride;
}

// The token at a position of an order, or of none. A damaged order leads nowhere outside the head.
DEVICE int token_at(const int* order, int position, int tokens) {
  return order ? lesser<u32>(order[position], tokens - 1) : position;
}

template <bool MASKED = true>
DEVICE Sequence sequence_of(const Geometry& g, int batch) {
  if (!MASKED || !g.sequences) return {0, 0, g.sq, 0, g.sk, g.sk};
  const Sequence* const x = g.sequences + batch;
  return {load_constant(&x->q_start), load_constant(&x->k_start),
          g.is_varlen ? load_constant(&x->sq) : g.sq, load_constant(&x->first_key),
          load_constant(&x->end_key), load_constant(&x->kept_keys)};
}

DEVICE u64 bits_below(int end) { return end >= SPAN ? ~u64(0) : (u64(1) << greater(end, 0)) - 1; }
DEVICE u64 bits_between(int first, int end) { return bits_below(end) & ~bits_below(first); }

// The tokens of one head that no length or padding mask hides.
struct KeptTokens {
  const u64* bits;  // Null leaves no holes.
  int first, end;

  template <bool MASKED = true>
  DEVICE static KeptTokens keys(const Geometry& g, int batch, int kv_head) {
    const i64 spans = ceil_div(g.sk, SPAN);
    if (MASKED && g.keys_are_ordered)
      return {g.key_bits + (batch * g.kv_heads + kv_head) * spans, 0, g.sk};
    const Sequence x = sequence_of<MASKED>(g, batch);
    return {MASKED && g.key_bits ? g.key_bits + batch * spans : nullptr, x.first_key, x.end_key};
  }

  DEVICE KeptTokens between(int from, int to) const {
    return {bits, greater(first, from), lesser(end, to)};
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
    const int count = count_bits(from(block * block_rows));
    return block_rows == SPAN ? count : count + count_bits(from(block * block_rows + SPAN));
  }
};

DEVICE int count_rows(const Geometry& g) { return g.batch * g.q_heads * g.nq; }

// With stand-ins, the blocks' means follow K's and V's whole blocks as more tokens.
DEVICE int first_mean(const Geometry& g) { return g.nk * g.blkk; }

// One Q block of one head.
struct Row {
  int batch, head, q_block;

  DEVICE static Row at(const Geometry& g, u32 index) {
    const u32 batch_head = index / u32(g.nq);
    const u32 batch = batch_head / u32(g.q_heads);
    return {int(batch), int(batch_head - batch * g.q_heads), int(index - batch_head * g.nq)};
  }

  DEVICE int kv_head(const Geometry& g) const { return u32(head) / (u32(g.q_heads) / g.kv_heads); }
  DEVICE int first_query(const Geometry& g) const { return q_block * g.blkq; }
};

// What the queries of a row, or of several in turn, see. Query r sees the kept keys from
// `lowest + r` to `diagonal + r`. Where no mask sets a bound, it lies beyond the keys.
struct BlockInfo {
  int queries;  // Not above 0 past the end of a sequence
  int lowest, diagonal;
  KeptTokens kept, seen;
  int first_block, end_block;  // Between them lie the visible blocks, and perhaps holes.

  template <bool MASKED = true>
  DEVICE static BlockInfo of(const Geometry& g, const Row& row, int q_blocks = 1) {
    const int first = row.first_query(g);
    const auto bound = [&](double reach) {
      return first + int(clamp<double>(value_at(g.q_offset, row.batch) + reach, -g.sq, g.sk));
    };
    BlockInfo x;
    x.queries = lesser(q_blocks * g.blkq, sequence_of<MASKED>(g, row.batch).sq - first);
    x.lowest = MASKED ? bound(-g.window_left) : -g.sq;
    x.diagonal = g.has_diagonal ? bound(g.window_right) : g.sk;
    x.kept = KeptTokens::keys<MASKED>(g, row.batch, row.kv_head(g));
    x.seen = x.kept.between(MASKED ? x.lowest : 0, x.diagonal + x.queries);
    const bool blind = x.seen.first >= x.seen.end || (MASKED && x.queries <= 0);
    x.first_block = blind ? 0 : in_blocks(g, x.seen.first);
    x.end_block = blind ? 0 : in_blocks(g, x.seen.end - 1) + 1;
    return x;
  }

  DEVICE bool sees(const Geometry& g, int block) const {
    if (block < first_block || block >= end_block) return false;
    return !seen.bits || seen.count_in_block(block, g.blkk);
  }

  // The first K block that holds some query's last visible key, or nk where position sets none.
  DEVICE int first_diagonal_block(const Geometry& g) const {
    return g.has_diagonal ? in_blocks(g, greater(lesser(diagonal, kept.end - 1), 0)) : g.nk;
  }

  // Whether position may hide a part of this block from one of the queries.
  DEVICE bool cuts(const Geometry& g, int block) const {
    return block >= first_diagonal_block(g) || block * g.blkk < lowest + queries - 1;
  }

  DEVICE int sink_block(const Geometry& g) const { return in_blocks(g, kept.first); }

 private:
  DEVICE static int in_blocks(const Geometry& g, u32 key) { return key / SPAN >> (g.blkk > SPAN); }
};

}  // namespace sparge
