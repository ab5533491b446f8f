// Where a main loop's results go: to the caller, or to the buffers that `combine_splits` reads.
#pragma once
#include "attention/tiles.h"

namespace sparge {

// The addresses of one query's results.
struct Output {
  bool exists;
  bool is_partial;  // Then `out` is float32.
  void* out;
  float* lse;  // Or null

  template <class Config>
  DEVICE static Output of(const AttentionParams& p, const QBlock& q_block, int query) {
    const Geometry& g = p.geometry;
    const Sequence sequence = sequence_of<Config::MASKED>(g, q_block.batch);
    int token = q_block.first_query(g) + query;
    const bool exists = token < sequence.sq;
    if (HAS_WEIGHTS<Config> && exists) token = q_block.token(g, p.q_order, query, sequence.sq);
    return of_token(p, q_block, sequence, token, exists);
  }

  DEVICE static Output of_token(const AttentionParams& p, const QBlock& q_block,
                                const Sequence& sequence, int token, bool exists) {
    const i64 head_start = q_block.batch * p.lse_batch_stride + q_block.head * p.lse_head_stride;
    return {exists, false,
            token_address(p.out, q_block.batch, q_block.head, token, sequence.q_start),
            p.lse ? p.lse + head_start + sequence.q_start + token * p.lse_token_stride : nullptr};
  }

  template <class Config>
  DEVICE static Output of_split(const AttentionParams& p, Work work, const QBlock& q_block,
                                int query) {
    const Split& split = p.split;
    if (split.count == 1) return of<Config>(p, q_block, query);
    const i64 at = i64(work.id) * split.queries + query;
    return {query < split.queries, true, split.out + at * p.v_dim, split.lse + at};
  }

  // So many tokens later, or for a partial result so many queries. A negative `row` does not exist.
  DEVICE Output at_row(const AttentionParams& p, int row) const {
    const i64 row_bytes = is_partial ? p.v_dim * sizeof(float) : p.out.token_stride * sizeof(u16);
    return {row >= 0, is_partial, static_cast<u8*>(out) + row * row_bytes,
            lse ? lse + row : nullptr};
  }
};

// Corrects a normalized output for the chance in the Q block's draw of keys. A correction that
// would overflow is left out.
template <Element ELEMENT>
DEVICE float with_residual(float out, float out_factor, float residual) {
  constexpr float LARGEST = ELEMENT == Element::F16 ? 65504 : 0x1.fep127f;
  const float corrected = fma(out, out_factor, residual);
  return fabs(corrected) <= LARGEST ? corrected : out;
}

// Rounding P to 8 bits can lift an output past V's largest value, and so past float16's.
template <Element ELEMENT>
DEVICE float saturated(float out) {
  constexpr float LARGEST = 65504;
  const bool is_near = ELEMENT == Element::F16 && fabs(out) <= LARGEST / 0.875f;
  return is_near ? fclamp(out, -LARGEST, LARGEST) : out;
}

// The last factor of a query's output: the scale of an FP8 cache, and the share of the softmax that
// a sink leaves to the keys. The sink counts as a key of the first split, and enters its `lse`.
template <class Config>
DEVICE float output_factor(const AttentionParams& p, Work work, int query, float& lse) {
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, work.q_block(p));
  const float scale = WIDENS<Config> ? value_at(p.scale_v, q_block.kv_head(g)) : 1;
  if (!Config::HAS_SINKS || work.split(p) > 0) return scale;
  const int packed = min(q_block.first_query(g) + query, p.packed_heads - 1);
  const float sink = value_at(p.sinks, q_block.head * p.packed_heads + packed);
  const float highest = fmax(fmax(lse, sink), LOWEST_FLOAT);
  const float of_keys = fast_exp2((lse - highest) * LOG2_E);
  const float sum = of_keys + fast_exp2((sink - highest) * LOG2_E);
  lse = highest + fast_log2(sum) * LN_2;
  return sum == 0 ? 0 : scale * of_keys * fast_reciprocal(sum);
}

template <class Config>
constexpr bool HAS_OUTPUT_FACTOR = WIDENS<Config> || Config::HAS_SINKS;

// The scales of the columns of an 8-bit V.
template <class Config>
DEVICE const float* value_scales(const AttentionParams& p, const QBlock& q_block) {
  return p.quantized.v_scales + q_block.batch_kv_head(p.geometry) * Config::V_DIM;
}

}  // namespace sparge
