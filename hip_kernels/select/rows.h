// A workgroup's pass over one block of Q, K or V. Eight lanes, a row group, share a row, and row r
// goes to group r % 8. No order of operations here depends on the wave size.
#pragma once
#include "arch/bytes.h"
#include "arch/wave.h"
#include "attention/pages.h"

namespace sparge {

constexpr int ROW_LANES = 8;     // Lanes that share a row
constexpr int PARTIAL_SUMS = 8;  // Interleaved partial sums over rows, or over blocks
constexpr int POOL_THREADS = ROW_LANES * PARTIAL_SUMS;

// 1 / sqrt(x) within 2 ulp, by Newton's method from a guess made of the exponent's bits. A
// correctly rounded root and division would branch. The result for 0 is finite.
DEVICE float inverse_root(float x) {
  float y = bits_to_float(0x5f375a86u - (float_to_bits(x) >> 1));
  UNROLL_FOR (int step = 0; step < 3; ++step) y *= 1.5f - 0.5f * x * y * y;
  return y;
}

DEVICE u32 row_group() { return thread_index() / ROW_LANES; }

// One lane's part of a row: every ROW_LANES-th vector.
template <int DIM>
struct RowSlice {
  static constexpr int VECS = DIM / (VEC_ELEMENTS * ROW_LANES);
  Float8 vecs[VECS];

  DEVICE static int column(int vec) {
    return (vec * ROW_LANES + thread_index() % ROW_LANES) * VEC_ELEMENTS;
  }

  DEVICE static RowSlice load(const float* row) {
    RowSlice x;
    UNROLL_FOR (int c = 0; c < VECS; ++c)
      x.vecs[c] = *reinterpret_cast<const Float8*>(row + column(c));
    return x;
  }

  DEVICE void store(float* row) const {
    UNROLL_FOR (int c = 0; c < VECS; ++c) *reinterpret_cast<Float8*>(row + column(c)) = vecs[c];
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) {
    for_each(*this, [&](float& x, float) { visit(x); });
  }

  // Each element, with that of `other`.
  template <class Other, class Visit>
  DEVICE void for_each(Other& other, Visit visit) {
    UNROLL_FOR (int c = 0; c < VECS; ++c)
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) visit(vecs[c][i], other.vecs[c][i]);
  }

  // Adds `other * factor`, with the product rounded first.
  DEVICE void add(const RowSlice& other, float factor = 1) {
    for_each(other, [&](float& sum, float x) { sum += x * factor; });
  }

  DEVICE void add_squares(const RowSlice& other, float factor = 1) {
    for_each(other, [&](float& sum, float x) { sum = fma(x * factor, x, sum); });
  }

  DEVICE void max_abs(const RowSlice& other) {
    for_each(other, [](float& largest, float x) { largest = fmax(largest, fabs(x)); });
  }

  DEVICE float dot(const RowSlice& other) const {
    float total = 0;
    UNROLL_FOR (int c = 0; c < VECS; ++c)
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
        total = fma(vecs[c][i], other.vecs[c][i], total);
    return reduce<Sum, ROW_LANES>(total);
  }

  DEVICE float squared_norm() const {
    float total;
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) {
      float squares = vecs[0][i] * vecs[0][i];
      UNROLL_FOR (int c = 1; c < VECS; ++c) squares += vecs[c][i] * vecs[c][i];
      total = i == 0 ? squares : total + squares;
    }
    return reduce<Sum, ROW_LANES>(total);
  }

  // Adds x / |x|. A zero row adds nothing.
  DEVICE void add_direction_of(const RowSlice& x) {
    const float squared = x.squared_norm();
    const bool tiny = squared < 0x1p-60f, huge = squared > 0x1p100f;
    if (!any_lane(tiny || huge)) return add(x, inverse_root(squared));
    // A power of two brings rows whose squares would underflow or overflow back into range.
    RowSlice boosted = {};
    boosted.add(x, tiny ? 0x1p90f : huge ? 0x1p-80f : 1.f);
    add(boosted, inverse_root(boosted.squared_norm()));
  }
};

// A RowSlice as it lies in memory, so that several can be in flight in few registers.
template <Element ELEMENT, int DIM>
struct RawSlice {
  static constexpr int IN_WORD = is_byte(ELEMENT) ? 4 : 2;
  using Slice = RowSlice<DIM>;
  using Words = Vector<u32, VEC_ELEMENTS / IN_WORD>;
  Words vecs[Slice::VECS];

  // Columns from `dim` on are zeros, and are not read.
  DEVICE static RawSlice load(const u16* row, int dim) {
    RawSlice x = {};
    UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
      if (Slice::column(c) < dim)
        x.vecs[c] = *reinterpret_cast<const Words*>(row + Slice::column(c) * 2 / IN_WORD);
    return x;
  }

  DEVICE void store(u16* row, int dim) const {
    UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
      if (Slice::column(c) < dim)
        *reinterpret_cast<Words*>(row + Slice::column(c) * 2 / IN_WORD) = vecs[c];
  }

