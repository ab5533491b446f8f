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

DEVICE void cp_async_word(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" :
               : "r"(to), "l"(from), "r"(u32(exists)) : "memory");
}

DEVICE Vec128 load_shared(u32 from) {
  Vec128 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]),
                                                            "=r"(x[3]) : "r"(from) : "memory");
  return x;
}

DEVICE void store_shared(u32 to, const Vec128& x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" : : "r"(to), "r"(x[0]), "r"(x[1]),
                                                              "r"(x[2]), "r"(x[3]) : "memory");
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

  static constexpr int LANES_IN_ROW = 8, ROWS_AT_ONCE = WAVE / LANES_IN_ROW;
  static constexpr int PASSES = ROWS / WARPS / ROWS_AT_ONCE;

  // Of a vector of the lane's row in the first pass
  DEVICE static u32 first_address(SwizzledMatrix<ROWS> x, int column) {
    return x.address_of(first_row() + lane_index() / LANES_IN_ROW, column);
  }

  // The same vector in a later pass, and whole panels further. Odd passes differ in the swizzle.
  DEVICE static u32 address(u32 first, int pass, int columns) {
    return (first ^ pass % 2 * ROWS_AT_ONCE * sizeof(Vec128)) +
           SwizzledMatrix<ROWS>::offset(pass * ROWS_AT_ONCE, columns);
  }

  struct Source {
    const u8* vec;
    bool exists;
  };

  // `source_of(lane, offset)` is so many bytes into that lane's `lane_row`. A row that does not
  // exist, and the 16-bit columns from `dim` on, become zeros.
  template <int DIM, class SourceOf>
  DEVICE static void copy_rows(SwizzledMatrix<ROWS> to, int dim, SourceOf source_of) {
    constexpr int PANEL = to.PANEL_COLUMNS;
    const int row = lane_index() / LANES_IN_ROW,
              column = lane_index() % LANES_IN_ROW * VEC_ELEMENTS;
    const u32 first = first_address(to, column);
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const Source source = source_of(pass * ROWS_AT_ONCE + row, 2 * column);
      UNROLL_FOR (int panel = 0; panel < DIM; panel += PANEL)
        cp_async(address(first, pass, panel), source.vec + 2 * panel,
                 source.exists && (panel + PANEL < DIM || panel + column < dim));
    }
  }

  // Token -1 does not exist.
  template <int DIM>
  DEVICE static void copy(SwizzledMatrix<ROWS> to, u32 stride, int dim, const u16* from,
                          int lane_token) {
    copy_rows<DIM>(to, dim, [&](int lane, int offset) -> Source {
      const int token = shuffle(lane_token, lane);
      return {reinterpret_cast<const u8*>(from) + offset + u64(u32(token)) * (2 * stride),
              token >= 0};
    });
  }

 private:
  DEVICE static int first_row() { return thread_index() / WAVE % WARPS * (ROWS / WARPS); }
};

}  // namespace sparge
