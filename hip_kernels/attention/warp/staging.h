// The way of K and V from memory, through registers, into LDS, and out again as MFMA operands.
//
// A KeyTile or ValueTile has one tile in LDS and the next in registers. Its CHORES, done in order,
// move that one into LDS and start to load the one after. Its STEPS are the operands in LDS.
// LDS serves 128 bytes a cycle, so lanes that go together must reach different banks.
#pragma once
#include "arch/copy/buffer_load.h"
#include "quantize/fragments.h"

namespace sparge {

constexpr int PANEL = 64;  // Columns that neighbouring lanes load together: one cache line
constexpr int PANEL_CELLS = PANEL / CELL;

// A thread's share of a tile: pieces of ROWS keys by one cell. With SCRUB, hidden keys are zeros.
template <class Config, int DIM, int ROWS, bool SCRUB = false>
struct Share {
  static constexpr int THREADS = Config::WAVES * WAVE, GROUPS = Config::TILE_KEYS / ROWS;
  static constexpr int PIECES = GROUPS * DIM / CELL / THREADS;
  static_assert(PIECES * THREADS == GROUPS * DIM / CELL);

  u32 offsets[PIECES][ROWS], first_key[PIECES];
  Cell cells[PIECES][ROWS];

  DEVICE static u32 cell_in_panel() { return thread_index() % PANEL_CELLS; }
  DEVICE static u32 first_row(int piece) { return line(piece) % GROUPS * ROWS; }
  DEVICE static u32 panel(int piece) { return line(piece) / GROUPS; }

  template <class KeyOfRow>
  DEVICE Share(const Head& head, KeyOfRow key_of_row) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      first_key[piece] = key_of_row(first_row(piece));
      UNROLL for (int i = 0; i < ROWS; ++i)
        offsets[piece][i] =
            head.offset(first_key[piece] + i, panel(piece) * PANEL + cell_in_panel() * CELL);
    }
  }

  DEVICE void load(int piece, const Head::Run& keys) {
    const u32 hidden = SCRUB ? ~keys.kept >> first_key[piece] : 0;
    UNROLL for (int i = 0; i < ROWS; ++i)
      cells[piece][i] = keys.load(offsets[piece][i] | (hidden >> i & 1) * Head::OUT_OF_RANGE);
  }

  DEVICE void load(const Head::Run& keys) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece) load(piece, keys);
  }

 private:
  DEVICE static u32 line(int piece) {
    return piece * (THREADS / PANEL_CELLS) + thread_index() / PANEL_CELLS;
  }
};

template <class Config>
class KeyTile {
  static constexpr int KEYS = Config::TILE_KEYS, DIM = Config::QK_DIM;
  using Own = Share<Config, DIM, 1>;

 public:
  static constexpr int GROUPS = KEYS / MMA_SIDE;  // Of keys: each has an accumulator
  static constexpr int STEPS = GROUPS * DIM / MMA_DEPTH, CHORES = Own::PIECES;

  DEVICE KeyTile(const Head& head, const Head::Run& first)
      : own_(head, [](u32 row) { return row; }) {
    own_.load(first);
  }

  DEVICE void do_chore(int piece, const Head::Run& next) {
    panels()[own_.panel(piece)][swizzled(own_.first_row(piece), own_.cell_in_panel())] =
        own_.cells[piece][0];
    own_.load(piece, next);
  }

  // Step `depth * GROUPS + group` has that group's keys, and 16 columns from `16 * depth` on.
  DEVICE static Cell operand(int step) {
    const int group = step % GROUPS, cell = step / GROUPS * 2;
    const u32 in_group = swizzled(mma_row(), cell % PANEL_CELLS + mma_half());
    return (panels()[cell / PANEL_CELLS] + group * MMA_SIDE)[in_group];
  }

 private:
  DEVICE static auto& panels() {
    SHARED Cell cells[DIM / PANEL][PANEL_CELLS * KEYS];
    return cells;
  }

  // A store covers 8 cells of a key, and a read one cell of 8 keys. XOR spreads both.
  DEVICE static u32 swizzled(u32 key, u32 cell) { return cell * KEYS + (key ^ cell); }

  Own own_;
};

// A cell of an operand runs along the sum, so V is transposed on its way into LDS.
template <class Config>
class ValueTile {
  static constexpr int KEYS = Config::TILE_KEYS, DIM = Config::V_DIM;
  // Keys in a piece: four make for wider stores, where there are enough for every thread.
  static constexpr int ROWS = KEYS * DIM / CELL % (4 * Config::WAVES * WAVE) ? 2 : 4;
  static constexpr int WORDS = CELL / 2;
  using Own = Share<Config, DIM, ROWS, Config::MASKED>;  // A weight of 0 would not hide a NaN.

