// How a worker gets its rows: by tickets, in the order that schedule.h may have written.
#pragma once
#include "attention/block_info.h"
#include "arch/wave.h"

namespace sparge {

// Where a row lies in the map, which may be broadcast over batch and heads.
DEVICE int map_row(const AttentionParams& p, const Row& row) {
  return row.batch * p.map_batch_stride + row.head * p.map_head_stride + row.q_block;
}

// The entries of its LUT row that a row can use.
DEVICE int row_length(const AttentionParams& p, const Row& row, const BlockInfo& sight) {
  if (!p.lut) return sight.end_block - sight.first_block;
  return clamp(p.valid_block_num[map_row(p, row)], 0, sight.end_block);
}

// What a ticket stands for. A row that is not split has one part.
struct Work {
  u32 index;  // Of [rows, parts]

  DEVICE int row(const AttentionParams& p) const {
    return p.split.count > 1 ? index / p.split.count : index;
  }
  DEVICE int part(const AttentionParams& p) const { return index - row(p) * p.split.count; }
};

DEVICE int count_tickets(const AttentionParams& p) {
  return count_rows(p.geometry) * p.split.count;
}

DEVICE Work scheduled_work(const AttentionParams& p, u32 ticket) {
  const Work in_turn = {ticket};
  if (!p.queue.order) return in_turn;
  return {u32(p.queue.order[in_turn.row(p)] * p.split.count + in_turn.part(p))};
}

// A worker's first ticket is its own index. One wave asks for each later one.
DEVICE int next_work_index(const Queue& queue, int ticket) {
  if (!queue.order) return ticket + queue.workers;
  if (lane_index() == 0) ticket = atomic_add(queue.next_work_index, 1);
  return shuffle(ticket, 0);
}

}  // namespace sparge
