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

// A head's keys or values, from a column on. Outside pages an address takes one instruction.
template <class Config>
class RowLoader {
 public:
  DEVICE RowLoader(const Geometry& g, const Tensor& x, const QBlock& head, int column)
      : tokens_(kv_tokens<Config>(g, x, head, column)), row_bytes_(2 * u32(x.token_stride)) {
    if constexpr (Config::PAGED) return;
    const u64 first = reinterpret_cast<u64>(tokens_.address(0));  // Opaque, or it is taken apart.
    first_ = u64(u32(opaque(first >> 32))) << 32 | u32(opaque(first));
  }

  DEVICE const u16* address(u32 key) const {
    if constexpr (Config::PAGED) return tokens_.address(key);
    else return as_global(reinterpret_cast<const u16*>(first_ + u64(key) * row_bytes_));
  }

 private:
  HeadTokens<Config::PAGED> tokens_;
  u32 row_bytes_;
  u64 first_;
};

// A thread's part of a tile. Eight adjacent lanes read a cache line.
template <class Config, int THREADS, int DIM>
class TileCopies {
  static constexpr int ROWS_AT_ONCE = THREADS / 8, LINES = DIM / 64;

 public:
  static constexpr int COUNT = SPAN / ROWS_AT_ONCE * LINES;

  // Columns from `dim` on become zeros.
  DEVICE TileCopies(const Geometry& g, const Tensor& x, const QBlock& head, int dim)
      : rows_(g, x, head, first_vec() * VEC_ELEMENTS),
        has_last_line_(DIM - 64 + first_vec() * VEC_ELEMENTS < dim) {}

  // Each lies a constant distance from the first, whatever the swizzle.
  DEVICE static Vec128& vec(SharedTile<DIM>& tile, int i) {
    const int distance = &tile.at(i / LINES * ROWS_AT_ONCE, i % LINES * 8) - &tile.at(0, 0);
    return (&tile.at(first_row(), first_vec()))[distance];
  }

  // For each i of a span, copies the key `key_of(i)` if `exists(i, key)`, and otherwise zeros.
  template <class Copier, class KeyOf, class Exists>
  DEVICE void copy(Copier& copier, SharedTile<DIM>& to, KeyOf key_of, Exists exists) const {
    UNROLL_FOR (int first = 0; first < COUNT; first += LINES) {
      const int in_span = key_in_row(first_row()) + key_in_row(first / LINES * ROWS_AT_ONCE);
      const int key = key_of(in_span);
      UNROLL_FOR (int i = 0; i < LINES; ++i)
        copier(first + i, vec(to, first + i), rows_.address(key) + 64 * i,
               exists(in_span, key) && (i < LINES - 1 || has_last_line_));
    }
  }

 private:
  DEVICE static int first_row() { return thread_index() / 8; }
  DEVICE static int first_vec() { return thread_index() % 8; }

  RowLoader<Config> rows_;
  bool has_last_line_;
};

// A lane's sums of one row of a strip, at once.
DEVICE void store_strip(float* to, const float (&sums)[STRIP_COLUMNS]) {
  Vector<float, STRIP_COLUMNS> columns;
  UNROLL_FOR (int i = 0; i < STRIP_COLUMNS; ++i) columns[i] = sums[i];
  *reinterpret_cast<decltype(columns)*>(to) = columns;
}

// For a product that sums the other operand's rows.
template <Element ELEMENT>
DEVICE Vec128 ones() {
  constexpr u32 pair = ELEMENT == Element::BF16 ? 0x3f803f80 : 0x3c003c00;
  return {pair, pair, pair, pair};
}

}  // namespace sparge
