// Staging of a GEMM operand: from memory through registers into shared memory.
//
// There a row is STEP_BYTES of the depth, and its 16-byte vectors are swizzled by XOR with row % 8.
// wgmma reads that layout, and it has no bank conflicts on CDNA. Tails are filled with zeros.
#pragma once
#include "arch/bytes.h"
#include "gemm/scheduler.h"

namespace sparge::gemm {

// Along which axis an operand can be read 16 bytes at a time. As in sparge/_gemm/problem.py.
enum Access { ALONG_DEPTH, ALONG_ROWS, ONE_BY_ONE };

constexpr int ROW_VECS = STEP_BYTES / sizeof(Vec128);

// With 64 banks, a read serves some of the rows below 16 together with some above.
DEVICE u32 swizzled_index(u32 row, u32 vec) {
  return row * ROW_VECS + (vec ^ row % ROW_VECS ^ (SHARED_BANKS == 64 ? row / 16 % 2 : 0));
}

// One step of a tile's operand, in global memory.
struct GlobalTile {
  const u8* start;
  i64 row_stride, depth_stride;
  int rows, depth;

  template <class Config>
  DEVICE static GlobalTile of(const Matrices& x, int matrix, int first_row, int rows, int step,
                              int depth) {
    const int first = step * (STEP_BYTES / ELEMENT_BYTES<Config>);
    return {x.data + matrix * x.matrix_stride + first_row * x.row_stride + first * x.depth_stride,
            x.row_stride, x.depth_stride, rows, depth - first};
  }

  // Reads COUNT items, `step` rows apart (DOWN_ROWS) or `step` elements of the depth apart. The
  // start is opaque, or all their addresses and predicates would be hoisted into registers.
  template <class T, int COUNT, bool DOWN_ROWS, class Take>
  DEVICE void read(int row, int at, int step, Take take) const {
    row = opaque(row), at = opaque(at);
    const u8* address = start + row * row_stride + at * depth_stride;
    const int remaining = DOWN_ROWS ? (at < depth ? rows - row : 0) : (row < rows ? depth - at : 0);
    UNROLL_FOR (int i = 0; i < COUNT; ++i) {
      T item = {};
      if (i * step < remaining) item = *as_global(reinterpret_cast<const T*>(address));
      take(i, item);
      address += step * (DOWN_ROWS ? row_stride : depth_stride);
    }
  }
};

// A thread moves a GlobalTile in COPIES copies of four vectors. `load` starts to read one, and
// `store` writes it to shared memory.
template <class Config, int ROWS, int THREADS, int ACCESS>
class TileCopy {
  static constexpr int BYTES = ELEMENT_BYTES<Config>, IN_VEC = sizeof(Vec128) / BYTES, VECS = 4;
  static constexpr int AT_ONCE = THREADS / ROW_VECS;

 public:
  static constexpr int COPIES = ROWS / AT_ONCE / VECS;
  static_assert(COPIES * VECS * AT_ONCE == ROWS);

  DEVICE void load(int copy, const GlobalTile& from) {
    using Words = Vector<u32, BYTES>;  // One element of each of four rows
    const int first = row(copy, 0), depth = vec() * IN_VEC;
    if constexpr (ACCESS == ALONG_DEPTH)
      from.read<Vec128, VECS, true>(first, depth, AT_ONCE, [&](int i, Vec128 x) { vecs_[i] = x; });
    if constexpr (ACCESS == ALONG_ROWS)
      from.read<Words, IN_VEC, false>(first, depth, 1, [&](int at, Words x) {
        UNROLL_FOR (int i = 0; i < BYTES; ++i) vecs_[at * BYTES / 4][at * BYTES % 4 + i] = x[i];
      });
  }

  DEVICE void store(int copy, const GlobalTile& from, Vec128* tile) const {
    if constexpr (ACCESS == ONE_BY_ONE) {
      UNROLL_1_FOR (int i = 0; i < VECS; ++i) put(tile, row(copy, i), gather(from, copy, i));
    } else if constexpr (ACCESS == ALONG_DEPTH) {
      UNROLL_FOR (int i = 0; i < VECS; ++i) put(tile, row(copy, i), vecs_[i]);
    } else {
      Vec128 of_row[VECS];
      UNROLL_FOR (int word = 0; word < 4; ++word) {
        const Vec128 words = transpose<BYTES>(vecs_[word]);  // One word of each row
        UNROLL_FOR (int i = 0; i < VECS; ++i) of_row[i][word] = words[i];
      }
      UNROLL_FOR (int i = 0; i < VECS; ++i) put(tile, row(copy, i), of_row[i]);
    }
  }

 private:
  DEVICE static u32 thread() { return thread_index() % THREADS; }

  // With ALONG_ROWS, a copy is one vector of each of four adjacent rows. Eight adjacent lanes cover
  // two such groups of rows and four vectors, and so store to different banks.
  DEVICE static int vec() {
    if (ACCESS != ALONG_ROWS) return thread() % ROW_VECS;
    return thread() / 2 % 4 + thread() / (THREADS / 2) * 4;
  }

  DEVICE static int row(int copy, int i) {
    if (ACCESS != ALONG_ROWS) return (copy * VECS + i) * AT_ONCE + thread() / ROW_VECS;
    return (copy * AT_ONCE + thread() % (THREADS / 2) / 8 * 2 + thread() % 2) * VECS + i;
  }

  DEVICE static Vec128 gather(const GlobalTile& from, int copy, int i) {
    Vec128 words = {};
    from.read<conditional_t<BYTES == 1, u8, u16>, IN_VEC, false>(
        row(copy, i), vec() * IN_VEC, 1,
        [&](int at, u32 bits) { words[at * BYTES / 4] |= bits << at * BYTES % 4 * 8; });
    return words;
  }

  DEVICE static void put(Vec128* tile, int row, Vec128 words) {
    tile[swizzled_index(row, vec())] = NativeFp8<Config::INPUT>::of(words);
  }

  Vec128 vecs_[VECS];
};

template <class Config>
DEVICE GlobalTile x_tile(const GemmParams& p, const Tile& tile, int step) {
  return GlobalTile::of<Config>(p.x, 0, tile.first_row, tile.rows, step, p.depth);
}

template <class Config>
DEVICE GlobalTile weight_tile(const GemmParams& p, const Tile& tile, int step) {
  const int columns = p.columns - tile.first_column;
  return GlobalTile::of<Config>(p.weights, tile.weight, tile.first_column, columns, step, p.depth);
}

}  // namespace sparge::gemm
