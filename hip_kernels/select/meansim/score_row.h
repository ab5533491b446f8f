// A Q block's row of scores. A candidate's score is finite.
#pragma once
#include "arch/wave.h"

namespace sparge {

// The score of a block that is no candidate. No comparison holds for it, and fmax ignores it.
DEVICE float no_candidate() { return bits_to_float(0x7fc00000u); }

constexpr int LANE_SCORES = 8;     // Visited at once
constexpr int CACHE_PADDING = 16;  // The cache holds a multiple of this many scores for each lane.

// The scores of the first `count` K blocks, for one wave. They start in the LUT row's memory.
template <bool CACHED>
class ScoreRow {
  static constexpr int STEP = LANE_SCORES * WAVE;

 public:
  const int count;
  float lowest = -minus_infinity(), highest = minus_infinity();

  // If CACHED, this copies them to shared memory.
  DEVICE ScoreRow(float* scores, int count) : count(count), scores_(scores) {
    constexpr int IN_FLIGHT = 2 * CACHE_PADDING;
    int first = 0;
    UNROLL_1_FOR (; first + IN_FLIGHT * WAVE <= count; first += IN_FLIGHT * WAVE)
      load<IN_FLIGHT>(first, IN_FLIGHT * WAVE);
    UNROLL_1_FOR (; first < count; first += CACHE_PADDING * WAVE)
      load<CACHE_PADDING>(first, count - first - lane_index());
    lowest = -reduce<FMax>(-lowest);
    highest = reduce<FMax>(highest);
    group_barrier();
  }

  // The entries that may be touched in a row of `nk` blocks
  DEVICE static int padded(int nk) {
    return CACHED ? ceil_div(nk, CACHE_PADDING * WAVE) * CACHE_PADDING * WAVE : nk;
  }

  DEVICE float& operator[](int block) const {
    extern SHARED Float4 cache[];
    return CACHED ? reinterpret_cast<float*>(cache)[block] : scores_[block];
  }

  // The block of a lane's score `i` in the step from `first` on.
  DEVICE static int block_of(int first, u32 i) {
    return first + (CACHED ? (i / 4 * WAVE + lane_index()) * 4 + i % 4 : i * WAVE + lane_index());
  }

  // Calls `visit(scores, first)` for each step from `start` to `end`.
  template <class Visit>
  DEVICE void for_each(int start, int end, Visit visit) const {
    UNROLL_1_FOR (int first = start; first < end; first += STEP) {
      float scores[LANE_SCORES];
      UNROLL_FOR (int i = 0; i < LANE_SCORES; ++i) {
        const int block = block_of(first, i);
        if constexpr (CACHED)
          scores[i] = reinterpret_cast<const Float4&>((*this)[block_of(first, i / 4 * 4)])[i % 4];
        else scores[i] = block < count ? scores_[block] : no_candidate();
      }
      visit(scores, first);
    }
  }

 private:
  // `left` counts the blocks from the lane's first one on.
  template <int N>
  DEVICE void load(int first, int left) {
    const float* const from = scores_ + first + lane_index();
    float scores[N];
    UNROLL_FOR (int i = 0; i < N; ++i)
      scores[i] = i * WAVE < left ? from[i * WAVE] : no_candidate();
    UNROLL_FOR (int i = 0; i < N; ++i) {
      if (CACHED) (*this)[first + i * WAVE + lane_index()] = scores[i];
      lowest = -fmax(-lowest, -scores[i]);
      highest = fmax(highest, scores[i]);
    }
  }

  float* const scores_;
};

}  // namespace sparge
