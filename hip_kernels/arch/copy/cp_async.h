// Asynchronous 16-byte copies from global to shared memory, issued by each thread.
#pragma once
#include "arch/swizzle.h"
#include "arch/wave.h"

namespace sparge {

// If `exists` is false, this writes zeros and reads nothing.
DEVICE void cp_async(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               : : "r"(to), "l"(from), "r"(u32(exists)) : "memory");
}

DEVICE void cp_async_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(to), "l"(from) : "memory");
}

DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are incomplete.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}

// WARPS warps copy any ROWS tokens. Each takes consecutive rows, with eight lanes to a row.
template <int WARPS, int ROWS>
struct RowGather {
  static_assert(ROWS % (4 * WARPS) == 0 && ROWS <= WAVE * WARPS);

  // The row whose token this lane holds for its warp.
  DEVICE static int lane_row() { return first_row() + lane_index() % (ROWS / WARPS); }
  DEVICE static bool is_first_with_row() { return lane_index() < ROWS / WARPS; }

  // Token -1, and the columns from `dim` on, become zeros.
  template <int DIM>
  DEVICE static void copy(SwizzledMatrix<ROWS> to, u32 stride, int dim, const u16* from,
                          int lane_token) {
    constexpr int PANEL = to.PANEL_COLUMNS, ROW_LANES = PANEL / VEC_ELEMENTS;
    constexpr int ROWS_AT_ONCE = WAVE / ROW_LANES;
    const int row = lane_index() / ROW_LANES, column = lane_index() % ROW_LANES * VEC_ELEMENTS;
    const u32 first = to.address_of(first_row() + row, column);
    UNROLL_FOR (int pass = 0; pass < ROWS / WARPS / ROWS_AT_ONCE; ++pass) {
      const int token = shuffle(lane_token, pass * ROWS_AT_ONCE + row);
      // Odd passes differ in one bit of the swizzle.
      const u32 address = first ^ pass % 2 * ROWS_AT_ONCE * sizeof(Vec128);
      const u8* const source =
          reinterpret_cast<const u8*>(from + column) + u64(u32(token)) * (2 * stride);
      UNROLL_FOR (int panel = 0; panel < DIM; panel += PANEL)
        cp_async(address + to.offset(pass * ROWS_AT_ONCE, panel), source + 2 * panel,
                 token >= 0 && (panel + PANEL < DIM || panel + column < dim));
    }
  }

 private:
  DEVICE static int first_row() { return thread_index() / WAVE % WARPS * (ROWS / WARPS); }
};

}  // namespace sparge
