// A few rows in registers times 64 rows in shared memory, on any matrix unit.
//
// A wave's lanes form SLOTS slots of four quarters. A slot holds a row, and each quarter a chunk of
// every 32 columns. An architecture's Strip multiplies 16 rows x, of which a lane has a share of
// 16 / SLOTS, with SLOTS rows y. For each x of its own, a lane gets the sums with SLOTS / 4 of y.
#pragma once
#ifdef __AMDGCN__
#include "cdna/strip.h"
#else
#include "hopper/strip.h"
#endif

namespace sparge {

constexpr int SLOTS = WAVE / 4, PRODUCT_WAVES = 4, PRODUCT_THREADS = PRODUCT_WAVES * WAVE;
constexpr int STAGED_ROWS = 64, OWN_COLUMNS = STAGED_ROWS / 4;

DEVICE int own_slot() { return thread_index() / Strip::SLOT_STRIDE % SLOTS; }
DEVICE int own_quarter() { return thread_index() / Strip::QUARTER_STRIDE % 4; }

// The staged row that a lane's i-th product belongs to.
DEVICE int own_column(int i) {
  constexpr int IN_STRIP = SLOTS / 4;
  return i / IN_STRIP * SLOTS + own_quarter() * IN_STRIP + i % IN_STRIP;
}

template <class Op>
DEVICE float across_quarters(float x) { return reduce<Op, 4, Strip::QUARTER_STRIDE>(x); }

template <class Op>
DEVICE float across_slots(float x) { return reduce<Op, SLOTS, Strip::SLOT_STRIDE>(x); }

// Columns from `dim` on are zeros, and are not read.
DEVICE Chunk load_chunk(const u16* row, int chunk, int dim) {
  return chunk * CHUNK < dim ? reinterpret_cast<const Chunk*>(row)[chunk] : Chunk{};
}

// One token from each of COUNT equal stretches, at a place that looks random.
template <int COUNT>
DEVICE int spread_sample(u32 stretch, u32 tokens, u32 salt = 0) {
  const u32 jitter = (stretch + salt * COUNT) * 2654435761u >> 16;
  return u64((stretch << 16) + jitter) * tokens / (COUNT << 16);
}

// A workgroup's STAGED_ROWS rows, on their way through registers into shared memory.
template <int DIM>
class StagedRows {
  static constexpr int CHUNKS = DIM / CHUNK, SHARE = STAGED_ROWS * CHUNKS / PRODUCT_THREADS;

 public:
  template <class AddressOf>
  DEVICE void load(AddressOf address_of, int dim) {
    UNROLL for (int i = 0; i < SHARE; ++i) own_[i] = load_chunk(address_of(row(i)), chunk(i), dim);
  }

  // Waits until no wave reads the rows before these, and then until all can read these.
  DEVICE void publish() const {
    group_barrier();
    UNROLL for (int i = 0; i < SHARE; ++i) rows()[row(i)][chunk(i)] = own_[i];
    group_barrier();
  }

  DEVICE static Chunk operand(int strip, int step) {
    return rows()[strip * SLOTS + own_slot()][step * 4 + own_quarter()];
  }

 private:
  // Eight neighbouring lanes read a cache line.
  static constexpr int ROWS_AT_ONCE = PRODUCT_THREADS / 8, LINES = CHUNKS / 8;
  DEVICE static int row(int i) { return i / LINES * ROWS_AT_ONCE + thread_index() / 8; }
  DEVICE static int chunk(int i) { return i % LINES * 8 + thread_index() % 8; }

  DEVICE static auto& rows() {
    SHARED Chunk chunks[STAGED_ROWS][CHUNKS + Strip::PADDING];
    return chunks;
  }

  Chunk own_[SHARE];
};

// sums[r] += x[r] y^T for one strip of y, with the sums from column `first` on.
template <Element ELEMENT, int ROWS, int COLUMNS>
DEVICE void multiply_strip(float (&sums)[ROWS][COLUMNS], int first, const Chunk (&x)[ROWS], Chunk y) {
  constexpr int HIGH = 16 / SLOTS, WIDE = SLOTS / 4;
  UNROLL for (int row = 0; row < ROWS; row += HIGH) {
    float part[HIGH][WIDE];
    UNROLL for (int i = 0; i < 4; ++i) part[i / WIDE][i % WIDE] = sums[row + i / WIDE][first + i % WIDE];
    Strip::multiply_add<ELEMENT>(part, x + row, y);
    UNROLL for (int i = 0; i < 4; ++i) sums[row + i / WIDE][first + i % WIDE] = part[i / WIDE][i % WIDE];
  }
}

// The COUNT rows that a wave holds. A lane has a share of OWN of them.
template <class Config, int COUNT = (Config::DIM <= 128 ? 32 : 16)>
class HeldRows {
  static constexpr int STEPS = Config::DIM / (4 * CHUNK);

 public:
  static constexpr int IN_WAVE = COUNT, IN_GROUP = PRODUCT_WAVES * COUNT, OWN = COUNT / SLOTS;
  using Products = float[OWN][OWN_COLUMNS];

  DEVICE static int in_wave(int own) { return own * SLOTS + own_slot(); }
  DEVICE static int in_group(int own) { return thread_index() / WAVE * COUNT + in_wave(own); }

  template <class AddressOf>
  DEVICE HeldRows(AddressOf address_of_own, int dim) {
    UNROLL for (int own = 0; own < OWN; ++own) {
      const u16* row = address_of_own(own);
      UNROLL for (int step = 0; step < STEPS; ++step)
        chunks_[step][own] = load_chunk(row, step * 4 + own_quarter(), dim);
    }
  }

  DEVICE void multiply_with_staged(Products& products) const {
    UNROLL for (int i = 0; i < OWN * OWN_COLUMNS; ++i) products[i / OWN_COLUMNS][i % OWN_COLUMNS] = 0;
    UNROLL for (int step = 0; step < STEPS; ++step)
      UNROLL for (int strip = 0; strip < STAGED_ROWS / SLOTS; ++strip)
        multiply_strip<Config::ELEMENT>(products, strip * SLOTS / 4, chunks_[step],
                                        StagedRows<Config::DIM>::operand(strip, step));
  }

 private:
  Chunk chunks_[STEPS][OWN];
};

}  // namespace sparge
