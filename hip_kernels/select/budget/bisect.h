// Bisects runs of blocks into two clusters of tokens. Mirrors host_ref/budget/order.py.
#pragma once
#include "select/budget/features.h"
#include "select/budget/histogram.h"

namespace sparge {

constexpr int SHORT_RUN_THREADS = 256, LONG_RUN_THREADS = 1024;

// 64 bytes: the features of a token, or one feature of 64 tokens.
struct Bytes {
  static constexpr int WORDS = PROBES / 4;
  static constexpr u32 ONES = 0x01010101, TOP_BITS = 0x80808080;
  Vector<u32, WORDS> words;

  DEVICE static Bytes all(u32 byte) {
    Bytes x;
    UNROLL_FOR (int i = 0; i < WORDS; ++i) x.words[i] = byte * ONES;
    return x;
  }

  DEVICE void set(int i, int byte) { reinterpret_cast<u8*>(this)[i] = byte; }

  DEVICE int dot(const Bytes other) const {
    int sum = 0;
    UNROLL_FOR (int i = 0; i < WORDS; ++i) sum = dot4(words[i], other.words[i], sum);
    return sum;
  }

  // Bytewise, for 7-bit values. Setting each top bit first keeps borrows within their bytes.
  DEVICE void subtract(const Bytes other) {
    UNROLL_FOR (int i = 0; i < WORDS; ++i)
      words[i] = ((words[i] | TOP_BITS) - other.words[i]) ^ TOP_BITS;
  }

  DEVICE Bytes signs() const {
    Bytes x;
    UNROLL_FOR (int i = 0; i < WORDS; ++i) x.words[i] = (words[i] >> 7 & ONES) * 0xfe | ONES;
    return x;
  }
};

constexpr int BINS = 1024;

// Projects tokens on the axis, into the bins of a histogram.
struct Axis {
  Vec128 direction;  // Each of four adjacent lanes has a quarter.
  int mean;
  float gain;

  // The four lanes give the features of one token.
  DEVICE int distance(Vec128 features) const {
    int sum = 0;
    UNROLL_FOR (int i = 0; i < 4; ++i) sum = dot4(direction[i], features[i], sum);
    return reduce<Sum, 4>(sum) - mean;
  }

  DEVICE int bin(int distance) const { return fclamp(distance * gain + BINS / 2, 0, BINS - 1); }
};

// 2-means on a sample of tokens, which finds the axis between the two centroids.
// All sums are int8 dot products. Each of the first SAMPLE threads holds one token's features, to
// assign it to a cluster, and a quarter of one feature's column, to update the centroids.
class TwoMeans {
  static constexpr int SAMPLE = 256, ROUNDS = 8, BINS_IN_DEVIATION = 64;

  // Padded against bank conflicts, between rows and between the four quarters of the sample.
  struct Shared {
    struct {
      u32 rows[PROBES][Bytes::WORDS + 1], padding[8];
    } quarters[4];
    struct {
      Bytes bytes;
      Vec128 padding;
    } sides[4];
    Bytes mean, direction;
    int extents[PROBES];
  };