  DEVICE Slice to_float() const {
    Slice x;
    UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) {
        const u32 word = vecs[c][i / IN_WORD];
        if constexpr (is_byte(ELEMENT))
          x.vecs[c][i] = fp8_to_float<ELEMENT>(word >> i % 4 * 8 & 255);
        else x.vecs[c][i] = unpack<ELEMENT>(word)[i % 2];
      }
    return x;
  }
};

// For a launch with a workgroup for each block of Q, then of K, then of V: sides 0, 1 and 2.
struct OperandBlock {
  int side;
  u32 index;

  DEVICE static OperandBlock of_group(const Geometry& g, int skipped = 0) {
    const int q_blocks = g.q_blocks, k_blocks = g.batch * g.kv_heads * g.nk;
    const int group = skipped + group_index();
    const int side = (group >= q_blocks) + (group >= q_blocks + k_blocks);
    return {side, u32(group - (side ? q_blocks + (side - 1) * k_blocks : 0))};
  }
};

struct Block {
  u32 batch, head, batch_head;
  int first_token, rows;
  const u16* data;
  i64 token_stride;
  u64 kept[2];  // A bit for each row

  // Block `index` of [batch, heads, blocks] of Q, or else of K or V.
  DEVICE static Block at(const Geometry& g, const Tensor& x, bool is_q, u32 index, u32 blocks) {
    Block block;
    const u32 heads = is_q ? g.q_heads : g.kv_heads;
    block.batch_head = index / blocks;
    block.batch = block.batch_head / heads;
    block.head = block.batch_head % heads;
    block.rows = is_q ? g.blkq : g.blkk;
    const int first = block.first_token = index % blocks * block.rows;
    const Sequence sequence = sequence_of(g, block.batch);
    const int start = is_q ? sequence.q_start : sequence.k_start;
    block.data = token_address(x, block.batch, block.head, first, start);
    block.token_stride = x.token_stride;
    const KeptTokens tokens =
        is_q ? KeptTokens{nullptr, 0, sequence.sq} : KeptTokens::keys(g, block.batch, block.head);
    block.kept[0] = tokens.from(first);
    block.kept[1] = block.rows > SPAN ? tokens.from(first + SPAN) : 0;
    return block;
  }

  DEVICE int count() const { return popcount(kept[0]) + popcount(kept[1]); }
  DEVICE u64 kept_from(u32 row) const { return (row < SPAN ? kept[0] : kept[1]) >> row % SPAN; }
};

// A row group's next rows: `first`, and every PARTIAL_SUMS-th after it. Masked rows are zeros.
template <Element ELEMENT, int DIM, int COUNT = (DIM <= 128 ? 4 : 2)>
struct RowBatch {
  static constexpr int SIZE = COUNT;
  int first;
  using Bits = conditional_t<(COUNT * PARTIAL_SUMS > 32), u64, u32>;
  Bits kept;
  RawSlice<ELEMENT, DIM> rows[COUNT];

  DEVICE int row(int i) const { return first + i * PARTIAL_SUMS; }
  DEVICE bool is_kept(int i) const { return kept >> i * PARTIAL_SUMS & 1; }

  // Subtracts `mean`, if given, from a kept row.
  DEVICE RowSlice<DIM> to_float(int i, const RowSlice<DIM>* mean = nullptr) const {
    RowSlice<DIM> x = rows[i].to_float();
    if (mean && is_kept(i)) x.add(*mean, -1);
    return x;
  }

  template <class Visit>
  DEVICE static void for_each(const Block& block, int dim, Visit visit) {
    const u16* next_row = block.data + row_group() * block.token_stride;
    for_each(block, dim, visit, [&](int) {
      const u16* const row = next_row;
      next_row += PARTIAL_SUMS * block.token_stride;
      return row;
    });
  }

  // For a block of `x`, which may be a paged K or V.
  template <bool PAGED, class Visit>
  DEVICE static void for_each(const Geometry& g, const Tensor& x, const Block& block, int dim,
                              Visit visit) {
    if constexpr (!PAGED) for_each(block, dim, visit);
    else
      for_each(block, dim, visit, [&](int row) {
        return page_address(g, x, block.head,
                            PagedKey::find(g, block.batch, block.first_token + row));
      });
  }

 private:
  // `address_of` gets the row group's rows in turn.
  template <class Visit, class AddressOf>
  DEVICE static void for_each(const Block& block, int dim, Visit visit, AddressOf address_of) {
    UNROLL_1_FOR (int start = 0; start < block.rows; start += COUNT * PARTIAL_SUMS) {
      RowBatch x;
      x.first = start + row_group();
      x.kept = Bits(block.kept_from(start)) >> row_group();
      UNROLL_FOR (int i = 0; i < COUNT; ++i)
        x.rows[i] = RawSlice<ELEMENT, DIM>::load(address_of(x.row(i)), x.is_kept(i) ? dim : 0);
      visit(x);
    }
  }
};

}  // namespace sparge
