// Where a main loop's results go: to the caller, or as one part of a row to `combine_splits`.
#pragma once
#include "attention/block_info.h"
#include "attention/queue.h"

namespace sparge {

// The memory for one query.
struct Destination {
  bool exists;
  bool is_partial;  // Then `out` is float32.
  void* out;
  float* lse;  // Or null

  template <class Config>
  DEVICE static Destination of(const AttentionParams& p, const Row& row, int query_in_row) {
    const Geometry& g = p.geometry;
    const Sequence sequence = sequence_of<Config::MASKED>(g, row.batch);
    int token = row.first_query(g) + query_in_row;
    const bool exists = token < sequence.sq;
    if (Config::BLOCK_MEANS && p.block_means.q_order && exists)
      token = token_at(p.block_means.q_order + i64(row.batch * g.q_heads + row.head) * g.sq, token,
                       sequence.sq);
    const i64 head_start = row.batch * p.lse_batch_stride + row.head * p.lse_head_stride;
    return {exists, false, token_address(p.out, row.batch, row.head, token, sequence.q_start),
            p.lse ? p.lse + head_start + sequence.q_start + token : nullptr};
  }

  template <class Config>
  DEVICE static Destination of_part(const AttentionParams& p, Work work, const Row& row,
                                    int query_in_row) {
    const Split& split = p.split;
    if (split.count == 1) return of<Config>(p, row, query_in_row);
    const i64 at = i64(work.index) * split.queries + query_in_row;
    return {query_in_row < split.queries, true, split.out + at * p.v_dim, split.lse + at};
  }
};

// Those of the columns of an 8-bit V.
template <class Config>
DEVICE const float* value_scales(const AttentionParams& p, const Row& row) {
  const Geometry& g = p.geometry;
  return p.quantized.v_scales + i64(row.batch * g.kv_heads + row.kv_head(g)) * Config::V_DIM;
}

}  // namespace sparge
