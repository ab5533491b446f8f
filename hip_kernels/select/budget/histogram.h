// A workgroup's choice of the highest among many levels, by counting and with no sort.
#pragma once
#include "arch/wave.h"

namespace sparge {

constexpr int RUN = 8;  // Neighbouring levels that a lane reads at once. Arrays are padded to it.
using LevelRun = Vector<u16, RUN>;

template <int THREADS, int LEVELS>
class Histogram {
  static constexpr int WAVES = THREADS / WAVE, EACH = LEVELS / THREADS;

 public:
  // A barrier must come between this and `add`.
  DEVICE Histogram() {
    UNROLL for (int i = 0; i < EACH; ++i) counts()[i * THREADS + thread_index()] = 0;
    if (thread_index() == 0) counts()[LEVELS] = 0;
  }

  DEVICE void add(int level) { atomic_add(&counts()[level], 1); }

  // Comes after the last `add`, and before all that follows.
  DEVICE void finish() {
    int* const own = &counts()[LEVELS - 1 - thread_index() * EACH];
    group_barrier();
    int sum = 0;
    UNROLL for (int i = 0; i < EACH; ++i) sum += own[-i];
    const int so_far = prefix_sum(sum);
    int higher = in_earlier_waves<0>(shuffle(so_far, WAVE - 1)) + so_far - sum;
    UNROLL for (int i = 0; i < EACH; ++i) own[-i] = higher += own[-i];
    group_barrier();
  }

  DEVICE int at_least(int level) const { return counts()[level]; }

  // The highest level from which on there are `wanted`.
  DEVICE int level_for(int wanted) const {
    int level = 0;
    UNROLL for (int step = LEVELS / 2; step > 0; step /= 2)
      if (at_least(level + step) >= wanted) level += step;
    return level;
  }

  // Calls `visit(first, places)` for each run. The places put the `wanted` highest first and the
  // rest after them, both in their old order. A tie goes to the earlier one.
  template <class Visit>
  DEVICE void partition(const u16* levels, int count, int wanted, Visit visit) const {
    constexpr int STEP = RUN * WAVE;
    const int cut = level_for(wanted), ties_wanted = wanted - at_least(cut + 1);
    const int length = ceil_div(count, WAVES * STEP) * STEP;
    const int start = thread_index() / WAVE * length, end = lesser(start + length, count);

    int above = 0, ties = 0;
    UNROLL_BY(2) for (int first = start + lane_index() * RUN; first < end; first += STEP) {
      const u32 tally = Marks(levels, first, end, cut).tally();
      above += tally % TIE;
      ties += tally / TIE;
    }
    above = in_earlier_waves<1>(sum_lanes(above));
    ties = in_earlier_waves<2>(sum_lanes(ties));

    for (int step = start; step < end; step += STEP) {
      const int first = step + lane_index() * RUN;
      const Marks marks(levels, first, end, cut);
      const u32 so_far = prefix_sum(marks.tally()), before = so_far - marks.tally();
      int ties_left = ties_wanted - ties - before / TIE;
      int chosen_before = above + before % TIE + ties_wanted - greater(ties_left, 0);
      Vector<int, RUN> places;
      UNROLL for (int i = 0; i < RUN; ++i) {
        const int tie = marks.bits / TIE >> i & 1;
        const int chosen = (marks.bits >> i & 1) | (ties_left > 0 ? tie : 0);
        places[i] = chosen ? chosen_before : wanted + (first + i - chosen_before);
        chosen_before += chosen;
        ties_left -= tie;
      }
      if (first < end) visit(first, places);
      const u32 in_step = shuffle(so_far, WAVE - 1);
      above += in_step % TIE;
      ties += in_step / TIE;
    }
  }

 private:
  static constexpr u32 TIE = 1 << 16;

  // Bit i marks a level of a run that is above the cut, and bit 16 + i one that ties with it.
  struct Marks {
    u32 bits = 0;

    DEVICE Marks(const u16* levels, int first, int end, int cut) {
      if (first >= end) return;
      const LevelRun run = *reinterpret_cast<const LevelRun*>(levels + first);
      UNROLL for (int i = 0; i < RUN; ++i)
        bits |= (run[i] > cut ? 1 : run[i] == cut ? TIE : 0) << i;
      bits &= ((1 << lesser(end - first, RUN)) - 1) * (TIE + 1);
    }

    DEVICE u32 tally() const { return count_lanes(bits % TIE) + count_lanes(bits / TIE) * TIE; }
  };

  DEVICE static auto& counts() {
    SHARED int of_level[LEVELS + 1];
    return of_level;
  }

  // The sum of what the waves before this one give. Each USE has memory of its own.
  template <int USE>
  DEVICE static int in_earlier_waves(int own) {
    SHARED int of_wave[WAVES];
    const int wave = thread_index() / WAVE;
    if (lane_index() == 0) of_wave[wave] = own;
    group_barrier();
    return sum_lanes(lane_index() < wave ? of_wave[lane_index()] : 0);
  }
};

}  // namespace sparge
