// Copies Q, K and V into their new order, and takes each block's mean on the way.
#pragma once
#include "select/budget/tile_mma.h"
#include "select/ranges.h"
#include "select/rows.h"

namespace sparge {

// A `log_deviation` above all real ones, which marks a block that holds a dense token.
constexpr float HOLDS_DENSE = 1000;

// A block's row with the largest L1 norm. The row replaces the low bits of its float32 norm, so
// that one integer maximum finds both.
struct LargestRow {
  u32 bits;

  // A row that is not finite counts as zeros. The lanes of a row group must call this together.
  template <int DIM>
  DEVICE static LargestRow of(const RowSlice<DIM>& x, u32 position) {
    float norm = 0;
    UNROLL_FOR (const Float8& vec : x.vecs)
      UNROLL_FOR (float value : vec.items) norm += fabs(value);
    norm = reduce<Sum, ROW_LANES>(norm);
    return {norm - norm == 0 ? float_to_bits(norm) / SPAN * SPAN + position % SPAN : 0};
  }

  DEVICE float norm() const { return bits_to_float(bits / SPAN * SPAN); }
  DEVICE int row() const { return bits % SPAN; }
};

// A mean that is not finite becomes 0, so that P * mean is 0 where P is.
template <Element ELEMENT>
DEVICE Vec128 pack_means(const Float8& means) {
  const auto finite = [](float x) { return x - x == 0 ? x : 0; };
  Vec128 vec;
  UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2)
    vec[i / 2] = pack<ELEMENT>(finite(means[i]), finite(means[i + 1]));
  return vec;
}

// A head of K or V in the order of the blocks. That is its copy, or its pages if it is IN_PLACE.
template <class Config>
class ArrangedHead {
 public:
  DEVICE ArrangedHead(const Geometry& g, const Arrangement& x, const QBlock& head, int column = 0)
      : dim_(x.dim), kept_(KeptTokens::keys<Config::IN_PLACE>(g, head.batch, head.kv_head(g))),
        source_(kv_tokens<Config>(g, x.source, head, column)),
        copy_(token_address(x.copy, head.batch, head.kv_head(g), 0) + column) {}

  // Vector `vec` of a key's first `columns`. A masked key is zeros.
  DEVICE Vec128 load(int block, int key, int vec, int columns) const {
    if (!Config::IN_PLACE)
      return load_vec(copy_ + i64(block) * SPAN * dim_ + key * dim_, vec, columns);
    key += block * SPAN;
    return load_vec(source_.address(key), vec, kept_.has(key) ? columns : 0);
  }

 private:
  const int dim_;
  const KeptTokens kept_;
  const HeadTokens<Config::PAGED> source_;
  const u16* const copy_;
};

