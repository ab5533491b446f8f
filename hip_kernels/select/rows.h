// A workgroup's pass over one block of Q, K or V. Eight lanes share a row, and row r goes to the
// slot r % 8. No order of operations here depends on the wave size.
#pragma once
#include "arch/bytes.h"
#include "attention/block_info.h"
#include "arch/wave.h"

namespace sparge {

constexpr int ROW_LANES = 8;     // Lanes that share a row
constexpr int PARTIAL_SUMS = 8;  // Interleaved partial sums over rows, or over blocks
constexpr int POOL_THREADS = ROW_LANES * PARTIAL_SUMS;

// Within two units in the last place, by Newton's method from a guess made of the exponent's bits.
// A correctly rounded root and division would branch. The result for 0 is finite.
DEVICE float inverse_root(float x) {
  float y = bits_to_float(0x5f375a86u - (float_to_bits(x) >> 1));
  UNROLL for (int step = 0; step < 3; ++step) y *= 1.5f - 0.5f * x * y * y;
  return y;
}

DEVICE u32 row_slot() { return thread_index() / ROW_LANES; }

// One lane's share of a row: every ROW_LANES-th chunk.
template <int DIM>
struct RowShare {
  static constexpr int CHUNKS = DIM / (VEC_ELEMENTS * ROW_LANES);
  Vector<float, VEC_ELEMENTS> chunks[CHUNKS];

  DEVICE static int column(int chunk) {
    return (chunk * ROW_LANES + thread_index() % ROW_LANES) * VEC_ELEMENTS;
  }

  DEVICE static RowShare load(const float* row) {
    RowShare x;
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      x.chunks[c] = *reinterpret_cast<const Vector<float, VEC_ELEMENTS>*>(row + column(c));
    return x;
  }

  DEVICE void store(float* row) const {
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      *reinterpret_cast<Vector<float, VEC_ELEMENTS>*>(row + column(c)) = chunks[c];
  }

  // Adds `other * factor`, with the product rounded first.
  DEVICE void add(const RowShare& other, float factor = 1) {
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) chunks[c][i] += other.chunks[c][i] * factor;
  }

  // Keeps the greater magnitude in each column.
  DEVICE void cover(const RowShare& other) {
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i)
        chunks[c][i] = max_number(chunks[c][i], magnitude(other.chunks[c][i]));
  }

  DEVICE float dot(const RowShare& other) const {
    float total = 0;
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i)
        total = fused_multiply_add(chunks[c][i], other.chunks[c][i], total);
    return reduce<Sum, ROW_LANES>(total);
  }

  DEVICE float squared_norm() const {
    float total;
    UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) {
      float squares = chunks[0][i] * chunks[0][i];
      UNROLL for (int c = 1; c < CHUNKS; ++c) squares += chunks[c][i] * chunks[c][i];
      total = i == 0 ? squares : total + squares;
    }
    return reduce<Sum, ROW_LANES>(total);
  }

  // Adds `x` over its norm. A zero row adds nothing.
  DEVICE void add_direction_of(const RowShare& x) {
    const float squared = x.squared_norm();
    const bool tiny = squared < 0x1p-60f, huge = squared > 0x1p100f;
    if (!any_lane(tiny || huge)) return add(x, inverse_root(squared));
    // A power of two brings rows whose squares would underflow or overflow back into range.
    RowShare boosted = {};
    boosted.add(x, tiny ? 0x1p90f : huge ? 0x1p-80f : 1.f);
    add(boosted, inverse_root(boosted.squared_norm()));
  }
};

// A RowShare as it lies in memory, so that several can be in flight in few registers.
template <Element ELEMENT, int DIM>
struct PackedShare {
  static constexpr int IN_WORD = is_byte(ELEMENT) ? 4 : 2;
  using Share = RowShare<DIM>;
  using Words = Vector<u32, VEC_ELEMENTS / IN_WORD>;
  Words chunks[Share::CHUNKS];

  // Columns from `dim` on are zeros, and are not read.
  DEVICE static PackedShare load(const u16* row, int dim) {
    PackedShare x = {};
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      if (Share::column(c) < dim)
        x.chunks[c] = *reinterpret_cast<const Words*>(row + Share::column(c) * 2 / IN_WORD);
    return x;
  }

  DEVICE void store(u16* row, int dim) const {
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      if (Share::column(c) < dim)
        *reinterpret_cast<Words*>(row + Share::column(c) * 2 / IN_WORD) = chunks[c];
  }

  DEVICE Share to_float() const {
    Share x;
    UNROLL for (int c = 0; c < Share::CHUNKS; ++c)
      UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) {
        const u32 word = chunks[c][i / IN_WORD];
        if constexpr (is_byte(ELEMENT))
          x.chunks[c][i] = fp8_to_float<ELEMENT>(word >> i % 4 * 8 & 255);
        else
          x.chunks[c][i] = unpack<ELEMENT>(word)[i % 2];
      }
    return x;
  }
};

// For a launch with a workgroup for each block of Q, then of K, then of V: sides 0, 1 and 2.
struct BlockOfSide {
  int side;
  u32 index;

  DEVICE static BlockOfSide of_group(const Geometry& g) {
    const int q_blocks = count_rows(g), k_blocks = g.batch * g.kv_heads * g.nk;
    const int side = (group_index() >= q_blocks) + (group_index() >= q_blocks + k_blocks);
    return {side, u32(group_index() - (side ? q_blocks + (side - 1) * k_blocks : 0))};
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

  DEVICE int count() const { return count_bits(kept[0]) + count_bits(kept[1]); }
  DEVICE u64 kept_from(u32 row) const { return (row < SPAN ? kept[0] : kept[1]) >> row % SPAN; }
};

// A slot's next few rows: `first`, and every PARTIAL_SUMS-th after it. Hidden ones are zeros.
template <Element ELEMENT, int DIM, int COUNT = (DIM <= 128 ? 4 : 2)>
struct SlotRows {
  static constexpr int SIZE = COUNT;
  int first;
  using Bits = Either<(COUNT * PARTIAL_SUMS > 32), u64, u32>;
  Bits kept;
  PackedShare<ELEMENT, DIM> rows[COUNT];

  DEVICE int row(int i) const { return first + i * PARTIAL_SUMS; }
  DEVICE bool is_kept(int i) const { return kept >> i * PARTIAL_SUMS & 1; }

  // A kept row, less `centre` if that is given
  DEVICE RowShare<DIM> to_float(int i, const RowShare<DIM>* centre = nullptr) const {
    RowShare<DIM> x = rows[i].to_float();
    if (centre && is_kept(i)) x.add(*centre, -1);
    return x;
  }

  template <class Visit>
  DEVICE static void for_each(const Block& block, int dim, Visit visit) {
    const u16* next_row = block.data + row_slot() * block.token_stride;
    UNROLL_BY(1) for (int start = 0; start < block.rows; start += COUNT * PARTIAL_SUMS) {
      SlotRows x;
      x.first = start + row_slot();
      x.kept = Bits(block.kept_from(start)) >> row_slot();
      UNROLL for (int i = 0; i < COUNT; ++i) {
        x.rows[i] = PackedShare<ELEMENT, DIM>::load(next_row, x.is_kept(i) ? dim : 0);
        next_row += PARTIAL_SUMS * block.token_stride;
      }
      visit(x);
    }
  }
};

}  // namespace sparge
