// The way of MLA's tokens from the cache, through registers, into LDS, and out as MFMA operands.
//
// LDS has room for one copy of 32 tokens, which must serve as keys and as values. They lie there
// as they do in a 16-bit cache, and the values are transposed in registers after they are read.
#pragma once
#include "arch/mma/mfma.h"
#include "mla/keys.h"

namespace sparge::mla {

constexpr int THREADS = 4 * WAVE, KEYS = MMA_SIDE;
constexpr int HALF = V_DIM / 2, GROUPS = HALF / MMA_SIDE;  // A wave's columns, and accumulators

// One tile in LDS, and the next in registers. Eight lanes load each token.
template <class Config>
class Tokens {
  static constexpr int LANES = THREADS / KEYS, CELLS = QK_DIM / CELL;
  static constexpr int LOADS = Config::FP8_CACHE ? SCALES + 2 : CELLS / LANES;

 public:
  DEVICE static int own_key() { return thread_index() / LANES; }

  DEVICE void load(const u8* token) {
    is_found_ = token;
    UNROLL for (Cell& words : own_) words = Cell{};
    if (!token) return;
    UNROLL for (int i = 0; i < LOADS; ++i)
      own_[i] = *in_memory(reinterpret_cast<const Cell*>(token + offset(i)));
  }

  // A barrier must follow.
  DEVICE void store() const {
    Cell* const row = cells()[own_key()];
    if constexpr (Config::FP8_CACHE) {
      const bool is_swapped = part() >= LANES / 2;  // That spreads the stores over the banks.
      UNROLL for (int run = 0; run < SCALES; ++run)
        UNROLL for (int i = 0; i < 2; ++i) {
          const auto bytes = i ^ is_swapped ? own_[run].hi : own_[run].lo;
          const float scale = bits_to_float(own_[SCALES][run]);
          const Vec128 words = widen<Config::ELEMENT>(bytes[0], bytes[1], scale);
          row[(run * LANES + part()) * 2 + (i ^ is_swapped)] = __builtin_bit_cast(Cell, words);
        }
      row[V_DIM / CELL + part()] = own_[SCALES + 1];
    } else {
      UNROLL for (int i = 0; i < LOADS; ++i) row[i * LANES + part()] = own_[i];
    }
    if (part() == 0) flag(own_key()) = is_found_;
  }

  // A bit for each key in LDS.
  DEVICE static u32 found() { return ballot(flag(mma_row())); }

  DEVICE static Cell keys(int first_column, int step) {
    return (&cells()[mma_row()][first_column / CELL + mma_half()])[2 * step];
  }

  // For 16 keys, in the order in which lanes hold their weights. Row `m` of operand `group` is
  // column `8 * m + group` from the first.
  DEVICE static void read_values(Cell (&operands)[GROUPS], int first_key, int first_column) {
    using Layout = AccumulatorLayout;
    Cell of_key[CELL];
    UNROLL for (int i = 0; i < CELL; ++i)
      of_key[i] = (cells() + first_key + Layout::column_of(i))[Layout::first_column()]
                                                              [first_column / CELL + mma_row()];
    UNROLL for (int group = 0; group < GROUPS; ++group)
      UNROLL for (int i = 0; i < CELL; i += 2)
        operands[group][i / 2] =
            join_halves(of_key[i][group / 2], of_key[i + 1][group / 2], group % 2);
  }

 private:
  DEVICE static int part() { return thread_index() % LANES; }

  DEVICE static u32 offset(int load) {
    if (!Config::FP8_CACHE || load < SCALES) return (load * LANES + part()) * sizeof(Cell);
    return load == SCALES ? SCALES_AT : ROPE_AT + part() * sizeof(Cell);
  }

  // The odd cell spreads a column of keys over the banks, and says whether the key was found.
  DEVICE static auto& cells() {
    SHARED Cell of_tokens[KEYS][CELLS + 1];
    return of_tokens;
  }

  DEVICE static u32& flag(u32 key) { return reinterpret_cast<u32*>(&cells()[key][CELLS])[key / 8]; }

  Cell own_[LOADS];
  bool is_found_;
};

}  // namespace sparge::mla
