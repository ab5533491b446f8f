// Where a row lies, and which keys it sees. Mirrors host_ref/geometry.py.
#pragma once
#include "common/params.h"

namespace sparge {

DEVICE double value_at(const Series& series, int i) {
  return series.each ? series.each[i] : series.all;
}

DEVICE u16* token_address(const Tensor& x, int batch, int head, int token) {
  return x.data + batch * x.batch_stride + head * x.head_stride + token * x.token_stride;
}

// The token at a position of an order, or of none. A damaged order leads nowhere outside the head.
DEVICE int token_at(const int* order, int position, int tokens) {
  return order ? lesser<u32>(order[position], tokens - 1) : position;
}

DEVICE int count_rows(const Geometry& g) { return g.batch * g.q_heads * g.nq; }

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

  // The row's query r sees keys up to diagonal + r. Without a causal mask that is past the end.
  DEVICE int diagonal(const Geometry& g) const {
    if (!g.is_causal) return g.sk;
    return first_query(g) + int(clamp<double>(value_at(g.q_offset, batch), -g.sq, g.sk));
  }

  // How many leading K blocks hold a key that one of the row's queries sees.
  DEVICE int visible_blocks(const Geometry& g) const {
    const int queries = lesser(g.blkq, g.sq - first_query(g));
    return ceil_div(clamp(diagonal(g) + queries, 0, g.sk), g.blkk);
  }

  // The first K block that holds some query's last visible key, or nk without a causal mask.
  DEVICE int first_diagonal_block(const Geometry& g) const {
    return g.is_causal ? clamp(diagonal(g), 0, g.sk - 1) / g.blkk : g.nk;
  }
};

}  // namespace sparge
