// The queries that Budget and Within treat apart. Mirrors host_ref/mask.py.
#pragma once
#include "attention/block_info.h"

namespace sparge {

// Whether the query's own key is hidden, as in the padding of a batch under self-attention.
// The geometry must have the caller's key bits, and not those of ordered keys.
DEVICE bool is_padding(const Geometry& g, int batch, int query) {
  if (!g.sequences || g.is_varlen || !(g.is_causal || g.sq == g.sk)) return false;
  const int key = clamp<double>(query + value_at(g.q_offset, batch), -1, g.sk);
  const Sequence x = sequence_of(g, batch);
  const u64* const bits =
      sequence_of(g, batch).has_key_bits ? g.key_bits + i64(batch) * ceil_div(g.sk, SPAN) : nullptr;
  return key >= 0 && key < g.sk && !KeptTokens{bits, x.first_key, x.end_key}.has(key);
}

// Under a causal mask: whether the Q block holds one of the last `count` queries before any
// padding.
DEVICE bool holds_last_queries(const Geometry& g, const QBlock& q_block, int count) {
  if (!g.is_causal || count == 0) return false;
  const Sequence x = sequence_of(g, q_block.batch);
  const int end = clamp<double>(x.end_key - value_at(g.q_offset, q_block.batch), 0, x.sq);
  return q_block.first_query(g) < end && q_block.first_query(g) + g.blkq > end - count;
}

}  // namespace sparge
