// The kernels that depend on no dtype or head size.
#include "attention/lut.h"
#include "attention/scheduler.h"
#include "attention/sequences.h"

using namespace sparge;

// The LUT and the count of one row of a user's map.
KERNEL(encode_lut, EncodeLutParams, WAVE) {
  const u8* block_map = p.block_map + i64(group_index()) * p.nk;
  const int count = write_lut_row(p.lut + i64(group_index()) * p.nk, p.nk, [&](int first) {
    return first + lane_index() < p.nk && block_map[first + lane_index()];
  });
  if (lane_index() == 0) p.valid_block_num[group_index()] = count;
}

// Passes a few host numbers to the device as kernel arguments. Unlike a copy from pageable memory,
// a launch never blocks, and a captured graph holds the numbers itself.
KERNEL(store_values, StoreParams, WAVE) {
  for (int i = 0; i < p.count; ++i)
    if (lane_index() == 0) p.to[i] = p.values[i];
}

KERNEL(describe_sequences, SequenceParams, SEQUENCE_THREADS) { write_sequence(p, group_index()); }

KERNEL(separate_decoding, DecodingParams, WAVE) {
  if (lane_index() == 0) separate_if_decoding(p, group_index());
}

KERNEL(list_q_blocks, AttentionParams, SCHEDULE_THREADS) { list_sequence(p, group_index()); }

KERNEL(schedule_q_blocks, AttentionParams, SCHEDULE_THREADS) {
  if (!is_idle(p)) write_schedule(p);
}
