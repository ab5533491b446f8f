// The order in which workers take Q blocks. It has no effect on the results.
//
// The default is memory order, so that the workers share one head's K and V in L2. The tail of the
// queue, enough work for two of the longest Q blocks on every worker, goes longest first to balance
// the end. If a head's K and V exceed L2, each window of Q blocks goes longest first too: workers
// then start together, and read the same keys at about the same time.
//
// The varlen batch of a server is mostly padding. So with PAGED, its real Q blocks are listed
// first.
#pragma once
#include "arch/wave.h"
#include "attention/block_info.h"
#include "attention/params.h"

namespace sparge {

// A Q block's row in the block map, which may be broadcast over batch and heads.
DEVICE int map_row(const AttentionParams& p, const QBlock& q_block) {
  const int first = q_block.batch * p.map_batch_stride + q_block.head * p.map_head_stride;
  return first + q_block.m_block - int(p.geometry.first_q_block);
}

DEVICE int count_kept_blocks(const AttentionParams& p, const QBlock& q_block,
                             const BlockInfo& info) {
  if (!p.lut) return info.end_block - info.first_block;
  return clamp(p.valid_block_num[map_row(p, q_block)], 0, info.end_block);
}

// Key lists may come in several launches, as the memory for them allows.
DEVICE bool is_idle(const AttentionParams& p) {
  return p.key_lists.is_idle && *p.key_lists.is_idle;
}

template <class Config>
DEVICE bool is_in_other_launch(const AttentionParams& p, int q_block) {
  return Config::KEY_LISTS && p.key_lists.lists[q_block].length < 0;
}

// One split of one Q block.
struct Work {
  u32 id;  // q_block * splits + split

  DEVICE int q_block(const AttentionParams& p) const {
    return p.split.count > 1 ? id / p.split.count : id;
  }
  DEVICE int split(const AttentionParams& p) const { return id - q_block(p) * p.split.count; }
};

template <bool PAGED = true>
DEVICE int count_queued(const AttentionParams& p) {
  return PAGED && p.queue.listed ? load_constant(p.queue.listed) : p.geometry.q_blocks;
}

template <class Config>
DEVICE int count_work(const AttentionParams& p) {
  return count_queued<Config::PAGED>(p) * p.split.count;
}

DEVICE Work scheduled_work(const AttentionParams& p, u32 work_index) {
  const Work unsorted = {work_index};
  if (!p.queue.order) return unsorted;
  return {u32(p.queue.order[unsorted.q_block(p)] * p.split.count + unsorted.split(p))};
}

// A worker's first work index is its own index. One wave fetches each later one.
DEVICE int next_work_index(const Queue& queue, int work_index) {
  if (!queue.order) return work_index + queue.workers;
  if (lane_index() == 0) work_index = atomic_add(queue.next_work_index, 1);
  return shuffle(work_index, 0);
}

constexpr int SCHEDULE_THREADS = 512;

// One workgroup lists the Q blocks of one sequence, after those of the earlier sequences.
DEVICE void list_sequence(const AttentionParams& p, int batch) {
  const Geometry& g = p.geometry;
  const auto in_head = [&](int i) { return ceil_div(g.sequences[i].sq, g.blkq); };
  int earlier = 0;
  for (int i = thread_index(); i < batch; i += SCHEDULE_THREADS) earlier += in_head(i);
  const int first = reduce_over_group<Sum, SCHEDULE_THREADS>(earlier) * g.q_heads;
  const u32 blocks = in_head(batch), count = blocks * g.q_heads;
  for (u32 i = thread_index(); i < count; i += SCHEDULE_THREADS)
    p.queue.listed[1 + first + i] = (batch * g.q_heads + i / blocks) * g.nq + i % blocks;
  if (batch == g.batch - 1 && thread_index() == 0) p.queue.listed[0] = first + count;
}

DEVICE int queued_q_block(const AttentionParams& p, int position) {
  return p.queue.listed ? p.queue.listed[1 + position] : position;
}

// The prologue and epilogue of a Q block cost about as much as one K block.
DEVICE int q_block_cost(const AttentionParams& p, int position) {
  const int index = queued_q_block(p, position);
  if (p.key_lists.lists) {
    const int length = p.key_lists.lists[index].length, blocks = p.valid_block_num[index];
    return length < 0 ? 1 : blocks + length / SPAN + 1;
  }
  const QBlock q_block = QBlock::at(p.geometry, index);
  return count_kept_blocks(p, q_block, BlockInfo::of(p.geometry, q_block)) + 1;
}

struct CostRange {
  int low, high;
};

DEVICE CostRange cost_range(const AttentionParams& p, int first, int end) {
  int low = 1 << 30, high = 0;
  UNROLL_4_FOR (int i = first + thread_index(); i < end; i += SCHEDULE_THREADS) {
    const int cost = q_block_cost(p, i);
    low = min(low, cost);
    high = max(high, cost);
  }
  return {reduce_over_group<Min, SCHEDULE_THREADS>(low),
          reduce_over_group<Max, SCHEDULE_THREADS>(high)};
}

// A counting sort of these Q blocks by cost, with one bucket for each lane.
DEVICE void order_longest_first(const AttentionParams& p, int first, int end, CostRange range) {
  SHARED int bucket_start[WAVE];
  const int thread = thread_index();
  const auto start_of_bucket = [&](int i) {
    return &bucket_start[u32(range.high - q_block_cost(p, i)) * WAVE /
                         (range.high - range.low + 1)];
  };
  if (thread < WAVE) bucket_start[thread] = 0;
  group_barrier();
  for (int i = first + thread; i < end; i += SCHEDULE_THREADS) atomic_add(start_of_bucket(i), 1);
  group_barrier();
  if (thread < WAVE) {
    const int size = bucket_start[thread];
    bucket_start[thread] = first + prefix_sum(size) - size;
  }
  group_barrier();
  for (int i = first + thread; i < end; i += SCHEDULE_THREADS)
    p.queue.order[atomic_add(start_of_bucket(i), 1)] = queued_q_block(p, i);
}

// Workgroup 0 sorts the tail, and each other one a window of SCHEDULE_THREADS Q blocks before it.
// Without `sorts_windows`, workgroup 0 writes those in memory order.
DEVICE void write_schedule(const AttentionParams& p) {
  const int q_blocks = count_queued(p), thread = thread_index();
  const CostRange all = cost_range(p, 0, q_blocks);
  int tail_start = q_blocks;
  for (i64 work = 0; tail_start > 0 && work < i64(2) * all.high * p.queue.workers;) {
    const int i = tail_start - 1 - thread;
    work += reduce_over_group<Sum, SCHEDULE_THREADS, i64>(i >= 0 ? q_block_cost(p, i) : 0);
    tail_start = max(tail_start - SCHEDULE_THREADS, 0);
  }

  if (group_index() > 0) {
    const int first = (group_index() - 1) * SCHEDULE_THREADS;
    const int end = min(first + SCHEDULE_THREADS, tail_start);
    if (first < end) order_longest_first(p, first, end, cost_range(p, first, end));
    return;
  }
  order_longest_first(p, tail_start, q_blocks, all);
  if (!p.queue.sorts_windows)
    for (int i = thread; i < tail_start; i += SCHEDULE_THREADS)
      p.queue.order[i] = queued_q_block(p, i);
  if (thread == 0) *p.queue.next_work_index = p.queue.workers;
}

}  // namespace sparge
