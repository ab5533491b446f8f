// How many keys a Q block expects to compute at each scale. Mirrors host_ref/keys/choose.py.
#pragma once
#include "arch/wave.h"
#include "select/keys/chances.h"
#include "select/keys/segment.h"
#include "select/queries.h"

namespace sparge {

constexpr int GRID = 256;  // The priorities, and as many scales
constexpr int COUNT_THREADS = 128;
constexpr float MAX_FACTOR = 0x1p63f;  // It draws every key.
constexpr float RESIDUAL_SHARE = 0.85f;

DEVICE float grid_scale(u32 i) { return decode(i) * MAX_FACTOR; }

struct QBlockSummary {
  float score_sum;     // Of the decoded scores of its visible keys
  float least_factor;  // At least 1, so that the highest priority is certain. Infinite if dense
  int visible;
  short real_queries;  // Those that are not padding
  short is_last;

  // With 17 significant bits, a factor times a decoded priority is exact.
  DEVICE Draw draw(float scale) const {
    const float factor = fmax(min(scale * fast_reciprocal(score_sum), MAX_FACTOR), least_factor);
    const float cut = bits_to_float(float_to_bits(factor) & ~127u);
    return {cut, RESIDUAL_SHARE * fast_reciprocal(cut * score_sum)};
  }
};

struct QBlockTotals {
  float score_sum;
  int visible, real_queries, dense_queries;

  DEVICE QBlockTotals operator+(const QBlockTotals& x) const {
    return {score_sum + x.score_sum, visible + x.visible, real_queries + x.real_queries,
            dense_queries + x.dense_queries};
  }
};

// Adds the sampled keys' priorities to the histogram. Returns this thread's part of the totals.
template <class Config>
DEVICE QBlockTotals add_to_histogram(const KeyParams& p, int index, const QBlock& q_block,
                                     int* histogram) {
  constexpr int IN_FLIGHT = 4;
  const Geometry& g = p.geometry;
  const BlockInfo info = info_of<Config>(g, q_block);
  const KeyInterval sampled = sampled_keys(g, info);
  const bool has_holes = info.kept.bits || p.dense[1].count;
  const Vec128 *const scores = score_runs(p, index), *const of_values =
                                                         value_score_runs(p, q_block);
  const auto is_plain = [&](int run) {
    if (run * RUN < sampled.first || (run + 1) * RUN > sampled.end) return false;
    if (info.entry(g, run / (SPAN / RUN)) != FULL_BLOCK) return false;
    return !has_holes || (unpadded_in_run(info.kept, run) & ~dense_in_run(p, run)) == WHOLE_RUN;
  };
  const int first = info.first_block * (SPAN / RUN), end = info.end_block * (SPAN / RUN);
  QBlockTotals sums = {};
  for (int start = first + thread_index(); start < end; start += IN_FLIGHT * COUNT_THREADS) {
    Vec128 loaded[IN_FLIGHT][2];
    UNROLL_FOR (int j = 0; j < IN_FLIGHT; ++j) {
      const int run = min(start + j * COUNT_THREADS, end - 1);
      loaded[j][0] = scores[run], loaded[j][1] = of_values[run];
    }
    UNROLL_FOR (int j = 0; j < IN_FLIGHT; ++j) {
      const int run = start + j * COUNT_THREADS;
      const Vec128 priorities = priorities_of(loaded[j][0], loaded[j][1]);
      if (is_plain(run)) {
        UNROLL_FOR (int i = 0; i < RUN; ++i) {
          atomic_add(histogram + byte_at(priorities, i), 1);
          sums.score_sum += decode(byte_at(loaded[j][0], i));
        }
        sums.visible += RUN;
      } else if (const int entry = info.entry(g, run / (SPAN / RUN));
                 run < end && entry != EMPTY_BLOCK) {
        const u32 visible = unpadded_in_run(info.kept, run) &
                            KeyInterval{info.visible.first, info.visible.end}.in_run(run);
        const u32 counted =
            entry == FULL_BLOCK ? visible & sampled.in_run(run) & ~dense_in_run(p, run) : 0;
        UNROLL_FOR (int i = 0; i < RUN; ++i) {
          atomic_add(histogram + byte_at(priorities, i), counted >> i & 1);
          sums.score_sum += visible >> i & 1 ? decode(byte_at(loaded[j][0], i)) : 0;
        }
        sums.visible += popcount(u64(visible));
      }
    }
  }
  if (p.block_map)  // The caller keeps the scores, so none may be left unwritten.
    UNROLL_1_FOR (int run = thread_index(); run < g.nk * (SPAN / RUN); run += COUNT_THREADS)
      if (run < first || run >= end) const_cast<Vec128*>(scores)[run] = {};
  return sums;
}

// For each priority: how many sampled keys lie below it, and the sum of their decoded priorities.
struct Cumulative {
  int keys[GRID + 1];
  float sums[GRID + 1];

