// S = X Y^T on any matrix unit, for a few rows X in registers and 64 rows Y in shared memory.
// arch/mma.h describes strips and quarters.
#pragma once
#include "arch/mma.h"
#include "attention/block_info.h"
#include "select/params.h"

namespace sparge {

constexpr int STRIP_ROWS = WAVE / 4, STRIP_COLUMNS = STRIP_ROWS / 4;
constexpr int MMA_WAVES = 4, MMA_THREADS = MMA_WAVES * WAVE;
constexpr int STAGED_ROWS = 64, LANE_COLUMNS = STAGED_ROWS / 4;

DEVICE int lane_row() { return thread_index() / ROW_STRIDE % STRIP_ROWS; }
DEVICE int lane_quarter() { return thread_index() / QUARTER_STRIDE % 4; }

// Result i of a lane belongs to row lane_column(i) of Y. column_offset(i) is the constant term.
DEVICE constexpr int column_offset(int i) {
  return i / STRIP_COLUMNS * STRIP_ROWS + i % STRIP_COLUMNS;
}
DEVICE int lane_column(int i) { return lane_quarter() * STRIP_COLUMNS + column_offset(i); }

template <class Op>
DEVICE float reduce_quarters(float x) {
  return reduce<Op, 4, QUARTER_STRIDE>(x);
}

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
// Y in shared memory.
template <int DIM>
struct SharedTile {
  static constexpr int STEPS = DIM / (4 * VEC_ELEMENTS);
  Vec128 vecs[STAGED_ROWS][DIM / VEC_ELEMENTS + 1];  // Padded against bank conflicts

  DEVICE Vec128& at(int row, int vec) { return vecs[row][vec]; }
  DEVICE static void end_writing() {}
  DEVICE static Vec128 to_operand(Vec128 vec) { return vec; }

  template <Element ELEMENT, int N>
  DEVICE void multiply(float (&scores)[N][LANE_COLUMNS], const Vec128 (&x)[STEPS][N]) const {
    float sums[STAGED_ROWS / STRIP_ROWS][N][STRIP_COLUMNS] = {};
    UNROLL_FOR (int step = 0; step < STEPS; ++step)
      UNROLL_FOR (int strip = 0; strip < STAGED_ROWS / STRIP_ROWS; ++strip) {
        const Vec128 y = vecs[strip * STRIP_ROWS + lane_row()][step * 4 + lane_quarter()];
        mma_strip<ELEMENT>(sums[strip], x[step], y);
      }
    UNROLL_FOR (int r = 0; r < N; ++r)
      UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i)
        scores[r][i] = sums[i / STRIP_COLUMNS][r][i % STRIP_COLUMNS];
  }
};
#else
// On Hopper the four waves of a workgroup multiply as one warpgroup, with wgmma.
template <int DIM>
struct alignas(1024) SharedTile {
  static constexpr int ROWS = 64, STEPS = DIM / (4 * VEC_ELEMENTS);
  Vec128 vecs[ROWS * DIM / VEC_ELEMENTS];

  DEVICE Vec128& at(int row, int vec) {
    return vecs[SwizzledMatrix<ROWS>{0}.address_of(row, vec * VEC_ELEMENTS) / sizeof(Vec128)];
  }

  DEVICE static void end_writing() { fence_proxy_async(); }

  // wgmma gives each quarter two of every eight columns.
  DEVICE static Vec128 to_operand(Vec128 vec) {
    transpose_among_lanes(vec);
    return vec;
  }

  template <Element ELEMENT, int N>
  DEVICE void multiply(float (&scores)[N][ROWS / 4], const Vec128 (&x)[STEPS][N]) const {
    const SwizzledMatrix<ROWS> y = {shared_address(vecs)};
    float sums[N / 2][ROWS / 2];
    wgmma_fence();
    UNROLL_FOR (int depth = 0; depth < 2 * STEPS; ++depth)
      UNROLL_FOR (int pair = 0; pair < N / 2; ++pair) {
        const Vec128* const rows = x[depth / 2] + 2 * pair;
        const int i = depth % 2 * 2;
        const Fragment a = {rows[0][i], rows[1][i], rows[0][i + 1], rows[1][i + 1]};
        const u64 b = y.descriptor(0, depth * MMA_DEPTH);
        if (depth == 0) Wgmma<ELEMENT, ROWS, false, false>::run(sums[pair], a, b);
        else Wgmma<ELEMENT, ROWS, true, false>::run(sums[pair], a, b);
      }
    wgmma_commit();
    UNROLL_FOR (int pair = 0; pair < N / 2; ++pair) {
      wgmma_wait<0>(sums[pair]);
      UNROLL_FOR (int i = 0; i < ROWS / 2; ++i)
        scores[2 * pair + AccumulatorLayout::row_of(i)][i / 4 * 2 + i % 2] = sums[pair][i];
    }
  }
};
#endif

