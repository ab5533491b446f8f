// The way of an operand through threads' registers into shared memory.
//
// There a row is STEP_BYTES of the depth, and its chunks are swizzled by XOR with the row's number.
// That is what wgmma reads, and has no bank conflicts on CDNA. What lies outside becomes zeros.
#pragma once
#include "arch/bytes.h"
#include "gemm/tiles.h"

namespace sparge::gemm {

// Along which axis an operand can be read 16 bytes at a time. As in sparge/_gemm/problem.py.
enum Reading { ALONG_DEPTH, ALONG_ROWS, ONE_BY_ONE };

constexpr int ROW_CHUNKS = STEP_BYTES / sizeof(Vec128);

DEVICE u32 chunk_index(u32 row, u32 chunk) { return row * ROW_CHUNKS + (chunk ^ row % ROW_CHUNKS); }

// One step of the depth, of the rows of a tile.
struct Slab {
  const u8* start;
  i64 row_stride, depth_stride;
  int rows, depth;

  template <class Config>
  DEVICE static Slab of(const Matrices& x, int matrix, int first_row, int rows, int step,
                        int depth) {
    const int first = step * (STEP_BYTES / ELEMENT_BYTES<Config>);
    return {x.data + matrix * x.matrix_stride + first_row * x.row_stride + first * x.depth_stride,
            x.row_stride, x.depth_stride, rows, depth - first};
  }

  // Reads COUNT items, each `step` further along the rows, or else the depth. They start from
  // opaque values, or all their addresses and conditions would wait in registers.
  template <class T, int COUNT, bool DOWN_ROWS, class Take>
  DEVICE void read(int row, int at, int step, Take take) const {
    row = opaque(row), at = opaque(at);
    const u8* address = start + row * row_stride + at * depth_stride;
    const int room = DOWN_ROWS ? (at < depth ? rows - row : 0) : (row < rows ? depth - at : 0);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      T item = {};
      if (i * step < room) item = *in_memory(reinterpret_cast<const T*>(address));
      take(i, item);
      address += step * (DOWN_ROWS ? row_stride : depth_stride);
    }
  }
};

// A thread's share of a slab is PIECES pieces of four chunks. `load` starts to read one, and
// `store` puts it into the tile.
template <class Config, int ROWS, int THREADS, int READING>
class Piece {
  static constexpr int BYTES = ELEMENT_BYTES<Config>, IN_CHUNK = sizeof(Vec128) / BYTES, CHUNKS = 4;
  static constexpr int AT_ONCE = THREADS / ROW_CHUNKS;

 public:
  static constexpr int PIECES = ROWS / AT_ONCE / CHUNKS;
  static_assert(PIECES * CHUNKS * AT_ONCE == ROWS);

  DEVICE void load(int piece, const Slab& from) {
    using Words = Vector<u32, BYTES>;  // One depth of four rows
    const int first = row(piece, 0), depth = chunk() * IN_CHUNK;
    if constexpr (READING == ALONG_DEPTH)
      from.read<Vec128, CHUNKS, true>(first, depth, AT_ONCE,
                                     [&](int i, Vec128 x) { chunks_[i] = x; });
    if constexpr (READING == ALONG_ROWS)
      from.read<Words, IN_CHUNK, false>(first, depth, 1, [&](int at, Words x) {
        UNROLL for (int i = 0; i < BYTES; ++i) chunks_[at * BYTES / 4][at * BYTES % 4 + i] = x[i];
      });
  }

  DEVICE void store(int piece, const Slab& from, Vec128* tile) const {
    if constexpr (READING == ONE_BY_ONE) {
      UNROLL_BY(1) for (int i = 0; i < CHUNKS; ++i)
        put(tile, row(piece, i), gather(from, piece, i));
    } else if constexpr (READING == ALONG_DEPTH) {
      UNROLL for (int i = 0; i < CHUNKS; ++i) put(tile, row(piece, i), chunks_[i]);
    } else {
      Vec128 of_row[CHUNKS];
      UNROLL for (int word = 0; word < 4; ++word) {
        const Vec128 words = transpose<BYTES>(chunks_[word]);  // One of each row
        UNROLL for (int i = 0; i < CHUNKS; ++i) of_row[i][word] = words[i];
      }
      UNROLL for (int i = 0; i < CHUNKS; ++i) put(tile, row(piece, i), of_row[i]);
    }
  }

 private:
  DEVICE static u32 thread() { return thread_index() % THREADS; }

  // Along the rows, a piece is one chunk of four neighbouring rows. Eight lanes in a row then have
  // two such runs of rows and four chunks, and so store to different banks.
  DEVICE static int chunk() {
    if (READING != ALONG_ROWS) return thread() % ROW_CHUNKS;
    return thread() / 2 % 4 + thread() / (THREADS / 2) * 4;
  }

  DEVICE static int row(int piece, int i) {
    if (READING != ALONG_ROWS) return (piece * CHUNKS + i) * AT_ONCE + thread() / ROW_CHUNKS;
    return (piece * AT_ONCE + thread() % (THREADS / 2) / 8 * 2 + thread() % 2) * CHUNKS + i;
  }

  DEVICE static Vec128 gather(const Slab& from, int piece, int i) {
    Vec128 words = {};
    from.read<Either<BYTES == 1, u8, u16>, IN_CHUNK, false>(
        row(piece, i), chunk() * IN_CHUNK, 1,
        [&](int at, u32 bits) { words[at * BYTES / 4] |= bits << at * BYTES % 4 * 8; });
    return words;
  }

  DEVICE static void put(Vec128* tile, int row, Vec128 words) {
    tile[chunk_index(row, chunk())] = NativeFp8<Config::INPUT>::of(words);
  }

  Vec128 chunks_[CHUNKS];
};

template <class Config>
DEVICE Slab slab_of_x(const GemmParams& p, const Tile& tile, int step) {
  return Slab::of<Config>(p.x, 0, tile.first_row, tile.rows, step, p.depth);
}

template <class Config>
DEVICE Slab slab_of_weights(const GemmParams& p, const Tile& tile, int step) {
  const int columns = p.columns - tile.first_column;
  return Slab::of<Config>(p.weights, tile.weight, tile.first_column, columns, step, p.depth);
}

}  // namespace sparge::gemm
