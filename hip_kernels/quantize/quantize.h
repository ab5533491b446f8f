// Writes Q, K and V in 8 bits, as a main loop reads them. 16-bit inputs become int8 and e4m3, with
// the scales of host_ref/quantize.py. FP8 inputs keep their values.
#pragma once
#include "arch/mma.h"
#include "attention/kv.h"
#include "quantize/head_stats.h"
#include "select/pool.h"

namespace sparge {

using Bytes = Vector<u32, VEC_ELEMENTS / 4>;

// Adding 1.5 * 2**23 leaves the nearest integer in the lowest bits.
DEVICE Bytes to_int8(const Float8& x, float factor) {
  constexpr float SHIFT = 0x1.8p23f;
  const auto bits = [&](int i) { return float_to_bits(fma(x[i], factor, SHIFT)); };
  const auto pair = [&](int i) { return byte_perm<0, 4, 0, 0>(bits(i), bits(i + 1)); };
  return {byte_perm<0, 1, 4, 5>(pair(0), pair(2)), byte_perm<0, 1, 4, 5>(pair(4), pair(6))};
}

// Multiplies each 8 columns by the Hadamard matrix, which spreads a large column over all eight.
// That makes dot products 8 times as large.
template <int DIM>
DEVICE void rotate(RowSlice<DIM>& row) {
  UNROLL_FOR (Float8& x : row.vecs)
    UNROLL_FOR (int bit = 1; bit < VEC_ELEMENTS; bit *= 2)
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) {
        if (i & bit) continue;
        const float a = x[i], b = x[i | bit];
        x[i] = a + b, x[i | bit] = a - b;
      }
}

// absmax / 127, over these rows of so many LANES.
template <int LANES, int DIM>
DEVICE float int8_scale(const RowSlice<DIM>* rows, int count) {
  float absmax = MIN_ABSMAX;
  UNROLL_FOR (int i = 0; i < count; ++i)
    UNROLL_FOR (const auto& vec : rows[i].vecs)
      UNROLL_FOR (float x : vec.items) absmax = fmax(absmax, fabs(x));
  return reduce<Max, LANES>(absmax) * (1.f / 127);
}

// A block of K or V. The block means follow the last one, as more blocks.
DEVICE Block kv_block(const QuantizeParams& p, int which, u32 index) {
  const Geometry& g = p.geometry;
  Block block = Block::at(g, p.sources[which], false, index, p.to.spans / (g.blkk / SPAN));
  if (block.first_token >= KvLayout::first_mean(g))
    block.kept[0] = bits_below(KvLayout::first_mean(g) + g.nk - block.first_token);
  return block;
}

// One workgroup quantizes one block of Q or K, and also pools it if `p.pooled` is given.
template <class Config, bool IS_Q>
DEVICE void quantize_block(const QuantizeParams& p, u32 index) {
  constexpr Element ELEMENT = Config::ELEMENT;
  constexpr int DIM = Config::DIM, COUNT = SCALED_RUN / PARTIAL_SUMS;
  static_assert(2 * SCALES_IN_RUN == PARTIAL_SUMS);
  using Slice = RowSlice<DIM>;
  using Rows = RowBatch<ELEMENT, DIM, COUNT>;
  const Geometry& g = p.geometry;
  const Block block = IS_Q ? Block::at(g, p.sources[0], true, index, g.nq) : kv_block(p, 1, index);
  const i64 first_row = i64(index) * block.rows;
  Vec128* const vecs = (IS_Q ? p.to.q : p.to.k) + first_row * (DIM / VEC_BYTES);
  const bool first_lane = thread_index() % ROW_LANES == 0;

  const auto store_row = [&](int row, int vec, Bytes bytes) {
    const u32 column = Slice::column(vec);
    Vec128* const to = vecs + (Config::KEY_LISTS ? (row * DIM + column) / VEC_BYTES
                                                 : core_matrix_index<DIM>(row, column / VEC_BYTES));
    reinterpret_cast<Bytes*>(to)[column / VEC_ELEMENTS % 2] = bytes;
  };
  const auto store_scale = [&](int row, float scale, float shift) {
    if (IS_Q && first_lane)
      reinterpret_cast<Float2*>(p.to.q_factors)[first_row + row] = {scale * p.scale,
                                                                    shift * p.scale};
    else if (first_lane && Config::KEY_LISTS) p.to.k_scales[first_row + row] = scale;
    else if (thread_index() % (2 * ROW_LANES) == 0)
      p.to.k_scales[(first_row + row) / SCALED_RUN * SCALES_IN_RUN + scale_in_run(row)] = scale;
  };

  const u32 kv_head = IS_Q ? block.batch_head / u32(g.q_heads / g.kv_heads) : block.batch_head;
  Pooler<DIM> pooler;
  const bool pools = p.pooled[!IS_Q].rows;
  constexpr bool POOLS_FIRST = DIM > 128;  // One pass for both would spill.
  if (POOLS_FIRST && pools) {
    Rows::for_each(block, p.dims[!IS_Q], [&](const Rows& x) { pooler.add(x); });
    pooler.finish(p.pooled[!IS_Q], index, block);
  }
  Slice mean_key, balance;
  if constexpr (!is_byte(ELEMENT)) {
    mean_key = Slice::load(p.mean_key + i64(kv_head) * DIM);
    balance = Slice::load(p.balance + i64(kv_head) * DIM);
    if (!IS_Q) balance.for_each([](float& x) { x = fast_reciprocal(VEC_ELEMENTS * x); });
  }
  Rows::for_each(block, p.dims[!IS_Q], [&](const Rows& x) {
    if (!POOLS_FIRST && pools) pooler.add(x);
    if constexpr (is_byte(ELEMENT)) {
      const float scale = value_at(p.scales[!IS_Q], block.head) * NativeFp8<ELEMENT>::SCALE;
      UNROLL_FOR (int i = 0; i < COUNT; ++i) {
        UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
          store_row(x.row(i), c, NativeFp8<ELEMENT>::of(x.rows[i].vecs[c]));
        if (IS_Q || i == 0) store_scale(x.row(i), scale, 0);
      }
    } else {
      constexpr bool SHARES = !IS_Q && !Config::KEY_LISTS;  // A scale, in two row groups
      constexpr int TOGETHER = SHARES ? COUNT : 1, LANES = SHARES ? 2 * ROW_LANES : ROW_LANES;
      UNROLL_FOR (int first = 0; first < COUNT; first += TOGETHER) {
        Slice rows[TOGETHER];
        float shift = 0;
        UNROLL_FOR (int i = 0; i < TOGETHER; ++i) {
          rows[i] = x.to_float(first + i, IS_Q ? nullptr : &mean_key);
          if (IS_Q) shift = rows[i].dot(mean_key);
          rows[i].for_each(balance, [](float& value, float factor) { value *= factor; });
          rotate(rows[i]);
        }
        const float scale = int8_scale<LANES>(rows, TOGETHER), factor = fast_reciprocal(scale);
        UNROLL_FOR (int i = 0; i < TOGETHER; ++i)
          UNROLL_FOR (int c = 0; c < Slice::VECS; ++c)
            store_row(x.row(first + i), c, to_int8(rows[i].vecs[c], factor));
        store_scale(x.row(first), scale, shift);
      }
    }
  });
  if (!POOLS_FIRST && pools) pooler.finish(p.pooled[!IS_Q], index, block);
}

