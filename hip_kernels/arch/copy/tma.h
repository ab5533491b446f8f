// Bulk asynchronous copies from global to shared memory, by Hopper's TMA.
#pragma once
#include "arch/sm90.h"
#include "arch/swizzle.h"

namespace sparge {

struct TensorMap;

// Copies a box of 64 tokens x 64 columns. Elements outside the tensor become zeros.
DEVICE void tma_load(u32 to, const TensorMap& from, int batch, int head, int token, int column,
                     Mbarrier& done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global"
               ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" :
               : "r"(to), "l"(&from), "r"(column), "r"(token), "r"(head), "r"(batch),
                 "r"(done.address()) : "memory");
}

// Likewise, to the same address and barrier in both workgroups of a cluster of two.
DEVICE void tma_load_multicast(u32 to, const TensorMap& from, int token, int column,
                               Mbarrier& done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, 0, 0}], [%4], %5;" :
               : "r"(to), "l"(&from), "r"(column), "r"(token), "r"(done.address()), "h"(u16(0b11))
               : "memory");
}

// Copies a multiple of 16 bytes, and makes the barrier expect them. An arrival must follow.
DEVICE void cp_async_bulk(u32 to, const void* from, int bytes, Mbarrier& done) {
  done.expect_tx(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" :
      : "r"(to), "l"(from), "r"(bytes), "r"(done.address()) : "memory");
}

// One warp zeros the rows of a SwizzledMatrix whose bit is clear, after TMA has written it.
template <int ROWS, int COLUMNS>
DEVICE void zero_rows(void* matrix, const u64* kept) {
  using Matrix = SwizzledMatrix<ROWS>;
  constexpr int VECS = Matrix::PANEL_COLUMNS / VEC_ELEMENTS, STEP = WAVE / VECS;
  UNROLL_1_FOR (u32 row = lane_index() / VECS; row < ROWS; row += STEP) {
    if (kept[ROWS > SPAN ? row / SPAN : 0] >> row % SPAN & 1) continue;
    UNROLL_FOR (int column = 0; column < COLUMNS; column += Matrix::PANEL_COLUMNS) {
      u8* const start = static_cast<u8*>(matrix) + Matrix::offset(row, column);
      reinterpret_cast<Vec128*>(start)[lane_index() % VECS] = {};
    }
  }
  fence_proxy_async();
  __syncwarp();
}

}  // namespace sparge