// One workgroup arranges one block. Those of Q come first, then those of K and of V.
template <class Config>
DEVICE void arrange_block(const BudgetParams& p) {
  constexpr int DIM = max(Config::DIM, Config::V_DIM), ROWS_IN_FLIGHT = DIM <= 128 ? 4 : 2;
  constexpr int ROWS_AT_ONCE = ROWS_IN_FLIGHT * PARTIAL_SUMS;
  constexpr float MIN_VARIANCE = 0x1p-16f;  // Relative to the mean square; less is rounding error.
  using Slice = RowSlice<DIM>;
  using Raw = RawSlice<Config::ELEMENT, DIM>;
  SHARED Vector<float, DIM> row_sums[PARTIAL_SUMS];
  SHARED float square_sums[PARTIAL_SUMS];
  SHARED int dense_rows[PARTIAL_SUMS];
  SHARED u64 kept_rows[PARTIAL_SUMS];
  SHARED u32 largest_rows[PARTIAL_SUMS];

  const Geometry& g = p.geometry;
  const OperandBlock at = OperandBlock::of_group(g);
  const int which = at.side;
  const u32 index = at.index;
  const Arrangement& x = p.sides[which];
  const u32 blocks = which ? g.nk : g.nq, batch_head = index / blocks, block = index % blocks;
  const u32 heads = which ? g.kv_heads : g.q_heads;
  const u32 batch = batch_head / heads, head = batch_head % heads;
  const Sequence sequence = sequence_of(g, batch);
  const int block_rows = which ? g.blkk : g.blkq, tokens = which ? g.sk : sequence.sq;
  const int first = block * block_rows, end = min(first + block_rows, tokens);
  const int group = row_group(), start_token = which ? sequence.k_start : sequence.q_start;
  const int* const order = x.order ? x.order + i64(batch_head) * (which ? g.sk : g.sq) : nullptr;
  const u64* const bits = sequence.has_key_bits ? p.source_key_bits + i64(batch) * g.nk : nullptr;
  const KeptTokens kept = which ? KeptTokens{bits, sequence.first_key, sequence.end_key}
                                : KeptTokens{nullptr, 0, tokens};
  const HeadTokens<Config::PAGED> source(g, x.source, batch, head, start_token, 0, which);

  Slice sum = {};
  float squares = 0;
  int dense = 0;
  u64 group_kept = 0;
  u32 largest = 0;
  const bool is_surveyed = which == 2 && p.largest_values;
  UNROLL_1_FOR (int start = first; start < first + block_rows; start += ROWS_AT_ONCE) {
    const auto position = [&](int i) { return start + i * PARTIAL_SUMS + group; };
    int token[ROWS_IN_FLIGHT];
    bool is_kept[ROWS_IN_FLIGHT];
    Raw raw[ROWS_IN_FLIGHT];
    UNROLL_FOR (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      token[i] = token_at(order, max(min(position(i), end - 1), 0), tokens);
    UNROLL_FOR (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      is_kept[i] = position(i) < end && kept.has(token[i]);
    UNROLL_FOR (int i = 0; i < ROWS_IN_FLIGHT; ++i)
      raw[i] = Raw::load(source.address(token[i]), is_kept[i] ? x.dim : 0);
    UNROLL_FOR (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      if (x.copy.data) raw[i].store(token_address(x.copy, batch, head, position(i)), x.dim);
      const Slice row = raw[i].to_float();
      sum.add(row);
      UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
        UNROLL_FOR (float value : row.vecs[c].items) squares = fma(value, value, squares);
      if (is_surveyed) largest = max(largest, LargestRow::of(row, position(i)).bits);
      dense |= is_kept[i] && is_dense(p.dense[which > 0], token[i]);
      group_kept |= u64(is_kept[i]) << u32(position(i)) % SPAN;
    }
  }
  sum.store(row_sums[group].items);
  squares = reduce<Sum, ROW_LANES>(squares);
  if (thread_index() % ROW_LANES == 0) {
    square_sums[group] = squares;
    dense_rows[group] = dense;
    kept_rows[group] = group_kept;
    largest_rows[group] = largest;
  }
  group_barrier();
  if (thread_index() >= WAVE) return;

  // The row groups' bits are disjoint, so their sum is their OR.
  const u64 kept_bits = reduce<Sum, PARTIAL_SUMS>(kept_rows[lane_index() % PARTIAL_SUMS]);
  if (which == 1 && p.ordered_key_bits && thread_index() == 0)
    p.ordered_key_bits[index] = kept_bits;
  const float factor = 1.f / max(which ? popcount(kept_bits) : end - first, 1);
  Slice total = {}, mean = {};
  UNROLL_FOR (int s = 0; s < PARTIAL_SUMS; ++s) total.add(Slice::load(row_sums[s].items));
  mean.add(total, factor);
  Raw raw;
  UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
    raw.vecs[c] = pack_means<Config::ELEMENT>(mean.vecs[c]);
  if (group == 0) raw.store(token_address(x.means, batch, head, block), x.dim);
  largest = reduce<Max, PARTIAL_SUMS>(largest_rows[lane_index() % PARTIAL_SUMS]);
  if (group == 0 && is_surveyed) {
    if (thread_index() == 0) p.largest_values[index] = {largest};
    Vec128* const to = p.mean_vectors + i64(batch_head) * (x.dim / VEC_ELEMENTS) * g.nk + block;
    UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
      if (Slice::column(c) < x.dim) to[Slice::column(c) / VEC_ELEMENTS * g.nk] = raw.vecs[c];
  }

  const float square = reduce<Sum, PARTIAL_SUMS>(square_sums[lane_index() % PARTIAL_SUMS]) * factor;
  const float variance = fmax(square - mean.squared_norm(), square * MIN_VARIANCE);
  const float log_deviation = fclamp(fast_log2(variance) / 2, 1 - HOLDS_DENSE, HOLDS_DENSE - 1);
  const bool any_dense = any_lane(dense_rows[lane_index() % PARTIAL_SUMS]);
  if (x.log_deviation && thread_index() == 0)
    x.log_deviation[index] = any_dense ? HOLDS_DENSE : log_deviation;
}

}  // namespace sparge
