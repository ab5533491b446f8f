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
  static constexpr int LANES = THREADS / KEYS, VECS = QK_DIM / VEC_ELEMENTS;
  static constexpr int LOADS = Config::FP8_CACHE ? SCALES + 2 : VECS / LANES;

 public:
  DEVICE static int lane_key() { return thread_index() / LANES; }

  DEVICE void load(const u8* token) {
    is_valid_ = token;
    UNROLL_FOR (Fragment& words : staged_) words = Fragment{};
    if (!token) return;
    UNROLL_FOR (int i = 0; i < LOADS; ++i)
      staged_[i] = *as_global(reinterpret_cast<const Fragment*>(token + offset(i)));
  }

  // A barrier must follow.
  DEVICE void store() const {
    Fragment* const row = vecs()[lane_key()];
    if constexpr (Config::FP8_CACHE) {
      const bool is_swapped = lane() >= LANES / 2;  // Avoids bank conflicts.
      UNROLL_FOR (int run = 0; run < SCALES; ++run)
        UNROLL_FOR (int i = 0; i < 2; ++i) {
          const auto bytes = i ^ is_swapped ? staged_[run].hi : staged_[run].lo;
          const float scale = bits_to_float(staged_[SCALES][run]);
          const Vec128 words = dequantize<Config::ELEMENT>(bytes[0], bytes[1], scale);
          row[(run * LANES + lane()) * 2 + (i ^ is_swapped)] = __builtin_bit_cast(Fragment, words);
        }
      row[V_DIM / VEC_ELEMENTS + lane()] = staged_[SCALES + 1];
    } else {
      UNROLL_FOR (int i = 0; i < LOADS; ++i) row[i * LANES + lane()] = staged_[i];
    }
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

  DEVICE static u32 offset(int load) {
    if (!Config::FP8_CACHE || load < SCALES) return (load * LANES + lane()) * sizeof(Fragment);
    return load == SCALES ? SCALES_AT : ROPE_AT + lane() * sizeof(Fragment);
  }

  // The extra vector in each row avoids bank conflicts, and holds the key's valid flag.
  DEVICE static auto& vecs() {
    SHARED Fragment of_tokens[KEYS][VECS + 1];
    return of_tokens;
  }

  DEVICE static u32& flag(u32 key) { return reinterpret_cast<u32*>(&vecs()[key][VECS])[key / 8]; }

  Fragment staged_[LOADS];
  bool is_valid_;
};

}  // namespace sparge::mla
