// Within: draws the pairs of queries whose error is measured.
// Mirrors host_ref/keys/sample.py, which gives the reasons.
#pragma once
#include "select/keys/estimate.h"
#include "select/rows.h"

namespace sparge {

constexpr int CANDIDATES = 2 * ROW_LANES;

// The position in a Q block of its query number `n`, where `skips_padding` leaves out padded ones.
DEVICE int nth_query(const KeyParams& p, const QBlock& q_block, int n, bool skips_padding) {
  const Geometry& g = p.geometry;
  if (!skips_padding) return n;
  const int sq = sequence_of(g, q_block.batch).sq;
  for (int query = 0;; ++query)
    if (!is_padding(g, q_block.batch, q_block.token(g, p.q_order, query, sq)) && n-- == 0)
      return query;
}

// A row group's candidates for its pair. Lane l finds numbers l and ROW_LANES + l.
template <class Config>
class Candidates {
 public:
  // They start at number `n` of the Q block's `count` real queries, out of `queries`.
  DEVICE Candidates(const KeyParams& p, const Segment& segment, int block, int n, int count,
                    int queries) {
    const Geometry& g = p.geometry;
    const QBlock q_block = segment.q_block(block);
    const Sequence sequence = sequence_of(g, q_block.batch);
    int probes[2];
    UNROLL_FOR (int i = 0; i < 2; ++i) {
      const int step = (i * ROW_LANES + thread_index() % ROW_LANES) * count / CANDIDATES;
      const int query = nth_query(p, q_block, (n + step) % count, count < queries);
      tokens_[i] = q_block.token(g, p.q_order, query, sequence.sq);
      probes[i] = (segment.start + block) * Config::PROBES + query * Config::PROBES / queries;
    }
    using Raw = RawSlice<Config::ELEMENT, Config::DIM>;
    const u16* const head = token_address(p.q, q_block.batch, q_block.head, 0, sequence.q_start);
    UNROLL_4_FOR (int i = 0; i < CANDIDATES; ++i) {
      auto row = Raw::load(head + number(tokens_, i) * p.q.token_stride, p.dim).to_float();
      row.add(Raw::load(p.probes + i64(number(probes, i)) * Config::DIM, p.dim).to_float(), -1);
      const float square = row.dot(row);
      UNROLL_FOR (int j = 0; j < 2; ++j)
        if (i == j * ROW_LANES + thread_index() % ROW_LANES) squares_[j] = square;
    }
  }

  // By systematic sampling, for a `start` between 0 and 1.
  DEVICE void pick_two(float start, SampledPair& pair) const {
    constexpr float EVEN_SHARE = 0.25f;
    const float mean = reduce<Sum, ROW_LANES>(squares_[0] + squares_[1]) / CANDIDATES;
    int shares[2];
    UNROLL_FOR (int i = 0; i < 2; ++i) {
      const float share = mean > 0x1p-120f && mean < 0x1p120f ? squares_[i] / mean : 1;
      shares[i] = float_to_bits((share + EVEN_SHARE) / (1 + EVEN_SHARE));
    }
    float before = 0;
    UNROLL_1_FOR (int i = 0; i < CANDIDATES; ++i) {
      const int token = number(tokens_, i);
      const float share = bits_to_float(number(shares, i));
      UNROLL_FOR (int r = 0; r < 2; ++r)
        if (before <= (start + r) * (CANDIDATES / 2))
          pair.tokens[r] = token, pair.weights[r] = fast_reciprocal(share);
      before += share;
    }
  }

 private:
  DEVICE static int number(const int (&own)[2], int i) {
    return shuffle(i < ROW_LANES ? own[0] : own[1], (lane_index() & -ROW_LANES) + i % ROW_LANES);
  }

  int tokens_[2];
  float squares_[2] = {};  // Of the distance from the probe
};

// A row group draws pair `index`. If all queries are padding, all count.
template <class Config>
DEVICE SampledPair sample_pair(const KeyParams& p, const Segment& segment, u32 index) {
  const Geometry& g = p.geometry;
  int real_queries = 0;
  UNROLL_4_FOR (int i = lane_index(); i < segment.size; i += WAVE)
    real_queries += p.summaries[segment.start + i].real_queries;
  real_queries = sum_lanes(real_queries);
  const int all = BlockInfo::of_several<false>(g, segment.first, segment.size).queries,
            total = real_queries ? real_queries : all;
  if (all <= 0) return {};
  const u32 stratum = index % VEC_ELEMENTS * COLUMN_GROUPS + index / VEC_ELEMENTS;
  int n = stratified_sample<PAIRS>(stratum, total, segment.first.head), block = 0;
  if (total == all) block = n / g.blkq, n %= g.blkq;
  else
    for (; n >= p.summaries[segment.start + block].real_queries; ++block)
      n -= p.summaries[segment.start + block].real_queries;
  const int queries = min(all - block * g.blkq, g.blkq);
  const int count = total == all ? queries : p.summaries[segment.start + block].real_queries;
  SampledPair pair = {block};
  const float start = (hash(segment.first.head, stratum) >> 9) * 0x1p-23f;
  Candidates<Config>(p, segment, block, n, count, queries).pick_two(start, pair);
  return pair;
}

}  // namespace sparge
