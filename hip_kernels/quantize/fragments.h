// How 8-bit operands lie in memory. A span is copied into shared memory as it is, and both
// architectures read it there with no bank conflict.
//
// A matrix is made of 16-byte cells. Those of eight rows lie together, and then follow the same
// rows' next cells. V is transposed: its rows are the columns, with the keys in the order in which
// lanes hold their weights. An architecture gives that order as `key_in_operand`.
#pragma once
#include "attention/params.h"

namespace sparge {

constexpr int CELL_BYTES = 16, ROWS_TOGETHER = 8;

template <int ROW_BYTES>
DEVICE constexpr u32 cell_index(u32 row, u32 cell) {
  return (row / ROWS_TOGETHER * (ROW_BYTES / CELL_BYTES) + cell) * ROWS_TOGETHER +
         row % ROWS_TOGETHER;
}

// Of each run of 32 keys, every eighth shares a scale. So a lane's keys need few.
constexpr int SCALED_RUN = 32, SCALES_IN_RUN = 8;
constexpr int SCALES_IN_SPAN = SPAN / SCALED_RUN * SCALES_IN_RUN;

// The index in `Quantized` of a tile's span. An empty one, all masked, reads the head's last.
DEVICE i64 span_index(const AttentionParams& p, int batch, int kv_head, u32 first_key) {
  const u32 span = lesser<u32>(first_key / SPAN, p.quantized.spans - 1);
  return i64(batch * p.geometry.kv_heads + kv_head) * p.quantized.spans + span;
}

}  // namespace sparge
