// The tiles of amd/products.h, staged through registers. Each has one tile in LDS and the next in
// registers. Its COPY_STEPS, in order, store that next tile to LDS and load the one after it.
//
// LDS serves 128 bytes a cycle, so the lanes of one cycle must use different banks.
#pragma once
#include "attention/warp/amd/tile_loads.h"

namespace sparge::staged {

template <class Config, int DIM, int ROWS, bool ZERO_MASKED = false>
struct TileCopy : TileLoads<Config, DIM, ROWS, ZERO_MASKED> {
  using Loads = TileLoads<Config, DIM, ROWS, ZERO_MASKED>;
  conditional_t<WIDENS<Config>, Registers<u32, 2>, Fragment> loaded[Loads::COPIES][ROWS];

  template <class KeyOfRow>
  DEVICE TileCopy(const HeadOf<Config>& head, const SliceOf<Config>& first, KeyOfRow key_of_row)
      : Loads(head,
              [&](u32 row, u32 vec) { return typename Loads::Source{key_of_row(row), vec}; }) {
    UNROLL_FOR (int copy = 0; copy < Loads::COPIES; ++copy) load(copy, first);
  }

  DEVICE void load(int copy, const SliceOf<Config>& keys) {
    UNROLL_FOR (int i = 0; i < ROWS; ++i) loaded[copy][i] = keys.load(Loads::offset(copy, i, keys));
  }

  // Two elements of a row's vector, in 16 bits.
  DEVICE u32 pair(int copy, int row, int i) const {
    if constexpr (WIDENS<Config>)
      return widen_pair<Config::CACHE_ELEMENT, Config::ELEMENT>(loaded[copy][row][i / 2], i % 2);
    else return loaded[copy][row][i];
  }

  DEVICE Fragment vec(int copy) const {
    if constexpr (WIDENS<Config>)
      return {pair(copy, 0, 0), pair(copy, 0, 1), pair(copy, 0, 2), pair(copy, 0, 3)};
    else return loaded[copy][0];
  }
};

template <class Config, bool ZERO_MASKED = false>
class KeyTile : public TileSteps<Config, Config::TILE_KEYS, 2 * QK_COLUMNS<Config>> {
  static constexpr int KEYS = Config::TILE_KEYS, DIM = ceil_div(QK_COLUMNS<Config>, PANEL) * PANEL;
  using Copy = TileCopy<Config, DIM, 1, ZERO_MASKED>;

 public:
  static constexpr int COPY_STEPS = Copy::COPIES;

  DEVICE KeyTile(const HeadOf<Config>& head, const SliceOf<Config>& first)
      : copy_(head, first, [](u32 row) { return row; }) {}

  DEVICE void copy_step(int copy, const SliceOf<Config>& next) {
    panels()[copy_.panel(copy)][swizzled(copy_.first_row(copy), copy_.vec_in_panel())] =
        copy_.vec(copy);
    copy_.load(copy, next);
  }

  DEVICE static auto operand(int step) {
    const int vec = KeyTile::first_vec(step);
    const Fragment* const first = panels()[vec / PANEL_VECS] + KeyTile::first_row(step);
    return WarpMmaFor<Config>::read(
        [&](u32 row, u32 half) { return first[swizzled(row, vec % PANEL_VECS + half)]; });
  }

 private:
  DEVICE static auto& panels() {
    SHARED Fragment vecs[DIM / PANEL][PANEL_VECS * KEYS];
    return vecs;
  }

  // A store covers 8 vectors of one key, and a read one vector of 8 keys. XOR avoids conflicts.
  DEVICE static u32 swizzled(u32 key, u32 vec) { return vec * KEYS + (key ^ vec); }

  Copy copy_;
};

// A fragment runs along the keys, which PV sums over, so V is transposed on its way into LDS.
template <class Config>
class ValueTile : public TileSteps<Config, Config::V_DIM, 2 * Config::TILE_KEYS> {
  static constexpr int KEYS = Config::TILE_KEYS, DIM = Config::V_DIM;
  // Keys in one copy. Four make for wider stores, if the tile has that many for every thread.
  static constexpr int ROWS = KEYS * DIM / VEC_ELEMENTS % (4 * Config::WAVES * WAVE) ? 2 : 4;
  static constexpr int WORDS = VEC_ELEMENTS / 2;
  using Copy = TileCopy<Config, DIM, ROWS, Config::MASKED>;  // P = 0 does not cancel a NaN.

