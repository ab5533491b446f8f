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

// WARPS warps copy any ROWS tokens. Each takes consecutive rows.
template <int WARPS, int ROWS>
struct RowGather {
  static_assert(ROWS % (4 * WARPS) == 0 && ROWS <= WAVE * WARPS);

  // The row whose token this lane holds for its warp.
  DEVICE static int lane_row() { return first_row() + lane_index() % (ROWS / WARPS); }
  DEVICE static bool is_first_with_row() { return lane_index() < ROWS / WARPS; }

  // Where a lane copies to, for elements of BYTES. A vector of 8-bit elements takes the first of
  // the two places that it fills in 16 bits. The swizzle keeps both free of bank conflicts.
  template <int BYTES>
  struct Places {
    static constexpr int ROW_LANES = 4 * BYTES, ROWS_AT_ONCE = WAVE / ROW_LANES;
    static constexpr int PASSES = ROWS / WARPS / ROWS_AT_ONCE;
    static_assert(ROWS % (ROWS_AT_ONCE * WARPS) == 0);
    const int row = lane_index() / ROW_LANES, column = lane_index() % ROW_LANES * (16 / BYTES);
    const u32 first;

    DEVICE explicit Places(SwizzledMatrix<ROWS> to)
        : first(to.address_of(first_row() + row, column)) {}

    DEVICE u32 address(int pass, int panel, int half = 0) const {
      return (first ^ (pass * ROWS_AT_ONCE % 8 ^ half) * sizeof(Vec128)) +
             SwizzledMatrix<ROWS>::offset(pass * ROWS_AT_ONCE, panel);
    }
  };

  struct Source {
    const u8* vec;  // The copying lane's first
    bool exists;
  };

  // `source_of(lane, offset)` is so many bytes into that lane's `lane_row`.
  // A row that does not exist, and the columns
  // from `dim` on, become zeros.
  template <int DIM, int BYTES, class SourceOf>
  DEVICE static void copy_rows(SwizzledMatrix<ROWS> to, int dim, SourceOf source_of) {
    constexpr int PANEL = to.PANEL_COLUMNS;
    const Places<BYTES> at(to);
    UNROLL_FOR (int pass = 0; pass < at.PASSES; ++pass) {
      const Source source = source_of(pass * at.ROWS_AT_ONCE + at.row, BYTES * at.column);
      UNROLL_FOR (int panel = 0; panel < DIM; panel += PANEL)
        cp_async(at.address(pass, panel), source.vec + BYTES * panel,
                 source.exists && (panel + PANEL < DIM || panel + at.column < dim));
    }
  }

  // Of 16-bit tokens, where token -1 does not exist.
  template <int DIM>
  DEVICE static void copy(SwizzledMatrix<ROWS> to, u32 stride, int dim, const u16* from,
                          int lane_token) {
    copy_rows<DIM, 2>(to, dim, [&](int lane, int offset) -> Source {
      const int token = shuffle(lane_token, lane);
      return {reinterpret_cast<const u8*>(from) + offset + u64(u32(token)) * (2 * stride),
              token >= 0};
    });
  }

 private:
  DEVICE static int first_row() { return thread_index() / WAVE % WARPS * (ROWS / WARPS); }
};

}  // namespace sparge
