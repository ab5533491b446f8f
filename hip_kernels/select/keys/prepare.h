// Pools the probes of each Q block, and scores the norms of V. Mirrors host_ref/keys/scores.py.
#pragma once
#include "select/budget/tile_mma.h"
#include "select/keys/chances.h"
#include "select/rows.h"

namespace sparge {

constexpr int SCORED_VALUES = 256;  // Per workgroup
static_assert(SCORED_VALUES == 4 * POOL_THREADS);

template <class Config>
DEVICE void pool_probe(const KeyParams& p, u32 index) {
  constexpr int DIM = Config::DIM, IN_FLIGHT = DIM <= 128 ? 4 : 2;
  using Slice = RowSlice<DIM>;
  using Raw = RawSlice<Config::ELEMENT, DIM>;
  SHARED Vector<float, DIM> sums[PARTIAL_SUMS];
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index / Config::PROBES);
  const Sequence sequence = sequence_of(g, q_block.batch);
  const u32 queries = clamp(sequence.sq - q_block.first_query(g), 0, g.blkq);
  const u32 probe = index % Config::PROBES;
  const int first = probe * queries / Config::PROBES;
  const int end = min(max<u32>((probe + 1) * queries / Config::PROBES, first + 1), queries);
  const u16* const head = token_address(p.q, q_block.batch, q_block.head, 0, sequence.q_start);

  const float share = 1.f / max(end - first, 1);
  Slice mean = {};
  for (int start = first + row_group(); start < end; start += IN_FLIGHT * PARTIAL_SUMS) {
    Raw rows[IN_FLIGHT];
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
      const int query = start + i * PARTIAL_SUMS;
      const int token = q_block.token(g, p.q_order, min(query, end - 1), sequence.sq);
      rows[i] = Raw::load(head + token * p.q.token_stride, query < end ? p.dim : 0);
    }
    UNROLL_FOR (const Raw& raw : rows) {
      Slice row = raw.to_float();
      UNROLL_FOR (Float8& vec : row.vecs)
        UNROLL_FOR (float& x : vec.items) x = fabs(x) < infinity() ? x : 0;
      mean.add(row, share);
    }
  }
  mean.store(sums[row_group()].items);
  group_barrier();
  for (int column = 2 * thread_index(); column < DIM; column += 2 * POOL_THREADS) {
    Float2 total = {};
    UNROLL_FOR (const auto& sum : sums) total[0] += sum[column], total[1] += sum[column + 1];
    reinterpret_cast<u32*>(p.probes + i64(index) * DIM)[column / 2] =
        pack<Config::ELEMENT>(total[0], total[1]);
  }
}

// The geometric mean of the squared norms that the row groups give, or 0 if none is usable.
DEVICE float typical_square(float square) {
  SHARED float squares[PARTIAL_SUMS];
  squares[row_group()] = square;
  group_barrier();
  float logs = 0, count = 0;
  UNROLL_FOR (float x : squares)
    if (x >= 0x1p-120f && x < 0x1p120f) logs += fast_log2(x), ++count;
  return count ? fast_exp2(logs / count) : 0;
}

// value_score = 4 * log2(sqrt(1 + 4 * norm**2 / typical_norm**2))
template <class Config>
DEVICE void score_values(const KeyParams& p, u32 index) {
  constexpr int IN_FLIGHT = 4;
  using Raw = RawSlice<Config::ELEMENT, Config::V_DIM>;
  const Geometry& g = p.geometry;
  const u32 parts = ceil_div(g.sk, SCORED_VALUES), batch_head = index / parts;
  const int batch = batch_head / g.kv_heads, head = batch_head % g.kv_heads;
  const int first = index % parts * SCORED_VALUES, end = min(first + SCORED_VALUES, g.nk * SPAN);
  if (p.k_order)
    for (int key = first + thread_index(); key < min(end, g.sk); key += POOL_THREADS)
      p.k_order[i64(batch_head) * g.sk + key] = key;

  u8* const scores = p.value_scores + batch_head * score_pitch(g);
  if (!p.weighs_values) {
    if (const int key = first + 4 * thread_index(); key < end)
      *reinterpret_cast<u32*>(scores + key) = 0;
    return;
  }
  const KeptTokens kept = KeptTokens::keys(g, batch, head);
  const HeadTokens<Config::PAGED> values(g, p.v, batch, head, sequence_of(g, batch).k_start);
  const auto load = [&](int key) {
    return Raw::load(values.address(key), kept.has(key) ? p.v_dim : 0);
  };
  const auto square = [](const Raw& raw) { return raw.to_float().dot(raw.to_float()); };
  const int sample = stratified_sample<PARTIAL_SUMS>(row_group(), max(kept.end - kept.first, 0));
  const float typical = typical_square(square(load(kept.first + sample)));
  const float gain = typical > 0 ? 4 / typical : 0;

  for (int key = first + row_group() * IN_FLIGHT; key < end; key += PARTIAL_SUMS * IN_FLIGHT) {
    Raw rows[IN_FLIGHT];
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) rows[i] = load(key + i);
    u32 bytes = 0;
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
      const float steps = fast_log2(1 + square(rows[i]) * gain) * (STEPS_IN_OCTAVE / 2);
      const int score = fclamp(steps + 0.5f, 0, MAX_VALUE_SCORE);
      bytes |= u32(score < MAX_VALUE_SCORE ? score : OUTLIER) << 8 * i;
    }
    if (thread_index() % ROW_LANES == 0) *reinterpret_cast<u32*>(scores + key) = bytes;
  }
}

}  // namespace sparge
