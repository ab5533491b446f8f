// The line between two clusters of a sample of tokens. Mirrors host_ref/budget/order.py.
//
// All sums are of bytes, four to an instruction. Each of the first SAMPLE threads holds one token's
// features, to find its side, and a quarter of one feature's column, to add the sides up.
#pragma once
#include "select/budget/features.h"

namespace sparge {

// 64 bytes: the features of a token, or one feature of 64 tokens.
struct Bytes {
  static constexpr int WORDS = PROBES / 4;
  static constexpr u32 ONES = 0x01010101, TOP_BITS = 0x80808080;
  Vector<u32, WORDS> words;

  DEVICE static Bytes all(u32 byte) {
    Bytes x;
    UNROLL for (int i = 0; i < WORDS; ++i) x.words[i] = byte * ONES;
    return x;
  }

  DEVICE void set(int i, int byte) { reinterpret_cast<u8*>(this)[i] = byte; }

  DEVICE int dot(const Bytes other) const {
    int sum = 0;
    UNROLL for (int i = 0; i < WORDS; ++i) sum = dot_bytes(words[i], other.words[i], sum);
    return sum;
  }

  // For bytes of 7 bits. The eighth lends to each, so that none borrows from its neighbour.
  DEVICE void subtract(const Bytes other) {
    UNROLL for (int i = 0; i < WORDS; ++i)
      words[i] = ((words[i] | TOP_BITS) - other.words[i]) ^ TOP_BITS;
  }

  DEVICE Bytes signs() const {
    Bytes x;
    UNROLL for (int i = 0; i < WORDS; ++i) x.words[i] = (words[i] >> 7 & ONES) * 0xfe | ONES;
    return x;
  }
};

constexpr int PLACES = 1024;

// Where tokens lie along the line, as levels of a histogram.
struct Line {
  Vec128 direction;  // Each of four neighbouring lanes has a quarter.
  int centre;
  float gain;

  // The four lanes give the features of one token.
  DEVICE int distance(Vec128 features) const {
    int sum = 0;
    UNROLL for (int i = 0; i < 4; ++i) sum = dot_bytes(direction[i], features[i], sum);
    return reduce<Sum, 4>(sum) - centre;
  }

  DEVICE int place(int distance) const {
    return confine(distance * gain + PLACES / 2, 0, PLACES - 1);
  }
};

class TwoMeans {
  static constexpr int SAMPLE = 256, ROUNDS = 8, PLACES_IN_DEVIATION = 64;

  // The padding spreads rows, and the four quarters of the sample, over the banks.
  struct Shared {
    struct { u32 rows[PROBES][Bytes::WORDS + 1], padding[8]; } quarters[4];
    struct { Bytes bytes; Vec128 padding; } sides[4];
    Bytes centre, direction;
    int extents[PROBES];
  };

 public:
  // Every thread of the workgroup must call this.
  template <int THREADS>
  DEVICE static Line find_line(const Vec128* features, const int* tokens, int count) {
    SHARED Shared shared;
    const u32 thread = thread_index(), feature = thread / 4, quarter = thread % 4;
    const bool works = THREADS == SAMPLE || thread < SAMPLE;
    Bytes row, column;
    if (works) {
      row = reinterpret_cast<const Bytes*>(features)[tokens[u64(thread) * count / SAMPLE]];
      u32* const to = shared.quarters[thread / PROBES].rows[thread % PROBES];
      UNROLL for (int i = 0; i < Bytes::WORDS; ++i) to[i] = row.words[i];
    }
    group_barrier();

    if (works) {
      column = {};
      UNROLL for (int i = 0; i < PROBES; ++i) {
        const u8* const from = reinterpret_cast<const u8*>(shared.quarters[quarter].rows[i]);
        column.words[i / 4] |= u32(from[feature]) << i % 4 * 8;
      }
      const u32 mean = u32(reduce<Sum, 4>(column.dot(Bytes::all(1))) + SAMPLE / 2) / SAMPLE;
      column.subtract(Bytes::all(mean));
      const int extent = reduce<Sum, 4>(column.dot(column.signs()));
      if (quarter == 0) {
        shared.centre.set(feature, mean);
        shared.extents[feature] = extent;
      }
    }
    group_barrier();

    int extent = 1;
    UNROLL for (int i = 0; i < PROBES; i += WAVE)
      extent = greater(extent, shared.extents[i + lane_index()]);
    const float to_bytes = 127.f / reduce<Max>(extent);
    if (works) row.subtract(shared.centre);
    UNROLL_BY(1) for (int round = 0; round < ROUNDS; ++round) {
      if (works) {
        const bool ahead = round ? row.dot(shared.direction) > 0 : thread < SAMPLE / 2;
        shared.sides[thread / PROBES].bytes.set(thread % PROBES, ahead ? 1 : -1);
      }
      group_barrier();
      if (works) {
        const int sum = reduce<Sum, 4>(column.dot(shared.sides[quarter].bytes));
        if (quarter == 0) shared.direction.set(feature, int(round_down(sum * to_bytes + 0.5f)));
      }
      group_barrier();
    }

    Line line = {reinterpret_cast<const Vec128*>(&shared.direction)[quarter]};
    const int squared_length = line.distance(line.direction);
    line.centre = line.distance(reinterpret_cast<const Vec128*>(&shared.centre)[quarter]);
    line.gain = to_bytes * (PLACES_IN_DEVIATION * SAMPLE) / greater(squared_length, 1);
    return line;
  }
};

}  // namespace sparge
