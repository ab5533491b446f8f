// Copies Q, K and V into their new order, and takes each block's mean on the way.
#pragma once
#include "select/ranges.h"
#include "select/rows.h"

namespace sparge {

// In place of a block's spread, which is otherwise less: it holds a dense token.
constexpr float HOLDS_DENSE = 1000;

// A mean that is not finite becomes 0, so that a weight of 0 hides it.
template <Element ELEMENT>
DEVICE Vec128 pack_means(const Vector<float, VEC_ELEMENTS>& means) {
  const auto finite = [](float x) { return x - x == 0 ? x : 0; };
  Vec128 chunk;
  UNROLL for (int i = 0; i < VEC_ELEMENTS; i += 2)
    chunk[i / 2] = pack<ELEMENT>(finite(means[i]), finite(means[i + 1]));
  return chunk;
}

// One workgroup arranges one block. Those of Q come first, then those of K and of V.
template <class Config>
DEVICE void arrange_block(const BudgetParams& p) {
  constexpr int DIM = Config::DIM, ROWS_IN_FLIGHT = DIM <= 128 ? 4 : 2;
  constexpr int ROWS_AT_ONCE = ROWS_IN_FLIGHT * PARTIAL_SUMS;
  constexpr float LEAST_SPREAD = 0x1p-16f;  // Of the mean square. Less is lost in rounding.
  using Share = RowShare<DIM>;
  using Packed = PackedShare<Config::ELEMENT, DIM>;
  SHARED Vector<float, DIM> row_sums[PARTIAL_SUMS];
  SHARED float square_sums[PARTIAL_SUMS];
  SHARED int dense_rows[PARTIAL_SUMS];
  SHARED u64 kept_rows[PARTIAL_SUMS];

  const Geometry& g = p.geometry;
  const BlockOfSide at = BlockOfSide::of_group(g);
  const int which = at.side;
  const u32 index = at.index;
  const Arrangement& x = p.sides[which];
  const u32 blocks = which ? g.nk : g.nq, batch_head = index / blocks, block = index % blocks;
  const u32 heads = which ? g.kv_heads : g.q_heads;
  const u32 batch = batch_head / heads, head = batch_head % heads;
  const Sequence sequence = sequence_of(g, batch);
  const int block_rows = which ? g.blkk : g.blkq, tokens = which ? g.sk : sequence.sq;
  const int first = block * block_rows, end = lesser(first + block_rows, tokens);
  const int slot = row_slot(), start_token = which ? sequence.k_start : sequence.q_start;
  const int* const order = x.order ? x.order + i64(batch_head) * (which ? g.sk : g.sq) : nullptr;
  const u64* const bits = p.source_key_bits ? p.source_key_bits + i64(batch) * g.nk : nullptr;
  const KeptTokens kept =
      which ? KeptTokens{bits, sequence.first_key, sequence.end_key}
            : KeptTokens{nullptr, 0, tokens};
  const u16* const source = token_address(x.source, batch, head, 0, start_token);

  Share sum = {};
  float squares = 0;
  int dense = 0;
  u64 own_kept = 0;
  UNROLL_BY(1) for (int start = first; start < first + block_rows; start += ROWS_AT_ONCE) {
    const auto position = [&](int i) { return start + i * PARTIAL_SUMS + slot; };
    int token[ROWS_IN_FLIGHT];
    bool is_kept[ROWS_IN_FLIGHT];
    Packed packed[ROWS_IN_FLIGHT];
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      token[i] = token_at(order, greater(lesser(position(i), end - 1), 0), tokens);
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      is_kept[i] = position(i) < end && kept.has(token[i]);
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      packed[i] = Packed::load(source + token[i] * x.source.token_stride, is_kept[i] ? x.dim : 0);
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      if (x.copy.data) packed[i].store(token_address(x.copy, batch, head, position(i)), x.dim);
      const Share row = packed[i].to_float();
      sum.add(row);
      UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
        UNROLL for (float value : row.chunks[c].items)
          squares = fused_multiply_add(value, value, squares);
      dense |= is_kept[i] && is_dense(p.dense[which > 0], token[i]);
      own_kept |= u64(is_kept[i]) << u32(position(i)) % SPAN;
    }
  }
  sum.store(row_sums[slot].items);
  squares = reduce<Sum, ROW_LANES>(squares);
  if (thread_index() % ROW_LANES == 0) {
    square_sums[slot] = squares;
    dense_rows[slot] = dense;
    kept_rows[slot] = own_kept;
  }
  group_barrier();
  if (thread_index() >= WAVE) return;

  // The slots' bits do not overlap.
  const u64 kept_bits = reduce<Sum, PARTIAL_SUMS>(kept_rows[lane_index() % PARTIAL_SUMS]);
  if (which == 1 && p.ordered_key_bits && thread_index() == 0)
    p.ordered_key_bits[index] = kept_bits;
  const float share = 1.f / greater(which ? count_bits(kept_bits) : end - first, 1);
  Share total = {}, mean = {};
  UNROLL for (int s = 0; s < PARTIAL_SUMS; ++s) total.add(Share::load(row_sums[s].items));
  mean.add(total, share);
  Packed packed;
  UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
    packed.chunks[c] = pack_means<Config::ELEMENT>(mean.chunks[c]);
  if (slot == 0) packed.store(token_address(x.means, batch, head, block), x.dim);
  if (slot == 0 && which == 2 && p.mean_vectors) {
    Vec128* const of_block = p.mean_vectors + i64(batch_head) * (x.dim / VEC_ELEMENTS) * g.nk + block;
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      if (Share::column(c) < x.dim) of_block[Share::column(c) / VEC_ELEMENTS * g.nk] = packed.chunks[c];
  }

  const float square = reduce<Sum, PARTIAL_SUMS>(square_sums[lane_index() % PARTIAL_SUMS]) * share;
  const float variance = max_number(square - mean.squared_norm(), square * LEAST_SPREAD);
  const float log_spread = confine(fast_log2(variance) / 2, 1 - HOLDS_DENSE, HOLDS_DENSE - 1);
  const bool any_dense = any_lane(dense_rows[lane_index() % PARTIAL_SUMS]);
  if (x.log_spread && thread_index() == 0)
    x.log_spread[index] = any_dense ? HOLDS_DENSE : log_spread;
}

}  // namespace sparge
