// One workgroup's top-k of many small integers, by a histogram and with no sort.
#pragma once
#include "arch/wave.h"

namespace sparge {

constexpr int LANE_ITEMS = 8;  // Read at once, and adjacent. Arrays are padded to it.
using BinRun = Vector<u16, LANE_ITEMS>;

template <int THREADS, int BINS>
class Histogram {
  static constexpr int WAVES = THREADS / WAVE, EACH = BINS / THREADS;

 public:
  // A barrier must come between this and `add`.
  DEVICE Histogram() {
    UNROLL_FOR (int i = 0; i < EACH; ++i) counts()[i * THREADS + thread_index()] = 0;
    if (thread_index() == 0) counts()[BINS] = 0;
  }

  DEVICE void add(int bin) { atomic_add(&counts()[bin], 1); }

  // Turns the counts into suffix sums. Call it after the last `add`, and before the rest.
  DEVICE void finish() {
    int* const local = &counts()[BINS - 1 - thread_index() * EACH];
    group_barrier();
    int sum = 0;
    UNROLL_FOR (int i = 0; i < EACH; ++i) sum += local[-i];
    const int so_far = prefix_sum(sum);
    int higher = in_earlier_waves<0>(shuffle(so_far, WAVE - 1)) + so_far - sum;
    UNROLL_FOR (int i = 0; i < EACH; ++i) local[-i] = higher += local[-i];
    group_barrier();
  }

  DEVICE int at_least(int bin) const { return counts()[bin]; }

  // The highest bin with at_least(bin) >= wanted.
  DEVICE int bin_for(int wanted) const {
    int bin = 0;
    UNROLL_FOR (int step = BINS / 2; step > 0; step /= 2)
      if (at_least(bin + step) >= wanted) bin += step;
    return bin;
  }

  // A stable partition that puts the `wanted` highest items first. It calls
  // `visit(first, positions)` with the new positions of a lane's items. Earlier items win ties.
  template <class Visit>
  DEVICE void partition(const u16* bins, int count, int wanted, Visit visit) const {
    constexpr int STEP = LANE_ITEMS * WAVE;
    const int cut = bin_for(wanted), ties_wanted = wanted - at_least(cut + 1);
    const int length = ceil_div(count, WAVES * STEP) * STEP;
    const int start = thread_index() / WAVE * length, end = min(start + length, count);

    int above = 0, ties = 0;
    UNROLL_2_FOR (int first = start + lane_index() * LANE_ITEMS; first < end; first += STEP) {
      const u32 both = Marks(bins, first, end, cut).count();
      above += both % TIE;
      ties += both / TIE;
    }
    above = in_earlier_waves<1>(sum_lanes(above));
    ties = in_earlier_waves<2>(sum_lanes(ties));

    for (int step = start; step < end; step += STEP) {
      const int first = step + lane_index() * LANE_ITEMS;
      const Marks marks(bins, first, end, cut);
      const u32 so_far = prefix_sum(marks.count()), before = so_far - marks.count();
      int ties_left = ties_wanted - ties - before / TIE;
      int chosen_before = above + before % TIE + ties_wanted - max(ties_left, 0);
      Vector<int, LANE_ITEMS> positions;
      UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i) {
        const int tie = marks.bits / TIE >> i & 1;
        const int chosen = (marks.bits >> i & 1) | (ties_left > 0 ? tie : 0);
        positions[i] = chosen ? chosen_before : wanted + (first + i - chosen_before);
        chosen_before += chosen;
        ties_left -= tie;
      }
      if (first < end) visit(first, positions);
      const u32 in_step = shuffle(so_far, WAVE - 1);
      above += in_step % TIE;
      ties += in_step / TIE;
    }
  }

 private:
  static constexpr u32 TIE = 1 << 16;

  // Bit i is set if item i of a run is above the cut, and bit 16 + i if it equals the cut.
  struct Marks {
    u32 bits = 0;

    DEVICE Marks(const u16* bins, int first, int end, int cut) {
      if (first >= end) return;
      const BinRun run = *reinterpret_cast<const BinRun*>(bins + first);
      UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i)
        bits |= (run[i] > cut ? 1 : run[i] == cut ? TIE : 0) << i;
      bits &= ((1 << min(end - first, LANE_ITEMS)) - 1) * (TIE + 1);
    }

    DEVICE u32 count() const { return popcount(bits % TIE) + popcount(bits / TIE) * TIE; }
  };

  DEVICE static auto& counts() {
    SHARED int of_bin[BINS + 1];
    return of_bin;
  }

  // The sum of `local` over the earlier waves. Each USE has its own shared memory.
  template <int USE>
  DEVICE static int in_earlier_waves(int local) {
    SHARED int of_wave[WAVES];
    const int wave = thread_index() / WAVE;
    if (lane_index() == 0) of_wave[wave] = local;
    group_barrier();
    return sum_lanes(lane_index() < wave ? of_wave[lane_index()] : 0);
  }
};

}  // namespace sparge