  // One wave calls this.
  DEVICE void fill(const int* histogram) {
    constexpr int EACH = GRID / WAVE;
    const int first = lane_index() * EACH;
    int own_keys[EACH], count = 0;
    float own_sums[EACH], sum = 0;
    UNROLL_FOR (int i = 0; i < EACH; ++i) {
      own_keys[i] = count += histogram[first + i];
      own_sums[i] = sum += histogram[first + i] * decode(first + i);
    }
    const int keys_before = prefix_sum(count) - count;
    const float through_previous =
        bits_to_float(shuffle(float_to_bits(prefix_sum(sum)), max(lane_index() - 1, 0)));
    UNROLL_FOR (int i = 0; i < EACH; ++i) {
      keys[first + i + 1] = keys_before + own_keys[i];
      sums[first + i + 1] = (first ? through_previous : 0) + own_sums[i];
    }
    if (!first) keys[0] = sums[0] = 0;
  }

  DEVICE float expected_misses(float factor) const {
    const int above_lowest = float_to_bits(fast_reciprocal(factor)) - float_to_bits(decode(0));
    const int certain = clamp((above_lowest + (1 << 21) - 1) >> 21, 0, GRID);  // Its chance is 1.
    return keys[certain] - factor * sums[certain];
  }
};

// One workgroup writes a Q block's summary and curve.
template <class Config>
DEVICE void count_q_block(const KeyParams& p, int index) {
  constexpr float LEAST_KEYS = 64;
  SHARED int histogram[GRID];
  SHARED Cumulative below;
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const int thread = thread_index(), sq = sequence_of(g, q_block.batch).sq;
  UNROLL_FOR (int i = 0; i < GRID; i += COUNT_THREADS) histogram[i + thread] = 0;
  const bool has_query = q_block.first_query(g) + thread < sq;  // A Q block has COUNT_THREADS.
  const int token = has_query ? q_block.token(g, p.q_order, thread, sq) : 0;
  group_barrier();
  QBlockTotals totals = add_to_histogram<Config>(p, index, q_block, histogram);
  totals.real_queries = has_query && !is_padding(g, q_block.batch, token);
  totals.dense_queries = has_query && is_dense(p.dense[0], token);
  totals = reduce_over_group<Sum, COUNT_THREADS>(totals);
  if (thread < WAVE) below.fill(histogram);
  group_barrier();
  if (thread >= WAVE) return;

  const bool is_last = holds_last_queries(g, q_block, p.dense_last_queries);
  QBlockSummary summary = {fmax(totals.score_sum, decode(0)), 1, totals.visible,
                           short(totals.real_queries), is_last};
  const auto keys_at = [&](int i) {
    return totals.visible - below.expected_misses(summary.draw(grid_scale(i)).factor);
  };
  float expected[GRID / WAVE];
  int least = 0;  // The first scale with enough keys
  UNROLL_FOR (int i = 0; i < GRID / WAVE; ++i) {
    expected[i] = keys_at(i * WAVE + thread);
    least += popcount(ballot(expected[i] < min<float>(LEAST_KEYS, totals.visible)));
  }
  least = min(least, GRID - 1);
  const bool is_dense_q = is_last || totals.dense_queries;
  const float least_keys = is_dense_q ? totals.visible : keys_at(least);
  UNROLL_FOR (int i = 0; i < GRID / WAVE; ++i)
    p.curves[i64(index) * GRID + i * WAVE + thread] = fmax(expected[i], least_keys);
  summary.least_factor = is_dense_q ? infinity() : summary.draw(grid_scale(least)).factor;
  p.summaries[index] = summary;
}

}  // namespace sparge
