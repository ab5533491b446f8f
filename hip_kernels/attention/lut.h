// The LUT: each Q block's kept K blocks, delta-encoded, then zeros. Mirrors host_ref/lut.py.
#pragma once
#include "arch/wave.h"

namespace sparge {

// One wave writes a LUT row and returns its count. `is_kept(first)` answers for block
// `first + lane`, which may exceed `nk`. It may still read the row's old entry for that block.
template <class IsKept>
DEVICE int write_lut_row(int* row, int nk, IsKept is_kept) {
  constexpr int STEPS = 4;
  int* next = row;
  int last_kept = 0;  // Relative to the step's first block
  UNROLL_1_FOR (int start = 0; start < nk; start += STEPS * WAVE) {
    u32 count = 0;
    bool kept[STEPS];
    UNROLL_FOR (int step = 0; step < STEPS; ++step) kept[step] = is_kept(start + step * WAVE);
    UNROLL_FOR (int step = 0; step < STEPS; ++step) {
      const LaneMask all = ballot(kept[step]), before = all & lower_lanes();
      // Without `opaque`, the compiler would branch around this arithmetic.
      const int delta = opaque(lane_index() - (before ? highest_lane(before) : last_kept));
      const u32 position = opaque(count + popcount(before));
      if (kept[step]) next[position] = delta;
      last_kept = (all ? highest_lane(all) : last_kept) - WAVE;
      count += popcount(all);
    }
    next += count;
  }
  const int count = next - row;
  UNROLL_4_FOR (int i = count + lane_index(); i < nk; i += WAVE) row[i] = 0;
  return count;
}

// One wave decodes a LUT row. It stops at the first block from `end_block` on, so a damaged LUT
// causes no access outside K and V.
class LutWalk {
 public:
  static constexpr int END = -1;

  // Takes `count` entries from `first` on, within the row. A null `row` lists every block.
  DEVICE LutWalk(const int* row, int first, int count, int end_block)
      : row_(row ? row + first : row), count_(row ? count : first + count), end_block_(end_block),
        position_(row ? 0 : first) {
    if (!row || !first) return;
    UNROLL_1_FOR (int at = lane_index(); at < first; at += WAVE) blocks_ += row[at];
    blocks_ = sum_lanes(blocks_);
  }

  // With a null row: the block at which the walk ends, and a step over blocks before it.
  DEVICE int end_of_consecutive() const { return row_ ? 0 : count_; }
  DEVICE void skip(int blocks) { position_ += blocks; }

  DEVICE int next() {
    if (position_ >= count_) return END;
    u32 block = position_;
    if (row_) {
      if (position_ % WAVE == 0) {
        const int at = position_ + lane_index();
        blocks_ = read_lane(blocks_, WAVE - 1) + prefix_sum(at < count_ ? row_[at] : 0);
      }
      block = read_lane(blocks_, position_ % WAVE);
    }
    const bool visible = block < u32(end_block_);
    position_ = visible ? position_ + 1 : count_;
    return visible ? int(block) : END;
  }

 private:
  const int* row_;
  int count_, end_block_, position_;
  u32 blocks_ = 0;  // The current WAVE entries as absolute indices, one in each lane
};

}  // namespace sparge