 public:
  static constexpr int GROUPS = DIM / MMA_SIDE;  // Of columns: each has an accumulator
  static constexpr int STEPS = GROUPS * KEYS / MMA_DEPTH, CHORES = Own::PIECES * WORDS;

  // Rows are in the order in which lanes hold their weights, which then stay where they are. Of
  // each 16 keys, one half of the wave has 0-3 and 8-11, and the other has 4-7 and 12-15.
  DEVICE ValueTile(const Head& head, const Head::Run& first)
      : own_(head, [](u32 row) { return (row & ~12) | (row & 4) << 1 | (row & 8) >> 1; }) {
    own_.load(first);
  }

  // Stores the two columns that lie in one word of a piece's cells.
  DEVICE void do_chore(int chore, const Head::Run& next) {
    const int piece = chore / WORDS, word = chore % WORDS;
    const u32 row = own_.first_row(piece);
    const Cell* cells = own_.cells[piece];
    Cell* first = &columns()[row / CELL][own_.panel(piece) * PANEL + own_.cell_in_panel()];
    UNROLL for (int half = 0; half < 2; ++half) {
      Vector<u32, ROWS / 2> keys;
      UNROLL for (int i = 0; i < ROWS; i += 2)
        keys[i / 2] = join_halves(cells[i][word], cells[i + 1][word], half);
      Cell* to = first + (2 * word + half) * PANEL_CELLS;
      reinterpret_cast<decltype(keys)*>(to)[row % CELL / ROWS] = keys;
    }
    if (word == WORDS - 1) own_.load(piece, next);
  }

  // Step `depth * GROUPS + group` has that group's columns, and 16 keys from `16 * depth` on.
  DEVICE static Cell operand(int step) {
    return columns()[step / GROUPS * 2 + mma_half()][step % GROUPS * MMA_SIDE + mma_row()];
  }

  // Column `8 * a + b` of a panel lies at `8 * b + a`, which spreads the stores. It also leaves a
  // lane with 32 neighbouring columns of each panel of the product, here in their own order.
  static constexpr int NEIGHBOURS = CELL;
  DEVICE static int first_column() { return mma_half() * (PANEL / 2); }
  DEVICE static constexpr int column_of(int i) { return i / (PANEL / 2) * PANEL + i % (PANEL / 2); }

  DEVICE static constexpr int register_of(int i) {
    return i / (PANEL / 2) * (PANEL / 2) + i % CELL * 4 + i % (PANEL / 2) / CELL;
  }

 private:
  DEVICE static auto& columns() {
    SHARED Cell cells[KEYS / CELL][DIM];
    return cells;
  }

  Own own_;
};

// A span of an 8-bit K or V, which lies in memory as it does in LDS. IS_V gives each of the two
// LDS of its own where their shapes are the same.
template <class Config, int ROWS, int ROW_BYTES, bool IS_V>
class ByteTile {
  static constexpr int THREADS = Config::WAVES * WAVE, CELLS = ROWS * ROW_BYTES / CELL_BYTES;
  static_assert(Config::TILE_KEYS == SPAN && CELLS % THREADS == 0);

 public:
  static constexpr int GROUPS = ROWS / MMA_SIDE, CHORES = CELLS / THREADS;
  static constexpr int STEPS = GROUPS * ROW_BYTES / (2 * CELL_BYTES);

  DEVICE ByteTile(const Head&, const Head::Run& first) {
    UNROLL for (int piece = 0; piece < CHORES; ++piece) load(piece, first);
  }

  DEVICE void do_chore(int piece, const Head::Run& next) {
    cells()[piece * THREADS + thread_index()] = own_[piece];
    load(piece, next);
  }

  DEVICE static Cell operand(int step) {
    const u32 first = cell_index<ROW_BYTES>(step % GROUPS * MMA_SIDE, step / GROUPS * 2);
    return (cells() + first)[cell_index<ROW_BYTES>(mma_row(), mma_half())];
  }

  // As in ValueTile, for the columns of the product
  static constexpr int NEIGHBOURS = AccumulatorLayout::NEIGHBOURS;
  DEVICE static int first_column() { return AccumulatorLayout::first_column(); }
  DEVICE static constexpr int column_of(int i) { return AccumulatorLayout::column_of(i); }
  DEVICE static constexpr int register_of(int i) { return i; }

 private:
  DEVICE void load(int piece, const Head::Run& span) {
    own_[piece] = span.load((piece * THREADS + thread_index()) * CELL_BYTES);
  }

  DEVICE static auto& cells() {
    SHARED Cell of_span[CELLS];
    return of_span;
  }

  Cell own_[CHORES];
};

}  // namespace sparge