 public:
  static constexpr int COPY_STEPS = Copy::COPIES * WORDS;

  // The keys are permuted into the order of P in registers, so that P needs no shuffle.
  DEVICE ValueTile(const HeadOf<Config>& head, const SliceOf<Config>& first)
      : copy_(head, first, [](u32 row) { return key_in_operand<VEC_ELEMENTS>(row); }) {}

  // Stores two columns: one word of each vector of a copy.
  DEVICE void copy_step(int step, const SliceOf<Config>& next) {
    const int copy = step / WORDS, word = step % WORDS;
    const u32 row = copy_.first_row(copy);
    Fragment* first =
        &columns()[row / VEC_ELEMENTS][copy_.panel(copy) * PANEL + copy_.vec_in_panel()];
    UNROLL_FOR (int half = 0; half < 2; ++half) {
      Vector<u32, ROWS / 2> keys;
      UNROLL_FOR (int i = 0; i < ROWS; i += 2)
        keys[i / 2] = join_halves(copy_.pair(copy, i, word), copy_.pair(copy, i + 1, word), half);
      Fragment* to = first + place_of(2 * word + half);
      reinterpret_cast<decltype(keys)*>(to)[row % VEC_ELEMENTS / ROWS] = keys;
    }
    if (word == WORDS - 1) copy_.load(copy, next);
  }

  DEVICE static auto operand(int step) {
    return WarpMmaFor<Config>::read([&](u32 row, u32 half) {
      return columns()[ValueTile::first_vec(step) + half][ValueTile::first_row(step) + row];
    });
  }

  // Column `8 * a + b` of a panel lies at `a + place_of(b)`, which avoids bank conflicts in the
  // stores. Of each panel of the output, a lane then gets 32 consecutive columns, or on RDNA 4 four
  // of every eight.
  struct Columns {
    static constexpr int CONTIGUOUS = 32 / AccumulatorLayout::CONTIGUOUS;
    static constexpr int RUN = CONTIGUOUS == VEC_ELEMENTS ? PANEL / 2 : CONTIGUOUS;
    DEVICE static int first_column() { return mma_half() * RUN; }
    DEVICE static constexpr int column_of(int i) { return i + i / RUN * RUN; }
    DEVICE static constexpr int register_of(int, int i) {
      const int in_panel = i % (PANEL / 2);
      return i - in_panel + in_panel % CONTIGUOUS * AccumulatorLayout::CONTIGUOUS +
             in_panel / CONTIGUOUS;
    }
  };

 private:
  DEVICE static constexpr int place_of(int b) {
    return PANEL_VECS * (Columns::CONTIGUOUS == VEC_ELEMENTS ? b : b % 4 * 2 + b / 4);
  }

  DEVICE static auto& columns() {
    SHARED Fragment vecs[KEYS / VEC_ELEMENTS][DIM];
    return vecs;
  }

  Copy copy_;
};

// A span of an 8-bit K or V, which has the same layout in memory and in LDS. IS_V gives K and V
// separate LDS where their shapes are the same.
template <class Config, int HEIGHT, int ROW_BYTES, bool IS_V>
class ByteTile : public ByteSteps<Config, HEIGHT, ROW_BYTES> {
  using Steps = ByteSteps<Config, HEIGHT, ROW_BYTES>;

 public:
  DEVICE ByteTile(const HeadBuffer&, const BufferSlice& first) {
    UNROLL_FOR (int copy = 0; copy < Steps::COPY_STEPS; ++copy) load(copy, first);
  }

  DEVICE void copy_step(int copy, const BufferSlice& next) {
    vecs()[Steps::copied_vec(copy)] = staged_[copy];
    load(copy, next);
  }

  DEVICE static auto operand(int step) {
    const Fragment* const first = vecs() + Steps::first_index(step);
    return WarpMmaFor<Config>::read(
        [&](u32 row, u32 half) { return first[core_matrix_index<ROW_BYTES>(row, half)]; });
  }

 private:
  DEVICE void load(int copy, const BufferSlice& span) {
    staged_[copy] = span.load(Steps::copied_vec(copy) * VEC_BYTES);
  }

  DEVICE static auto& vecs() {
    SHARED Fragment of_span[Steps::VECS];
    return of_span;
  }

  Fragment staged_[Steps::COPY_STEPS];
};

}  // namespace sparge::staged
