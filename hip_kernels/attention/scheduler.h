// The order in which workers take rows.
//
// Rows go in memory order, so that the workers share one head's K and V in L2, with two exceptions.
// The tail of the queue, enough work for two of the longest rows on every worker, goes longest
// first, so that no long row is left for last. And where a head's K and V outgrow L2, workers share
// only what they read at about the same time. Each window of rows then goes longest first too, so
// that the workers start rows together and sweep K in step. The order has no effect on the results.
#pragma once
#include "attention/queue.h"

namespace sparge {

constexpr int SCHEDULE_THREADS = 512;

// Opening and closing a row costs about as much as one block.
DEVICE int row_cost(const AttentionParams& p, int index) {
  const Row row = Row::at(p.geometry, index);
  return row_length(p, row, BlockInfo::of(p.geometry, row)) + 1;
}

struct CostRange {
  int least, most;
};

DEVICE CostRange cost_range(const AttentionParams& p, int first, int end) {
  int least = 1 << 30, most = 0;
  UNROLL_BY(4) for (int row = first + thread_index(); row < end; row += SCHEDULE_THREADS) {
    const int cost = row_cost(p, row);
    least = lesser(least, cost);
    most = greater(most, cost);
  }
  return {reduce_over_group<Min, SCHEDULE_THREADS>(least),
          reduce_over_group<Max, SCHEDULE_THREADS>(most)};
}

// Orders these rows by a counting sort into one class of cost for each lane.
DEVICE void order_longest_first(const AttentionParams& p, int first, int end, CostRange range) {
  SHARED int class_start[WAVE];
  const int thread = thread_index();
  const auto start_of_class = [&](int row) {
    return &class_start[u32(range.most - row_cost(p, row)) * WAVE / (range.most - range.least + 1)];
  };
  if (thread < WAVE) class_start[thread] = 0;
  group_barrier();
  for (int row = first + thread; row < end; row += SCHEDULE_THREADS)
    atomic_add(start_of_class(row), 1);
  group_barrier();
  if (thread < WAVE) {
    const int size = class_start[thread];
    class_start[thread] = first + prefix_sum(size) - size;
  }
  group_barrier();
  for (int row = first + thread; row < end; row += SCHEDULE_THREADS)
    p.queue.order[atomic_add(start_of_class(row), 1)] = row;
}

// Workgroup 0 orders the tail, and each other one a window of SCHEDULE_THREADS rows before it.
// Without those others, workgroup 0 leaves the rows before the tail in memory order.
DEVICE void write_schedule(const AttentionParams& p) {
  const int rows = count_rows(p.geometry), thread = thread_index();
  const CostRange all = cost_range(p, 0, rows);
  int tail_start = rows;
  for (i64 work = 0; tail_start > 0 && work < i64(2) * all.most * p.queue.workers;) {
    const int row = tail_start - 1 - thread;
    work += reduce_over_group<Sum, SCHEDULE_THREADS, i64>(row >= 0 ? row_cost(p, row) : 0);
    tail_start = greater(tail_start - SCHEDULE_THREADS, 0);
  }

  if (group_index() > 0) {
    const int first = (group_index() - 1) * SCHEDULE_THREADS;
    const int end = lesser(first + SCHEDULE_THREADS, tail_start);
    if (first < end) order_longest_first(p, first, end, cost_range(p, first, end));
    return;
  }
  order_longest_first(p, tail_start, rows, all);
  if (!p.queue.sorts_windows)
    for (int row = thread; row < tail_start; row += SCHEDULE_THREADS) p.queue.order[row] = row;
  if (thread == 0) *p.queue.next_work_index = p.queue.workers;
}

}  // namespace sparge
