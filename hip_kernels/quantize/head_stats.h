// The statistics of a KV head that quantization needs, for each column: the mean key, the factor
// that balances Q against K, and V's absmax. host_ref/quantize.py has the formulas.
#pragma once
#include "quantize/params.h"
#include "select/rows.h"

namespace sparge {

constexpr float MIN_ABSMAX = 0x1p-100f;  // Keeps the inverse of a scale finite.

// The sum of each column over all row groups, or with IS_MAX its maximum.
template <bool IS_MAX, int DIM>
DEVICE RowSlice<DIM> reduce_columns(const RowSlice<DIM>& own) {
  SHARED Vector<float, DIM> of_group[PARTIAL_SUMS];
  group_barrier();
  own.store(of_group[row_group()].items);
  group_barrier();
  RowSlice<DIM> all = {};
  UNROLL_2_FOR (const auto& x : of_group)
    IS_MAX ? all.max_abs(all.load(x.items)) : all.add(all.load(x.items));
  return all;
}

template <int DIM>
DEVICE void store_once(float* row, const RowSlice<DIM>& x) {
  if (row_group() == 0) x.store(row);
}

// One workgroup reduces one of a KV head's `splits` of Q, K or V, which are sides 0, 1 and 2.
template <Element ELEMENT, int DIM, int SIDE>
DEVICE void reduce_stats(const QuantizeParams& p, u32 index) {
  using Rows = RowBatch<ELEMENT, DIM, (DIM <= 128 ? 8 : 4)>;
  const Geometry& g = p.geometry;
  const u32 in_head = SIDE ? g.nk : g.nq;
  const u32 blocks = SIDE ? g.nk : g.q_heads / g.kv_heads * g.nq, first = index / p.splits * blocks;
  RowSlice<DIM> stats = {}, squares = {};
  for (u32 at = index % p.splits; at < blocks; at += p.splits) {
    const Block block = Block::at(g, p.sources[SIDE], SIDE == 0, first + at, in_head);
    if (block.count() == 0) continue;
    Rows::for_each(block, p.dims[SIDE], [&](const Rows& x) {
      UNROLL_FOR (const auto& raw : x.rows) {
        const RowSlice<DIM> row = raw.to_float();
        if (SIDE == 0) {
          const float squared = row.dot(row);
          if (squared > 0x1p-120f && squared < 0x1p120f)
            stats.add_squares(row, fast_reciprocal(squared));
        }
        if (SIDE == 1) stats.add(row), squares.add_squares(row);
        if (SIDE == 2) stats.max_abs(row);
      }
    });
  }
  store_once(p.partial_stats[SIDE] + i64(index) * DIM, reduce_columns<SIDE == 2>(stats));
  if (SIDE == 1) store_once(p.partial_squares + i64(index) * DIM, reduce_columns<false>(squares));
}

// A row group's part of a head's splits.
template <bool IS_MAX, int DIM>
DEVICE RowSlice<DIM> load_splits(const QuantizeParams& p, const float* partials, u32 batch_head) {
  partials += i64(batch_head) * p.splits * DIM;
  RowSlice<DIM> own = {};
  UNROLL_4_FOR (int split = row_group(); split < p.splits; split += PARTIAL_SUMS) {
    const auto x = own.load(partials + split * DIM);
    IS_MAX ? own.max_abs(x) : own.add(x);
  }
  return own;
}

// Each column's share of the row's sum, with a floor. All are equal if the sum is 0 or not finite.
template <int DIM>
DEVICE RowSlice<DIM> shares_of(RowSlice<DIM> x) {
  constexpr float LEAST_SHARE = 0x1p-18f;
  float sum = 0;
  x.for_each([&](float& value) { sum += value; });
  sum = reduce<Sum, ROW_LANES>(sum);
  const bool is_usable = sum > 0x1p-120f && sum < 0x1p120f;
  x.for_each([&](float& value) { value = is_usable ? fmax(value / sum, LEAST_SHARE) : 1; });
  return x;
}

// One workgroup finds the mean key and the balance of one head.
template <int DIM>
DEVICE void combine_qk_stats(const QuantizeParams& p, u32 batch_head) {
  constexpr float LEAST_VARIANCE = 0x1p-16f;  // Of the mean square. Any less is lost in rounding.
  const float keys = max(sequence_of(p.geometry, batch_head / p.geometry.kv_heads).kept_keys, 1);
  auto of_q = load_splits<false, DIM>(p, p.partial_stats[0], batch_head);
  auto mean = load_splits<false, DIM>(p, p.partial_stats[1], batch_head);
  auto variance = load_splits<false, DIM>(p, p.partial_squares, batch_head);
  of_q = reduce_columns<false>(of_q), mean = reduce_columns<false>(mean);
  variance = reduce_columns<false>(variance);
  mean.for_each(variance, [&](float& x, float& square) {
    x /= keys, square /= keys;
    square = fmax(square - x * x, LEAST_VARIANCE * square);
  });
  store_once(p.mean_key + i64(batch_head) * DIM, mean);

  auto balance = shares_of(variance);
  of_q = shares_of(of_q);
  balance.for_each(of_q, [](float& x, float& q) { x = fast_exp2(fast_log2(x / q) / 4); });
  store_once(p.balance + i64(batch_head) * DIM, balance);
}

template <int DIM>
DEVICE void combine_v_stats(const QuantizeParams& p, u32 batch_head) {
  auto scales = reduce_columns<true>(load_splits<true, DIM>(p, p.partial_stats[2], batch_head));
  scales.for_each([](float& x) { x = fmax(x, MIN_ABSMAX) / FP8_MAX; });
  store_once(p.to.v_scales + i64(batch_head) * DIM, scales);
}

}  // namespace sparge
