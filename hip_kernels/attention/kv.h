// Where the keys and values of a head lie in memory.
#pragma once
#include "attention/pages.h"
#include "attention/params.h"

namespace sparge {

// In each run of 32 keys of an 8-bit K, key j has scale j / 2 % 4. So a thread's keys need few.
constexpr int SCALED_RUN = 32, SCALES_IN_RUN = 4;
DEVICE constexpr u32 scale_in_run(u32 key) { return key / 2 % SCALES_IN_RUN; }
constexpr int SCALES_IN_SPAN = SPAN / SCALED_RUN * SCALES_IN_RUN;

// Whether K or V, with this ELEMENT, is read from `Quantized` span by span.
template <class Config, Element ELEMENT>
constexpr bool IN_QUANTIZED_SPANS = BYTES_IN<ELEMENT> == 1 && !Config::KEY_LISTS;

// Whether Q and K are gathered from `Quantized`. A row of them then counts as 16-bit columns.
template <class Config>
constexpr bool IN_QUANTIZED_ROWS = BYTES_IN<Config::QK_ELEMENT> == 1 && Config::KEY_LISTS;

template <class Config>
constexpr int QK_COLUMNS = Config::QK_DIM * BYTES_IN<Config::QK_ELEMENT> / 2;

// Whether each row of a tile has an address of its own.
template <class Config>
constexpr bool GATHERS = Config::KEY_LISTS || Config::PAGED;

// Whether K and V are FP8 in memory, and widened to 16 bits on their way to shared memory.
template <class Config>
constexpr bool WIDENS = BYTES_IN<Config::CACHE_ELEMENT> == 1;

// Where a gathered key lies. For one that reads as zeros, the number or the `token` is -1.
template <class Config>
using KeyPlace = conditional_t<Config::PAGED, PagedKey, int>;

// The rows of one head of a paged K or V. The mean of block b has the `token` -2 - b.
template <class Config>
struct PagedRows {
  const Geometry& g;
  const Tensor &x, &means;
  int batch, kv_head, columns;

  // Null for zeros.
  DEVICE const u16* address(PagedKey key) const {
    if (Config::BLOCK_MEANS && key.token < -1)
      return token_address(means, batch, kv_head, -2 - key.token);
    return key.token < 0 ? nullptr : page_address(g, x, kv_head, key);
  }
};

// The rows of one head of Q or K. Their stride and their length count 16-bit columns.
struct HeadRows {
  const u16* first;
  u32 stride;
  int columns;
};

template <class Config>
using RowsOf = conditional_t<Config::PAGED, PagedRows<Config>, HeadRows>;

// The index in `Quantized` of the first query of a Q block's head.
DEVICE i64 first_quantized_query(const Geometry& g, const QBlock& q_block) {
  return i64(q_block.batch * g.q_heads + q_block.head) * g.nq * g.blkq;
}

template <class Config>
DEVICE HeadRows query_rows(const StridedAttentionParams& params, const QBlock& q_block,
                           const Sequence& sequence) {
  constexpr int COLUMNS = QK_COLUMNS<Config>;
  const Tensor& q = params.operands.q;
  if constexpr (is_byte(Config::QK_ELEMENT))
    return {reinterpret_cast<const u16*>(params.common.quantized.q) +
                first_quantized_query(params.common.geometry, q_block) * COLUMNS,
            COLUMNS, COLUMNS};
  else
    return {token_address(q, q_block.batch, q_block.head, 0, sequence.q_start), u32(q.token_stride),
            params.operands.dim};
}

// Key j of a KV head is token j of a strided tensor, token k_start + j of a varlen one, or in a
// page. In 8 bits it lies in span j / SPAN of the head. The mean of K block b is key `first_mean +
// b`.
struct KvLayout {
  int batch, kv_head;

  DEVICE static int first_mean(const Geometry& g) { return g.nk * g.blkk; }

  // Keys from this one on must not be read.
  template <class Config>
  DEVICE static int end_key(const Geometry& g, const Sequence& sequence) {
    return Config::BLOCK_MEANS ? first_mean(g) + g.nk : Config::MASKED ? sequence.end_key : g.sk;
  }

  // Key 0 in a 16-bit K or V: as an address, and as the coordinates of a tensor map.
  DEVICE const u16* address(const Tensor& x, const Sequence& sequence) const {
    return token_address(x, batch, kv_head, 0, sequence.k_start);
  }
  DEVICE int tma_batch(bool is_varlen) const { return is_varlen ? 0 : batch; }
  DEVICE int tma_token(const Geometry& g, bool is_varlen) const {
    return is_varlen ? sequence_of(g, batch).k_start : 0;
  }

  // `key` is one of `key_in_column`.
  template <class Config>
  DEVICE KeyPlace<Config> find(const Geometry& g, int key) const {
    if constexpr (Config::PAGED) {
      const PagedKey place = PagedKey::find(g, batch, max(key, 0));
      const bool is_mean = Config::BLOCK_MEANS && key >= first_mean(g);
      return {place.page, is_mean ? first_mean(g) - key - 2 : key < 0 ? -1 : place.token};
    } else return key;
  }

  // In 8 bits these are rows only if they are IN_QUANTIZED_ROWS.
  template <class Config>
  DEVICE RowsOf<Config> keys(const StridedAttentionParams& params, const Sequence& sequence) const {
    const Operands& x = params.operands;
    if constexpr (Config::PAGED)
      return {
          params.common.geometry, x.k, params.common.block_means.sides[0], batch, kv_head, x.dim};
    else if constexpr (is_byte(Config::QK_ELEMENT))
      return quantized_rows<Config::QK_DIM>(params.common, params.common.quantized.k);
    else return {address(x.k, sequence), u32(x.k.token_stride), x.dim};
  }

  template <class Config>
  DEVICE RowsOf<Config> values(const StridedAttentionParams& params,
                               const Sequence& sequence) const {
    const Tensor& v = params.operands.v;
    const AttentionParams& p = params.common;
    if constexpr (Config::PAGED)
      return {p.geometry, v, p.block_means.sides[1], batch, kv_head, p.v_dim};
    else if constexpr (is_byte(Config::V_ELEMENT))
      return quantized_rows<Config::V_DIM>(p, p.quantized.v);
    else return {address(v, sequence), u32(v.token_stride), p.v_dim};
  }

  template <int DIM>
  DEVICE HeadRows quantized_rows(const AttentionParams& p, const Vec128* all) const {
    return {reinterpret_cast<const u16*>(all) + span_index(p, 0) * (SPAN * DIM / 2), DIM / 2,
            DIM / 2};
  }

  // The scales of a key's span, which its keys share.
  DEVICE const float* shared_key_scales(const AttentionParams& p, u32 key) const {
    return p.quantized.k_scales + span_index(p, key) * SCALES_IN_SPAN;
  }

  // With IN_QUANTIZED_ROWS. Key -1 reads as zeros, so any scale serves.
  DEVICE const float* key_scale(const AttentionParams& p, int key) const {
    return p.quantized.k_scales + span_index(p, 0) * SPAN + u32(max(key, 0));
  }

  // The index of a key's span in `Quantized`. A key past the end gets the head's last span.
  DEVICE i64 span_index(const AttentionParams& p, u32 key) const {
    const u32 span = min<u32>(key / SPAN, p.quantized.spans - 1);
    return i64(batch * p.geometry.kv_heads + kv_head) * p.quantized.spans + span;
  }
};

}  // namespace sparge
