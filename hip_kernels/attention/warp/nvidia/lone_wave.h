// Decoding on an FP8 cache has one wave in a workgroup. No other wave needs its K and V, so they
// stay FP8 in shared memory, and each operand is widened in registers.
#pragma once
#include "arch/mma.h"
#include "attention/nvidia/gather.h"

namespace sparge {

// A WarpMma (see arch/mma.h) for 8 or 16 queries. It computes S^T = K Q^T and O^T += V^T P^T, since
// mma.sync takes 16 rows on the left and only 8 on the right.
//
// Of each 16 keys, or columns of V, the even ones are an operand's upper rows, and the odd ones its
// lower. So of those and 8 queries, a lane holds 2 neighbours and 2 queries.
template <int QUERIES>
struct LoneWaveMma {
  static constexpr int SIDE = 16, VECS = 2, WORDS = QUERIES / 4, INTEGER_BIAS = 0;
  using Operand = Vec128;
  using Words = Vector<u32, WORDS>;  // Each has two queries, until `as_rows` transposes it.
  using Rows = Words;
  template <Element>
  using Sums = Vector<float, 2 * WORDS>;

  struct Layout {
    static constexpr int ROWS = WORDS, CONTIGUOUS = 2;
    DEVICE static constexpr int row_of(int i) { return i / 2 % ROWS; }
    DEVICE static constexpr int column_of(int i) { return i / (2 * ROWS) * SIDE + i % 2; }
    DEVICE static constexpr int register_of(int row, int i) {
      return (i / 2 * ROWS + row) * 2 + i % 2;
    }
    DEVICE static int first_column() { return lane_index() / 4 * CONTIGUOUS; }
    DEVICE static int query(int row) { return row / 2 * 8 + lane_index() % 4 * 2 + row % 2; }
    template <class Op>
    DEVICE static float reduce_row(float x) {
      return reduce<Op, 8, 4>(x);
    }
  };

  // The key of a tile that belongs in this row of shared memory.
  DEVICE static int key_in_row(int row) { return row / SIDE * SIDE + row % 8 * 2 + row / 8 % 2; }

  template <int>
  DEVICE static constexpr int score_in_word(int word, int i) {
    return Layout::register_of(word / 2 * 2 + i, word % 2);
  }

  // ldmatrix gives a lane four consecutive columns of an FP8 key. Those of Q must match.
  template <class Address>
  DEVICE static Words load(Address address) {
    const int column = lane_index() / 8 * 4 + lane_index() / 4 % 2;
    Words words = {};
    UNROLL_FOR (int word = 0; word < WORDS; ++word)
      UNROLL_FOR (int i = 0; i < 2; ++i) {
        const void* const vec = address(word / 2 * 2 + i, column / VEC_ELEMENTS);
        const u32 x = vec ? static_cast<const u16*>(vec)[column % VEC_ELEMENTS + word % 2 * 2] : 0;
        words[word] |= x << 16 * i;
      }
    return words;
  }

  DEVICE static Rows as_rows(Words words) {
    UNROLL_FOR (int word = 0; word < WORDS; ++word) words[word] = movmatrix(words[word]);
    return words;
  }

  template <Element A, Element B>
  DEVICE static void multiply(Sums<A>& sums, const Operand& operand, const Rows& rows) {
    UNROLL_FOR (int i = 0; i < 2 * WORDS; i += 4) {
      float even[] = {sums[i], sums[i + 2]}, odd[] = {sums[i + 1], sums[i + 3]};
      mma_16x8<A, B>(even, odd, &operand[0], &rows[i / 2]);
      sums[i] = even[0], sums[i + 1] = odd[0], sums[i + 2] = even[1], sums[i + 3] = odd[1];
    }
  }
};

// As a GatheredTile, with operands of this ELEMENT.
template <class Config, int COLUMNS, bool IS_V, Element ELEMENT>
class Fp8Tile {
  static constexpr int KEYS = Config::TILE_KEYS;
  using Matrix = SwizzledMatrix<KEYS>;
  static_assert(WIDENS<Config>);

 public:
  static constexpr int BYTES = ceil_div(COLUMNS, Matrix::ROW_BYTES) * Matrix::PANEL_BYTES;
  static constexpr int GROUPS = (IS_V ? COLUMNS : KEYS) / 16, STEPS = KEYS * COLUMNS / (16 * 16);

  DEVICE Fp8Tile(u32 address, const AttentionParams&, const PagedRows<Config>& head)
      : matrix_{address}, head_(head) {}

  template <class KvTile>
  DEVICE void copy(const KvTile& tile) const {
    KvGather<Config, 1>::template copy<COLUMNS>(matrix_, head_, tile.lane_key);
  }

  // ldmatrix transposes pairs of bytes, so a word of V has an even and an odd column of two keys.
  DEVICE Vec128 operand(int step) const {
    const int key = 16 * (IS_V ? step / GROUPS : step % GROUPS);
    const int vec = IS_V ? step % GROUPS : step / GROUPS;
    const u32 first = matrix_.address_of(lane_index() % 16, 0);
    auto x = ldmatrix_x2<IS_V>(Matrix::advance(first, vec * VEC_ELEMENTS) + Matrix::offset(key, 0));
    if constexpr (IS_V) x = {byte_perm<0, 2, 4, 6>(x[0], x[1]), byte_perm<1, 3, 5, 7>(x[0], x[1])};
    Vec128 pairs;
    UNROLL_FOR (int i = 0; i < 4; ++i)
      pairs[i] = widen_pair<Config::CACHE_ELEMENT, ELEMENT>(x[i % 2], i / 2);
    return pairs;
  }

 private:
  const Matrix matrix_;
  const PagedRows<Config> head_;
};

}  // namespace sparge
