// Operations across the lanes of a wave, for any wave size. Every lane must take part.
#pragma once
#include "arch/platform.h"

namespace sparge {

DEVICE int lane_index() { return thread_index() % WAVE; }

DEVICE LaneMask lower_lanes() { return (LaneMask(1) << lane_index()) - 1; }

DEVICE u64 shuffle_64(u64 x, int lane) {
  return u64(shuffle(u32(x >> 32), lane)) << 32 | shuffle(u32(x), lane);
}

// `shuffle_xor` for any type: the value of lane `lane_index() ^ mask`.
template <class T>
DEVICE T exchange(T x, int mask) {
  u32 words[sizeof(T) / 4];
  memcpy(&words, &x, sizeof(T));
  UNROLL_FOR (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = shuffle_xor(words[i], mask);
  memcpy(&x, &words, sizeof(T));
  return x;
}

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};
struct FMax {  // Ignores a NaN.
  DEVICE float operator()(float a, float b) const { return fmax(a, b); }
};
struct Min {
  template <class T> DEVICE T operator()(T a, T b) const { return min(a, b); }
};

// A butterfly reduction over LANES lanes that lie STRIDE apart, nearest first. All get the result.
template <class Op, int LANES = WAVE, int STRIDE = 1, class T>
DEVICE T reduce(T x) {
  UNROLL_FOR (int mask = 1; mask < LANES; mask *= 2) x = Op{}(x, exchange(x, mask * STRIDE));
  return x;
}

template <class Op, int THREADS, class T>
DEVICE T reduce_over_group(T x) {
  constexpr int WAVES = THREADS / WAVE;
  SHARED T of_wave[WAVES];
  x = reduce<Op>(x);
  if (lane_index() == 0) of_wave[thread_index() / WAVE] = x;
  group_barrier();
  x = reduce<Op, WAVES>(of_wave[lane_index() % WAVES]);
  group_barrier();
  return x;
}

template <class Op>
DEVICE u32 inclusive_scan(u32 x, Op op) {
  UNROLL_FOR (int distance = 1; distance < WAVE; distance *= 2) {
    const u32 lower = shuffle(x, (lane_index() - distance) & (WAVE - 1));
    if (lane_index() >= distance) x = op(x, lower);
  }
  return x;
}

DEVICE u32 prefix_sum(u32 x) { return inclusive_scan(x, Sum{}); }
DEVICE int prefix_sum(int x) { return prefix_sum(u32(x)); }
DEVICE float prefix_sum(float x) {
  const auto add = [](u32 a, u32 b) { return float_to_bits(bits_to_float(a) + bits_to_float(b)); };
  return bits_to_float(inclusive_scan(float_to_bits(x), add));
}

// The inclusive prefix sum over a workgroup. A barrier must come between two calls.
template <int THREADS, class T>
DEVICE T prefix_sum_over_group(T x, T& total) {
  SHARED T of_wave[THREADS / WAVE];
  x = prefix_sum(x);
  if (lane_index() == WAVE - 1) of_wave[thread_index() / WAVE] = x;
  group_barrier();
  total = 0;
  UNROLL_FOR (u32 wave = 0; wave < THREADS / WAVE; ++wave) {
    if (wave == thread_index() / WAVE) x += total;
    total += of_wave[wave];
  }
  return x;
}

}  // namespace sparge
