// Staging of MLA's tokens: from the cache through registers into LDS, and out as MFMA operands.
//
// LDS has room for one copy of 32 tokens, which serves as K and as V. It has the layout of a 16-bit
// cache, so V is transposed in registers after it is read.
#pragma once
#include "arch/mma/mfma.h"
#include "mla/kv.h"

namespace sparge::mla {

constexpr int THREADS = 4 * WAVE, KEYS = MMA_SIDE;
constexpr int HALF = V_DIM / 2, GROUPS = HALF / MMA_SIDE;  // A wave's columns, and accumulators

// One tile in LDS, and the next in registers. Eight lanes load each token.
template <class Config>
class Tokens {
  using Format = CacheFormat<Config>;
  using Bytes = Registers<u32, 2>;
  static constexpr int LANES = THREADS / KEYS, VECS = Format::QK_DIM / VEC_ELEMENTS;
  // A token is RUNS of FP8 columns, perhaps half a run, and then PANELS of 16-bit columns.
  static constexpr int PANEL = LANES * VEC_ELEMENTS, RUNS = Format::FP8_COLUMNS / SCALE_RUN;
  static constexpr bool HAS_HALF_RUN = Format::FP8_COLUMNS % SCALE_RUN;
  static constexpr int PANELS = (Format::QK_DIM - Format::FP8_COLUMNS) / PANEL;
  using Scales = conditional_t<Format::SCALES == FLOAT_SCALES, Fragment, Bytes>;

 public:
  DEVICE static int lane_key() { return thread_index() / LANES; }

  DEVICE void load(Token token) {
    is_valid_ = token.exists;
    UNROLL_FOR (Fragment& words : staged_) words = Fragment{};
    half_run_ = Bytes{}, scales_ = Scales{};
    if (!token.exists) return;
    UNROLL_FOR (int run = 0; run < RUNS; ++run)
      staged_[run] = read<Fragment>(token.data + run * SCALE_RUN, lane());
    if (HAS_HALF_RUN) half_run_ = read<Bytes>(token.data + RUNS * SCALE_RUN, lane());
    if (Format::SCALES) scales_ = read<Scales>(token.scales, 0);
    UNROLL_FOR (int i = 0; i < PANELS; ++i)
      staged_[RUNS + i] =
          read<Fragment>(token.data + Format::byte_of(Format::FP8_COLUMNS + i * PANEL), lane());
  }

  // A barrier must follow.
  DEVICE void store() const {
    Fragment* const row = vecs()[lane_key()];
    const bool upper = lane() >= LANES / 2;  // These lanes swap their vectors, against conflicts.
    UNROLL_FOR (int run = 0; run < RUNS; ++run)
      UNROLL_FOR (int i = 0; i < 2; ++i)
        row[(run * LANES + lane()) * 2 + (i ^ upper)] =
            widen(i ^ upper ? staged_[run].hi : staged_[run].lo, run, upper);
    if (HAS_HALF_RUN) row[2 * RUNS * LANES + lane()] = widen(half_run_, RUNS, false);
    UNROLL_FOR (int i = 0; i < PANELS; ++i)
      row[Format::FP8_COLUMNS / VEC_ELEMENTS + i * LANES + lane()] = staged_[RUNS + i];
    if (lane() == 0) flag(lane_key()) = is_valid_;
  }

  // A bit for each key in LDS.
  DEVICE static u32 valid() { return ballot(flag(mma_row())); }

  DEVICE static Fragment keys(int first_column, int step) {
    return (&vecs()[mma_row()][first_column / VEC_ELEMENTS + mma_half()])[2 * step];
  }

  // V for 16 keys, in the order of P in registers. Row `m` of operand `group` is column
  // `first_column + 8 * m + group`.
  DEVICE static void read_values(Fragment (&operands)[GROUPS], int first_key, int first_column) {
    using Layout = AccumulatorLayout;
    const u32 vec = first_column / VEC_ELEMENTS + mma_row();
    Fragment of_key[VEC_ELEMENTS];
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
      of_key[i] = (vecs() + first_key + Layout::column_of(i))[Layout::first_column()][vec];
    UNROLL_FOR (int group = 0; group < GROUPS; ++group)
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2)
        operands[group][i / 2] =
            join_halves(of_key[i][group / 2], of_key[i + 1][group / 2], group % 2);
  }

 private:
  DEVICE static int lane() { return thread_index() % LANES; }

  template <class T>
  DEVICE static T read(const u8* from, int index) {
    return *as_global(reinterpret_cast<const T*>(from) + index);
  }

  DEVICE Fragment widen(Bytes bytes, int run, bool upper) const {
    const Vec128 words = Format::dequantize(bytes[0], bytes[1], scales_, run, upper);
    return __builtin_bit_cast(Fragment, words);
  }

  // The extra vector in each row avoids bank conflicts, and holds the key's valid flag.
  DEVICE static auto& vecs() {
    SHARED Fragment of_tokens[KEYS][VECS + 1];
    return of_tokens;
  }

  DEVICE static u32& flag(u32 key) { return reinterpret_cast<u32*>(&vecs()[key][VECS])[key / 8]; }

  Fragment staged_[RUNS + PANELS];
  Bytes half_run_;
  Scales scales_;
  bool is_valid_;
};

}  // namespace sparge::mla