// Columns from `dim` on are zeros, and are not read.
DEVICE Vec128 load_vec(const u16* row, int vec, int dim) {
  return vec * VEC_ELEMENTS < dim ? reinterpret_cast<const Vec128*>(row)[vec] : Vec128{};
}

// A pseudo-random token from one of COUNT equal intervals.
template <int COUNT>
DEVICE int stratified_sample(u32 stratum, u32 tokens, u32 salt = 0) {
  const u32 jitter = (stratum + salt * COUNT) * 2654435761u >> 16;
  return u64((stratum << 16) + jitter) * tokens / (COUNT << 16);
}

// Stages a workgroup's STAGED_ROWS rows of Y, through registers into shared memory.
template <int DIM>
class StagedRows {
  static constexpr int VECS = DIM / VEC_ELEMENTS, PER_THREAD = STAGED_ROWS * VECS / MMA_THREADS;

 public:
  // `vec_of(row, vec)` loads one vector.
  template <class VecOf>
  DEVICE void load(VecOf vec_of) {
    UNROLL_FOR (int i = 0; i < PER_THREAD; ++i) staged_[i] = vec_of(row(i), vec(i));
  }

  // Replaces the rows in shared memory, with a barrier before and after.
  DEVICE void publish() const {
    store();
    group_barrier();
  }

  // The same without the last barrier. Any `others` store their data as well.
  template <class... Others>
  DEVICE void store(const Others&... others) const {
    group_barrier();
    (others.store(), ...);
    UNROLL_FOR (int i = 0; i < PER_THREAD; ++i) tile().at(row(i), vec(i)) = staged_[i];
    tile().end_writing();
  }

  DEVICE static SharedTile<DIM>& tile() {
    SHARED SharedTile<DIM> rows;
    return rows;
  }

 private:
  // Eight adjacent lanes read a cache line.
  static constexpr int ROWS_AT_ONCE = MMA_THREADS / 8, LINES = VECS / 8;
  DEVICE static int row(int i) { return i / LINES * ROWS_AT_ONCE + thread_index() / 8; }
  DEVICE static int vec(int i) { return i % LINES * 8 + thread_index() % 8; }

  Vec128 staged_[PER_THREAD];
};

// The COUNT rows of X that a wave holds. A lane has a quarter of each of LANE_ROWS of them.
template <class Config, int COUNT = (Config::DIM <= 128 ? 32 : 16)>
class RegisterRows {
  static constexpr int STEPS = Config::DIM / (4 * VEC_ELEMENTS);

 public:
  static constexpr int IN_WAVE = COUNT, IN_GROUP = MMA_WAVES * COUNT;
  static constexpr int LANE_ROWS = COUNT / STRIP_ROWS;
  using Scores = float[LANE_ROWS][LANE_COLUMNS];

  DEVICE static int in_wave(int r) { return r * STRIP_ROWS + lane_row(); }
  DEVICE static int in_group(int r) { return thread_index() / WAVE * COUNT + in_wave(r); }

  template <class AddressOf>
  DEVICE RegisterRows(int dim, bool negate, AddressOf address_of) {
    UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) {
      const u16* row = address_of(r);
      UNROLL_FOR (int step = 0; step < STEPS; ++step)
        vecs_[step][r] = load_vec(row, step * 4 + lane_quarter(), dim);
    }
    UNROLL_FOR (auto& step : vecs_)
      UNROLL_FOR (Vec128& vec : step) {
        UNROLL_FOR (u32& pair : vec.items) pair ^= negate ? 0x80008000u : 0;
        vec = SharedTile<Config::DIM>::to_operand(vec);
      }
  }

  // Every wave of the workgroup must call this.
  DEVICE void multiply(const SharedTile<Config::DIM>& tile, Scores& scores) const {
    tile.template multiply<Config::ELEMENT>(scores, vecs_);
  }

  DEVICE void multiply_with_staged(Scores& scores) const {
    multiply(StagedRows<Config::DIM>::tile(), scores);
  }

 private:
  Vec128 vecs_[STEPS][LANE_ROWS];
};

}  // namespace sparge
