// Halves runs of blocks into two clusters of tokens. Mirrors host_ref/budget/order.py.
#pragma once
#include "select/budget/histogram.h"
#include "select/budget/two_means.h"

namespace sparge {

constexpr int SHORT_RUN_THREADS = 256, LONG_RUN_THREADS = 1024;

// The runs of one side at this depth. There are none once each block stands alone.
DEVICE u32 count_runs(const OrderParams& p, const OrderSide& side) {
  return side.blocks > 1 << p.depth ? p.geometry.batch * side.heads << p.depth : 0;
}

// One workgroup splits one run. Those for Q come first, and then those for K.
template <int THREADS>
DEVICE void split_run(const OrderParams& p) {
  const u32 q_runs = count_runs(p, p.sides[0]);
  const bool is_k = group_index() >= q_runs;
  const OrderSide& side = p.sides[is_k];
  const u32 index = group_index() - is_k * q_runs, run = index & ((1 << p.depth) - 1);
  const u32 batch_head = index >> p.depth;
  const int* const counts = side.counts + batch_head / side.heads * 2;
  const int fixed = ceil_div(counts[0], side.block_rows);  // The blocks that hold dense tokens
  const int free = ceil_div(counts[1], side.block_rows) - fixed;
  const auto edge = [&](u32 half) {
    const int block = fixed + (u64(2 * run + half) * free >> (p.depth + 1));
    return lesser(block * side.block_rows, counts[1]);
  };
  const int first = edge(0), wanted = edge(1) - first, count = edge(2) - first;
  if (wanted == 0 || wanted == count) return;

  const i64 head_start = i64(batch_head) * side.length;
  const Vec128* const features = side.features + head_start * FEATURE_CHUNKS;
  int* const order = side.order + head_start + first;
  Histogram<THREADS, PLACES> histogram;
  const Line line = TwoMeans::find_line<THREADS>(features, order, count);

  const i64 padded_start = i64(batch_head) * side.padded_length + first;
  int* const old_order = side.old_order + padded_start;
  u16* const places = side.places + padded_start;
  // Four neighbouring lanes read each other's tokens together, which makes for whole cache lines.
  constexpr int IN_FLIGHT = 2;
  const int quarter = thread_index() % 4;
  for (int start = thread_index() / WAVE * WAVE * IN_FLIGHT; start < count;
       start += THREADS * IN_FLIGHT) {
    const auto position = [&](int i) { return start + i * WAVE + lane_index(); };
    int tokens[IN_FLIGHT];
    Vec128 parts[IN_FLIGHT][4];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) tokens[i] = order[lesser(position(i), count - 1)];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      UNROLL for (int owner = 0; owner < 4; ++owner) {
        const u32 token = shuffle(tokens[i], lane_index() - quarter + owner);
        parts[i][owner] = features[token * FEATURE_CHUNKS + quarter];
      }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      int own_distance = 0;
      UNROLL for (int owner = 0; owner < 4; ++owner) {
        const int distance = line.distance(parts[i][owner]);
        if (owner == quarter) own_distance = distance;
      }
      if (position(i) < count) {
        old_order[position(i)] = tokens[i];
        histogram.add(places[position(i)] = line.place(own_distance));
      }
    }
  }
  histogram.finish();

  histogram.partition(places, count, wanted, [&](int from, const Vector<int, RUN>& to) {
    const auto tokens = *reinterpret_cast<const Vector<int, RUN>*>(old_order + from);
    UNROLL for (int i = 0; i < RUN; ++i)
      if (from + i < count) order[to[i]] = tokens[i];
  });
}

}  // namespace sparge