 public:
  // Every thread of the workgroup must call this.
  template <int THREADS>
  DEVICE static Axis find_axis(const Vec128* features, const int* tokens, int count) {
    SHARED Shared shared;
    const u32 thread = thread_index(), feature = thread / 4, quarter = thread % 4;
    const bool works = THREADS == SAMPLE || thread < SAMPLE;
    Bytes row, column;
    if (works) {
      row = reinterpret_cast<const Bytes*>(features)[tokens[u64(thread) * count / SAMPLE]];
      u32* const to = shared.quarters[thread / PROBES].rows[thread % PROBES];
      UNROLL_FOR (int i = 0; i < Bytes::WORDS; ++i) to[i] = row.words[i];
    }
    group_barrier();

    if (works) {
      column = {};
      UNROLL_FOR (int i = 0; i < PROBES; ++i) {
        const u8* const from = reinterpret_cast<const u8*>(shared.quarters[quarter].rows[i]);
        column.words[i / 4] |= u32(from[feature]) << i % 4 * 8;
      }
      const u32 mean = u32(reduce<Sum, 4>(column.dot(Bytes::all(1))) + SAMPLE / 2) / SAMPLE;
      column.subtract(Bytes::all(mean));
      const int extent = reduce<Sum, 4>(column.dot(column.signs()));
      if (quarter == 0) {
        shared.mean.set(feature, mean);
        shared.extents[feature] = extent;
      }
    }
    group_barrier();

    int extent = 1;
    UNROLL_FOR (int i = 0; i < PROBES; i += WAVE)
      extent = max(extent, shared.extents[i + lane_index()]);
    const float to_bytes = 127.f / reduce<Max>(extent);
    if (works) row.subtract(shared.mean);
    UNROLL_1_FOR (int round = 0; round < ROUNDS; ++round) {
      if (works) {
        const bool ahead = round ? row.dot(shared.direction) > 0 : thread < SAMPLE / 2;
        shared.sides[thread / PROBES].bytes.set(thread % PROBES, ahead ? 1 : -1);
      }
      group_barrier();
      if (works) {
        const int sum = reduce<Sum, 4>(column.dot(shared.sides[quarter].bytes));
        if (quarter == 0) shared.direction.set(feature, int(floor(sum * to_bytes + 0.5f)));
      }
      group_barrier();
    }

    Axis axis = {reinterpret_cast<const Vec128*>(&shared.direction)[quarter]};
    const int squared_length = axis.distance(axis.direction);
    axis.mean = axis.distance(reinterpret_cast<const Vec128*>(&shared.mean)[quarter]);
    axis.gain = to_bytes * (BINS_IN_DEVIATION * SAMPLE) / max(squared_length, 1);
    return axis;
  }
};

// The number of runs of Q or K at this depth. It is 0 once every run is a single block.
DEVICE u32 count_runs(const OrderParams& p, const OrderSide& side) {
  return side.blocks > 1 << p.depth ? p.geometry.batch * side.heads << p.depth : 0;
}

// One workgroup bisects one run. Those for Q come first, and then those for K.
template <int THREADS>
DEVICE void bisect_run(const OrderParams& p) {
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
    return min(block * side.block_rows, counts[1]);
  };
  const int first = edge(0), wanted = edge(1) - first, count = edge(2) - first;
  if (wanted == 0 || wanted == count) return;

  const i64 head_start = i64(batch_head) * side.length;
  const Vec128* const features = side.features + head_start * FEATURE_VECS;
  int* const order = side.order + head_start + first;
  Histogram<THREADS, BINS> histogram;
  const Axis axis = TwoMeans::find_axis<THREADS>(features, order, count);

  const i64 padded_start = i64(batch_head) * side.padded_length + first;
  int* const old_order = side.old_order + padded_start;
  u16* const bins = side.bins + padded_start;
  // Four adjacent lanes load each of their tokens together, to read whole cache lines.
  constexpr int IN_FLIGHT = 2;
  const int quarter = thread_index() % 4;
  for (int start = thread_index() / WAVE * WAVE * IN_FLIGHT; start < count;
       start += THREADS * IN_FLIGHT) {
    const auto position = [&](int i) { return start + i * WAVE + lane_index(); };
    int tokens[IN_FLIGHT];
    Vec128 quarters[IN_FLIGHT][4];
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) tokens[i] = order[min(position(i), count - 1)];
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i)
      UNROLL_FOR (int owner = 0; owner < 4; ++owner) {
        const u32 token = shuffle(tokens[i], lane_index() - quarter + owner);
        quarters[i][owner] = features[token * FEATURE_VECS + quarter];
      }
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
      int lane_distance = 0;
      UNROLL_FOR (int owner = 0; owner < 4; ++owner) {
        const int distance = axis.distance(quarters[i][owner]);
        if (owner == quarter) lane_distance = distance;
      }
      if (position(i) < count) {
        old_order[position(i)] = tokens[i];
        histogram.add(bins[position(i)] = axis.bin(lane_distance));
      }
    }
  }
  histogram.finish();

  histogram.partition(bins, count, wanted, [&](int from, const Vector<int, LANE_ITEMS>& to) {
    const auto tokens = *reinterpret_cast<const Vector<int, LANE_ITEMS>*>(old_order + from);
    UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i)
      if (from + i < count) order[to[i]] = tokens[i];
  });
}

}  // namespace sparge
