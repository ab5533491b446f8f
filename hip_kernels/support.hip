// The kernels that depend on no dtype or head size.
#include "common/lut.h"
#include "common/schedule.h"
#include "common/sequences.h"

using namespace sparge;

// The LUT and the count of one row of a user's map.
KERNEL(WAVE) encode_lut(const EncodeLutParams p) {
  const u8* block_map = p.block_map + i64(group_index()) * p.nk;
  const int count = write_lut_row(p.lut + i64(group_index()) * p.nk, p.nk, [&](int first) {
    return first + lane_index() < p.nk && block_map[first + lane_index()];
  });
  if (lane_index() == 0) p.valid_block_num[group_index()] = count;
}

// Carries a few host numbers to the device. Unlike a copy from pageable memory, a launch never
// waits, and a captured graph holds the numbers itself.
KERNEL(WAVE) store_values(const StoreParams p) {
  for (int i = 0; i < p.count; ++i)
    if (lane_index() == 0) p.to[i] = p.values[i];
}

KERNEL(SEQUENCE_THREADS) describe_sequences(const SequenceParams p) {
  describe_sequence(p, group_index());
}

KERNEL(SCHEDULE_THREADS) schedule_rows(const AttentionParams p) { write_schedule(p); }