// One workgroup quantizes one span of V, in panels of 64 columns. Each thread transposes 8 keys x 8
// columns, and shared memory coalesces the stores.
template <class Config>
DEVICE void quantize_values(const QuantizeParams& p, u32 span) {
  constexpr Element ELEMENT = Config::ELEMENT;
  constexpr int PANEL = ROW_LANES * VEC_ELEMENTS, LANE_VECS = VEC_ELEMENTS * SPAN / VEC_BYTES;
  using Raw = RawSlice<ELEMENT, PANEL>;
  SHARED Vec128 vecs[ROW_LANES][LANE_VECS + 1];  // Padded against bank conflicts
  const u32 spans_in_block = p.geometry.blkk / SPAN, first_row = span % spans_in_block * SPAN;
  const Block block = kv_block(p, 2, span / spans_in_block);
  const u64 kept = block.kept_from(first_row);
  const u32 lane = thread_index() % ROW_LANES, group = row_group();
  float* const scales = p.to.v_scales + i64(block.batch_head) * Config::V_DIM;
  if (is_byte(ELEMENT) && block.first_token + first_row == 0)
    for (int column = thread_index(); column < Config::V_DIM; column += POOL_THREADS)
      scales[column] = value_at(p.scales[2], block.head) * NativeFp8<ELEMENT>::SCALE;

  UNROLL_1_FOR (int column = 0; column < Config::V_DIM; column += PANEL) {
    Raw rows[VEC_ELEMENTS];
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) {
      const u32 key = key_in_operand(group * VEC_ELEMENTS + i);
      const u16* const row = block.data + (first_row + key) * block.token_stride;
      const int columns = kept >> key & 1 ? p.dims[2] - column : 0;
      rows[i] = Raw::load(row + column * 2 / Raw::IN_WORD, columns);
    }
    Bytes bytes[VEC_ELEMENTS];
    if constexpr (is_byte(ELEMENT)) {
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
        bytes[i] = NativeFp8<ELEMENT>::of(rows[i].vecs[0]);
    } else {
      Float8 factors = RowSlice<PANEL>::load(scales + column).vecs[0];
      UNROLL_FOR (float& x : factors.items) x = fast_reciprocal(x);
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i) {
        Float8 x = rows[i].to_float().vecs[0];
        UNROLL_FOR (int j = 0; j < VEC_ELEMENTS; ++j) x[j] *= factors[j];
        bytes[i] = {pack_fp8(x[0], x[1], x[2], x[3]), pack_fp8(x[4], x[5], x[6], x[7])};
      }
    }
    Bytes of_column[VEC_ELEMENTS];
    UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 4)
      UNROLL_FOR (int word = 0; word < 2; ++word) {
        const Vec128 keys = transpose<1>(
            {bytes[i][word], bytes[i + 1][word], bytes[i + 2][word], bytes[i + 3][word]});
        UNROLL_FOR (int j = 0; j < 4; ++j) of_column[4 * word + j][i / 4] = keys[j];
      }

    if (column > 0) group_barrier();
    UNROLL_FOR (int j = 0; j < VEC_ELEMENTS; ++j)
      reinterpret_cast<Bytes*>(&vecs[lane][core_matrix_index<SPAN>(j, group / 2)])[group % 2] =
          of_column[j];
    group_barrier();
    Vec128* const to = p.to.v + (i64(span) * Config::V_DIM + column) * (SPAN / VEC_BYTES);
    UNROLL_FOR (int i = 0; i < ROW_LANES * LANE_VECS; i += POOL_THREADS) {
      const u32 at = i + thread_index();
      to[at] = vecs[at / LANE_VECS][at % LANE_VECS];
    }
  }
}

}  // namespace sparge
