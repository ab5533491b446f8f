// What both sides need of each query: its LSE, and delta = dot(dO, O) - dLSE.
#pragma once
#include "attention/block_info.h"
#include "backward/params.h"

namespace sparge {

constexpr int STATS_LANES = 8;  // That share a query

// One workgroup of SPAN * STATS_LANES threads takes a span of positions.
template <Element ELEMENT>
DEVICE void write_query_stats(const QueryStatsParams& p, u32 span) {
  const Geometry& g = p.geometry;
  const u32 spans = p.stats.pitch / SPAN, batch_head = span / spans, first = span % spans * SPAN;
  const int batch = batch_head / g.q_heads, head = batch_head % g.q_heads;
  const Sequence sequence = sequence_of(g, batch);
  const int* const order = p.q_order ? p.q_order + i64(batch_head) * g.sq : nullptr;
  const i64 first_lse = batch * p.lse_batch_stride + head * p.lse_head_stride + sequence.q_start;
  const auto token_of = [&](int position) {
    return position < sequence.sq ? token_at(order, position, sequence.sq) : -1;
  };
  const auto lse_of = [&](int token) {
    return token < 0 ? minus_infinity() : load_constant(p.lse + first_lse + token);
  };

  if (thread_index() < SPAN) {
    const float lse = lse_of(token_of(first + thread_index()));
    const LaneMask have_keys = ballot(lse != minus_infinity());
    p.stats.lse[i64(span) * SPAN + thread_index()] = lse == minus_infinity() ? -lse : lse * LOG2_E;
    if (p.stats.bits && lane_index() == 0)
      reinterpret_cast<LaneMask*>(p.stats.bits + span)[thread_index() / WAVE] = have_keys;
  }

  const int row = thread_index() / STATS_LANES, token = token_of(first + row);
  const bool has_keys = lse_of(token) != minus_infinity();
  const auto vecs_of = [&](const Tensor& x) {
    return reinterpret_cast<const Words128*>(
        token_address(x, batch, head, token, sequence.q_start));
  };
  auto* const copy =
      reinterpret_cast<Words128*>(token_address(p.ordered_d_out, batch, head, first + row));
  float dot = 0;
  UNROLL_2_FOR (int vec = thread_index() % STATS_LANES; vec < p.v_dim / VEC_ELEMENTS;
                vec += STATS_LANES) {
    Words128 out = {}, d_out = {};
    if (token >= 0) out = vecs_of(p.out)[vec], d_out = vecs_of(p.d_out)[vec];
    if (p.ordered_d_out.data) copy[vec] = d_out;
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
      dot = fma(unpack<ELEMENT>(out[i / 2])[i % 2], unpack<ELEMENT>(d_out[i / 2])[i % 2], dot);
  }
  dot = reduce<Sum, STATS_LANES>(dot);
  if (has_keys && p.d_lse) dot -= p.d_lse[first_lse + token];
  if (thread_index() % STATS_LANES == 0) p.stats.delta[i64(span) * SPAN + row] = has_keys ? dot : 0;
}

}  // namespace sparge
