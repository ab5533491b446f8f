// Splits the long own blocks, and puts the work in order.
//
// No work is longer than half of a worker's share. The splits depend on the lengths alone, and
// neither the order nor the choice of slots has an effect on the results.
//
// The order is that of memory, so that the workers share one head's tokens in L2. Work moves
// forward only as far as it must to end in time: to twice its length before the end.
#pragma once
#include "backward/own_block.h"

namespace sparge {

constexpr int QUEUE_THREADS = 512, MEASURE_THREADS = 128;
constexpr int MIN_BLOCKS_IN_SPLIT = 16, WORK_PER_WORKER = 2;

template <bool OWNS_KEYS>
DEVICE int measure_own_block(const BackwardParams& p, int index) {
  const auto own = OwnBlock<OWNS_KEYS>::at(p, index);
  if (!own.exists(p)) return -1;
  int length = 0;
  UNROLL_1_FOR (int run = 0; run < own.count_runs(p); ++run) length += own.run(p, run).count;
  return length;
}

template <class Visit>
DEVICE void for_each_own_block(const BackwardParams& p, Visit visit) {
  UNROLL_4_FOR (int block = thread_index(); block < p.blocks; block += QUEUE_THREADS)
    if (const int length = load_constant(p.queue.lengths + block); length >= 0)
      visit(block, length);
}

// One workgroup does this. It needs at most 2 * WORK_PER_WORKER slots for each worker.
DEVICE void write_queue(const BackwardParams& p) {
  SHARED int bucket_start[QUEUE_THREADS], slot_count;
  const BackwardQueue& queue = p.queue;
  const int thread = thread_index();

  i64 total = 0;
  for_each_own_block(p, [&](int, int length) { total += length + 1; });
  bucket_start[thread] = 0;
  if (thread == 0) slot_count = 0;
  total = reduce_over_group<Sum, QUEUE_THREADS>(total);
  const u32 longest =
      clamp<i64>(total / (WORK_PER_WORKER * queue.workers) + 1, MIN_BLOCKS_IN_SPLIT, 1 << 30);
  const auto count_splits = [&](u32 length) { return max((length + longest - 1) / longest, 1u); };
  const auto start_of_bucket = [&](int block, u32 length) {
    const float in_memory = block * fast_reciprocal(p.blocks);
    const float latest = 1 - length / count_splits(length) * fast_reciprocal(longest);
    return &bucket_start[clamp(int(min(in_memory, latest) * QUEUE_THREADS), 0, QUEUE_THREADS - 1)];
  };

  for_each_own_block(p, [&](int block, int length) {
    atomic_add(start_of_bucket(block, length), count_splits(length));
  });
  group_barrier();
  int work_count;
  const int size = bucket_start[thread];
  bucket_start[thread] = prefix_sum_over_group<QUEUE_THREADS>(size, work_count) - size;
  group_barrier();
  for_each_own_block(p, [&](int block, int length) {
    const int splits = count_splits(length), each = length / splits, longer = length % splits;
    BackwardWork* const work = queue.work + atomic_add(start_of_bucket(block, length), splits);
    const int slot = splits > 1 ? atomic_add(&slot_count, splits) : -1;
    UNROLL_1_FOR (int i = 0; i < splits; ++i) {
      work[i] = {block, i * each + min(i, longer), each + (i < longer), slot + i};
      if (splits > 1) queue.slots[slot + i] = {block, i == 0 ? splits : 0};
    }
  });
  group_barrier();
  if (thread < 2) queue.next_work_indices[thread] = queue.workers;
  if (thread == 0) *queue.work_count = work_count, *queue.slot_count = slot_count;
}

}  // namespace sparge
