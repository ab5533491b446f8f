// A few rows in registers times 64 rows in shared memory, on any matrix unit.
//
// A wave's lanes form SLOTS slots of four quarters. A slot holds a row, and each quarter a chunk of
// every 32 columns. Of a row's products with each strip of SLOTS others, a quarter gets SLOTS / 4
// neighbours. An architecture gives:
//   SLOT_STRIDE, QUARTER_STRIDE   how far apart those lanes lie
//   multiply_strip(sums, x, y)    sums += x y^T over 32 columns, with the strip y in registers
// Hopper also has a StagedTile of its own.
#pragma once
#include "attention/block_info.h"
#if defined(SPARGE_RDNA)
#include "arch/mma/wmma.h"
#elif defined(__AMDGCN__)
#include "arch/mma/mfma_products.h"
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "arch/mma/wgmma_products.h"
#else
#include "arch/mma/mma_sync.h"
#endif

namespace sparge {

constexpr int SLOTS = WAVE / 4, PRODUCT_WAVES = 4, PRODUCT_THREADS = PRODUCT_WAVES * WAVE;
constexpr int STAGED_ROWS = 64, OWN_COLUMNS = STAGED_ROWS / 4;

DEVICE int own_slot() { return thread_index() / SLOT_STRIDE % SLOTS; }
DEVICE int own_quarter() { return thread_index() / QUARTER_STRIDE % 4; }

constexpr int IN_STRIP = SLOTS / 4;

// The staged row that a lane's i-th product belongs to.
DEVICE constexpr int column_offset(int i) { return i / IN_STRIP * SLOTS + i % IN_STRIP; }
DEVICE int own_column(int i) { return own_quarter() * IN_STRIP + column_offset(i); }

template <class Op>
DEVICE float across_quarters(float x) { return reduce<Op, 4, QUARTER_STRIDE>(x); }

template <class Op>
DEVICE float across_slots(float x) { return reduce<Op, SLOTS, SLOT_STRIDE>(x); }

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
// Rows in shared memory, and their products with rows x.
template <int DIM>
struct StagedTile {
  static constexpr int STEPS = DIM / (4 * VEC_ELEMENTS);
  Vec128 chunks[STAGED_ROWS][DIM / VEC_ELEMENTS + 1];  // The padding spreads a column over the banks.

  DEVICE Vec128& at(int row, int chunk) { return chunks[row][chunk]; }
  DEVICE static void end_writing() {}
  DEVICE static Vec128 to_operand(Vec128 chunk) { return chunk; }

  template <Element ELEMENT, int OWN>
  DEVICE void multiply(float (&products)[OWN][OWN_COLUMNS], const Vec128 (&x)[STEPS][OWN]) const {
    float sums[STAGED_ROWS / SLOTS][OWN][IN_STRIP] = {};
    UNROLL for (int step = 0; step < STEPS; ++step)
      UNROLL for (int strip = 0; strip < STAGED_ROWS / SLOTS; ++strip) {
        const Vec128 y = chunks[strip * SLOTS + own_slot()][step * 4 + own_quarter()];
        multiply_strip<ELEMENT>(sums[strip], x[step], y);
      }
    UNROLL for (int own = 0; own < OWN; ++own)
      UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
        products[own][i] = sums[i / IN_STRIP][own][i % IN_STRIP];
  }
};
#endif

// Columns from `dim` on are zeros, and are not read.
DEVICE Vec128 load_chunk(const u16* row, int chunk, int dim) {
  return chunk * VEC_ELEMENTS < dim ? reinterpret_cast<const Vec128*>(row)[chunk] : Vec128{};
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
  static constexpr int CHUNKS = DIM / VEC_ELEMENTS, SHARE = STAGED_ROWS * CHUNKS / PRODUCT_THREADS;

 public:
  template <class AddressOf>
  DEVICE void load(AddressOf address_of, int dim) {
    UNROLL for (int i = 0; i < SHARE; ++i) own_[i] = load_chunk(address_of(row(i)), chunk(i), dim);
  }

  // Waits until no wave reads the rows before these, and then until all can read these.
  DEVICE void publish() const {
    store();
    group_barrier();
  }

  // The same, up to the second barrier. Any `others` store what they hold as well.
  template <class... Others>
  DEVICE void store(const Others&... others) const {
    group_barrier();
    (others.store(), ...);
    UNROLL for (int i = 0; i < SHARE; ++i) tile().at(row(i), chunk(i)) = own_[i];
    tile().end_writing();
  }

  DEVICE static StagedTile<DIM>& tile() {
    SHARED StagedTile<DIM> rows;
    return rows;
  }

 private:
  // Eight neighbouring lanes read a cache line.
  static constexpr int ROWS_AT_ONCE = PRODUCT_THREADS / 8, LINES = CHUNKS / 8;
  DEVICE static int row(int i) { return i / LINES * ROWS_AT_ONCE + thread_index() / 8; }
  DEVICE static int chunk(int i) { return i % LINES * 8 + thread_index() % 8; }

  Vec128 own_[SHARE];
};

// The COUNT rows that a wave holds. A lane has a share of OWN of them.
template <class Config, int COUNT = (Config::DIM <= 128 ? 32 : 16)>
class HeldRows {
  static constexpr int STEPS = Config::DIM / (4 * VEC_ELEMENTS);

 public:
  static constexpr int IN_WAVE = COUNT, IN_GROUP = PRODUCT_WAVES * COUNT, OWN = COUNT / SLOTS;
  using Products = float[OWN][OWN_COLUMNS];

  DEVICE static int in_wave(int own) { return own * SLOTS + own_slot(); }
  DEVICE static int in_group(int own) { return thread_index() / WAVE * COUNT + in_wave(own); }

  template <class AddressOf>
  DEVICE HeldRows(AddressOf address_of_own, int dim, bool negate = false) {
    UNROLL for (int own = 0; own < OWN; ++own) {
      const u16* row = address_of_own(own);
      UNROLL for (int step = 0; step < STEPS; ++step)
        chunks_[step][own] = load_chunk(row, step * 4 + own_quarter(), dim);
    }
    UNROLL for (auto& step : chunks_)
      UNROLL for (Vec128& chunk : step) {
        UNROLL for (u32& pair : chunk.items) pair ^= negate ? 0x80008000u : 0;
        chunk = StagedTile<Config::DIM>::to_operand(chunk);
      }
  }

  // Every wave of the workgroup must call this.
  DEVICE void multiply_with_staged(Products& products) const {
    StagedRows<Config::DIM>::tile().template multiply<Config::ELEMENT>(products, chunks_);
  }

 private:
  Vec128 chunks_[STEPS][OWN];
};

}  // namespace sparge
