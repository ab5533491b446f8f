// Which bytes of a tile of K or V each thread loads.
#pragma once
#include "arch/bytes.h"
#include "arch/copy/buffer_load.h"
#include "arch/mma.h"
#include "attention/kv.h"

namespace sparge {

constexpr int PANEL = 64;  // Columns that adjacent lanes load together: one cache line
constexpr int PANEL_VECS = PANEL / VEC_ELEMENTS;

template <class Config>
constexpr int KEYS_IN_LANE = (Config::TILE_KEYS + WAVE - 1) / WAVE;

// A head of a paged K or V. Its pages may lie too far apart for buffer loads.
template <class Config>
struct PagedHead {
  PagedRows<Config> rows;
  const void* zeros;

  // As `HeadBuffer::offset`, for a gather.
  DEVICE u32 offset(u32, u32 column) const {
    return column < rows.columns ? column * BYTES_IN<Config::CACHE_ELEMENT>
                                 : HeadBuffer::OUT_OF_RANGE;
  }
};

// As a GatheredSlice, with whole addresses.
template <class Config>
struct PagedSlice {
  static constexpr int IN_LANE = KEYS_IN_LANE<Config>;
  using Words = Registers<u32, 2 * BYTES_IN<Config::CACHE_ELEMENT>>;  // Of VEC_ELEMENTS
  u64 lane_rows[IN_LANE];
  const void* zeros;

  DEVICE u64 offset(u32 row, u32 column_offset) const {
    const u64 start = shuffle_64(row < WAVE ? lane_rows[0] : lane_rows[IN_LANE - 1], row);
    return start && column_offset != HeadBuffer::OUT_OF_RANGE ? start + column_offset : u64(zeros);
  }

  DEVICE static Words load(u64 address) {
    return *reinterpret_cast<const __attribute__((address_space(1))) Words*>(address);
  }
};

template <class Config>
using HeadOf = conditional_t<Config::PAGED, PagedHead<Config>, HeadBuffer>;

template <class Config>
using GatheredSliceOf =
    conditional_t<Config::PAGED, PagedSlice<Config>, GatheredSlice<KEYS_IN_LANE<Config>>>;

template <class Config>
using SliceOf = conditional_t<GATHERS<Config>, GatheredSliceOf<Config>, BufferSlice>;

// A thread loads COPIES times ROWS keys x 16 bytes. ZERO_MASKED zeros masked keys.
template <class Config, int DIM, int ROWS, bool ZERO_MASKED>
class TileLoads {
 public:
  static constexpr int THREADS = Config::WAVES * WAVE, GROUPS = Config::TILE_KEYS / ROWS;
  static constexpr int COPIES = GROUPS * DIM / VEC_ELEMENTS / THREADS;
  static_assert(COPIES * THREADS == GROUPS * DIM / VEC_ELEMENTS);

  DEVICE static u32 vec_in_panel() { return thread_index() % PANEL_VECS; }
  DEVICE static u32 first_row(int copy) { return line(copy) % GROUPS * ROWS; }
  DEVICE static u32 panel(int copy) { return line(copy) / GROUPS; }

  struct Source {
    u32 key, vec;
  };

  // `source(row, vec)` says what belongs at a place in a panel.
  template <class SourceOf>
  DEVICE TileLoads(const HeadOf<Config>& head, SourceOf source) {
    UNROLL_FOR (int copy = 0; copy < COPIES; ++copy) {
      const Source from = source(first_row(copy), vec_in_panel());
      first_key_[copy] = from.key;
      UNROLL_FOR (int i = 0; i < ROWS; ++i)
        offsets_[copy][i] = head.offset(GATHERS<Config> ? 0 : from.key + i,
                                        panel(copy) * PANEL + from.vec * VEC_ELEMENTS);
    }
  }

  DEVICE u32 offset(int copy, int i, const BufferSlice& keys) const {
    const u32 masked = ZERO_MASKED ? ~keys.kept >> first_key_[copy] : 0;
    return offsets_[copy][i] | (masked >> i & 1) * HeadBuffer::OUT_OF_RANGE;
  }

  DEVICE auto offset(int copy, int i, const GatheredSliceOf<Config>& keys) const {
    return keys.offset(first_key_[copy] + i, offsets_[copy][i]);
  }

 private:
  DEVICE static u32 line(int copy) {
    return copy * (THREADS / PANEL_VECS) + thread_index() / PANEL_VECS;
  }

  u32 offsets_[COPIES][ROWS], first_key_[COPIES];
};

// A tile as operands. Step `depth * GROUPS + group` has MMA_SIDE of its HEIGHT rows, and one
// product's depth of their ROW_BYTES.
template <class Config, int HEIGHT, int ROW_BYTES>
struct TileSteps {
  using Mma = WarpMmaFor<Config>;
  static constexpr int GROUPS = HEIGHT / MMA_SIDE;  // With an accumulator each
  static constexpr int STEPS = GROUPS * ROW_BYTES / (Mma::VECS * VEC_BYTES);

  DEVICE static constexpr int first_row(int step) { return step % GROUPS * MMA_SIDE; }
  DEVICE static constexpr int first_vec(int step) { return step / GROUPS * Mma::VECS; }
};

// A span of an 8-bit K or V, of which the threads copy consecutive vectors.
template <class Config, int HEIGHT, int ROW_BYTES>
struct ByteSteps : TileSteps<Config, HEIGHT, ROW_BYTES> {
  static constexpr int THREADS = Config::WAVES * WAVE, VECS = HEIGHT * ROW_BYTES / VEC_BYTES;
  static constexpr int COPY_STEPS = VECS / THREADS;
  static_assert(Config::TILE_KEYS == SPAN && VECS % THREADS == 0);
  using Columns = AccumulatorLayout;

  DEVICE static u32 copied_vec(int copy) { return copy * THREADS + thread_index(); }

  DEVICE static constexpr u32 first_index(int step) {
    return core_matrix_index<ROW_BYTES>(ByteSteps::first_row(step), ByteSteps::first_vec(step));
  }
};

}  // namespace sparge
