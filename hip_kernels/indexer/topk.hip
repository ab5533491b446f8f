// The top-k of each row of logits, by a radix select with no sort.
#include "common/histogram.h"
#include "indexer/rows.h"

namespace sparge::indexer {

constexpr int TOPK_THREADS = 512, DIGIT_BITS = 11;

// Unsigned integers in the order of the floats. Both zeros are equal, and a NaN is the largest.
DEVICE u32 rank_of(float x) {
  const u32 bits = float_to_bits(x + 0.f);
  return x != x ? ~0u : bits ^ (int(bits) < 0 ? ~0u : 1u << 31);
}

// One row's logits. A thread reads LANE_ITEMS adjacent ones at once.
struct Logits {
  static constexpr int STEP = TOPK_THREADS * LANE_ITEMS;
  const float* values;
  int count;

  // Calls `visit(i, rank)` for each of the thread's items, in the step that begins at `step`.
  template <class Visit>
  DEVICE void read(int step, Visit visit) const {
    const int first = step + thread_index() * LANE_ITEMS;
    if (first >= count) return;
    const auto items = *reinterpret_cast<const Vector<float, LANE_ITEMS>*>(values + first);
    UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i)
      if (first + i < count) visit(i, rank_of(items[i]));
  }
};

struct Threshold {
  u32 rank;  // Of the last logit that is chosen
  int ties;  // How many of that rank are
};

DEVICE Threshold find_threshold(const Logits& logits, int wanted) {
  u32 rank = 0, known = 0;  // The digits so far, and a mask of them
  for (int bits_left = 32; bits_left > 0; bits_left -= DIGIT_BITS) {
    const int shift = max(bits_left - DIGIT_BITS, 0);
    Histogram<TOPK_THREADS, 1 << DIGIT_BITS> histogram;
    group_barrier();
    UNROLL_2_FOR (int step = 0; step < logits.count; step += Logits::STEP)
      logits.read(step, [&](int, u32 x) {
        if ((x & known) == rank) histogram.add((x & ~known) >> shift);
      });
    histogram.finish();
    const u32 digit = histogram.bin_for(wanted);
    wanted -= histogram.at_least(digit + 1);
    rank |= digit << shift, known = ~0u << shift;
    group_barrier();
  }
  return {rank, wanted};
}

// In ascending order. The earlier of two equal logits wins.
DEVICE void list_chosen(const Logits& logits, Threshold threshold, int first_key, int* indices) {
  constexpr u32 TIE = 1 << 16;  // Counts of ties are in the upper half of a word.
  for (int step = 0; step < logits.count; step += Logits::STEP) {
    u32 above = 0, ties = 0, total;
    logits.read(step, [&](int i, u32 x) {
      above |= (x > threshold.rank) << i, ties |= (x == threshold.rank) << i;
    });
    const u32 own = popcount(u64(above)) + popcount(u64(ties)) * TIE;
    const u32 before = prefix_sum_over_group<TOPK_THREADS>(own, total) - own;
    int ties_left = threshold.ties - before / TIE;
    int* next = indices + before % TIE + min<int>(before / TIE, threshold.ties);
    // With && and || in the condition, LLVM 22 loses the increment of `next`.
    UNROLL_FOR (int i = 0; i < LANE_ITEMS; ++i) {
      const int is_tie = ties >> i & 1, is_chosen = (above >> i & 1) | (is_tie & (ties_left > 0));
      if (is_chosen) *next = first_key + step + thread_index() * LANE_ITEMS + i;
      next += is_chosen, ties_left -= is_tie;
    }
    const int ties_taken = min<int>(total / TIE, threshold.ties);
    indices += total % TIE + ties_taken, threshold.ties -= ties_taken;
    group_barrier();
  }
}

}  // namespace sparge::indexer

using namespace sparge;

KERNEL(top_keys, IndexerParams, indexer::TOPK_THREADS) {
  using namespace indexer;
  const Group<Config::QUERIES> group(p, u32(group_index()) / Config::QUERIES);
  const Row row = group.row(u32(group_index()) % Config::QUERIES);
  if (!row.exists) return;
  const Logits logits = {row.logits, row.end - row.start};
  int* const indices = p.indices + row.index(p) * p.topk;
  if (logits.count > p.topk)
    return list_chosen(logits, find_threshold(logits, p.topk), row.start, indices);
  for (int i = thread_index(); i < p.topk; i += TOPK_THREADS)
    indices[i] = i < logits.count ? row.start + i : -1;
}
