// A workgroup's loop over spans of keys, with copies to shared memory running ahead of it.
//
// Pipeline<Stage, COPIES>(first, end, copy) starts the copies, and `run` takes each span through:
//   copy(span, stage, copier)   calls copier(i, to, from, exists) for each of a thread's COPIES
//   amend(span, stage)          may change the vectors that this thread has copied
//   compute(span, stage)
//
// add_product(sums, x, tile) is sums += x V, for x[half of the lane's run][row]. Row n of a strip
// of the sums is column product_column(strip, n) of V.
#pragma once
#include "attention/pages.h"
#include "select/keys/chances.h"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "select/keys/sm90/pipeline.h"
#else
#include "select/keys/warp/pipeline.h"
#endif

namespace sparge {

static_assert(LANE_COLUMNS == RUN && STAGED_ROWS == SPAN);

// Of each span, a lane gets the results for one run of keys.
DEVICE int lane_run(int span) { return span * (SPAN / RUN) + lane_quarter(); }

// So a tile holds a span's keys in this order, the inverse of `lane_column`.
DEVICE int key_in_row(u32 row) {
  return row / STRIP_COLUMNS % 4 * RUN + row / STRIP_ROWS * STRIP_COLUMNS + row % STRIP_COLUMNS;
}

// A thread's part of a tile. Eight adjacent lanes read a cache line.
template <int THREADS, int DIM>
struct TileCopies {
  static constexpr int ROWS_AT_ONCE = THREADS / 8, LINES = DIM / 64;
  static constexpr int COUNT = SPAN / ROWS_AT_ONCE * LINES;

  DEVICE static int row(int i) { return i / LINES * ROWS_AT_ONCE + thread_index() / 8; }
  DEVICE static int vec(int i) { return i % LINES * 8 + thread_index() % 8; }

  // Copies the keys `key_of(i)` of `head`. Hidden keys and columns from `dim` on become zeros.
  template <class Copier, class Head, class KeyOf>
  DEVICE static void copy(Copier& copier, SharedTile<DIM>& to, const Head& head, int dim,
                          const KeptTokens& kept, KeyOf key_of) {
    UNROLL_FOR (int first = 0; first < COUNT; first += LINES) {
      const u32 key = key_of(key_in_row(row(first)));
      const u16* const line = head.address(key) + vec(0) * VEC_ELEMENTS;
      const bool is_kept = kept.has(key);
      UNROLL_FOR (int i = 0; i < LINES; ++i)
        copier(first + i, to.at(row(first), vec(i)), line + 64 * i,
               is_kept && (i < LINES - 1 || vec(i) * VEC_ELEMENTS < dim));
    }
  }
};

// For a product that sums the other operand's rows.
template <Element ELEMENT>
DEVICE Vec128 ones() {
  const u32 pair = pack<ELEMENT>(1, 1);
  return {pair, pair, pair, pair};
}

}  // namespace sparge
