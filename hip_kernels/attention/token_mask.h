// Reads a TokenMask. Mirrors host_ref/token_mask.py.
//
// A row is the MASK_ROWS queries that share entries, and a word has a bit for each key of a span.
#pragma once
#include "common/params.h"

namespace sparge {

constexpr int MASK_ROWS = 128;

// A block's entry. A PARTIAL_BLOCK is hidden in part by the key ranges alone. An entry from
// FIRST_STORED on is partial too, and has the words `bits[entry - FIRST_STORED]`.
enum MaskEntry { EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, FIRST_STORED };
enum MaskDtype { NO_MASK_TENSOR, MASK_BOOL, MASK_F16, MASK_BF16, MASK_F32 };
constexpr float HIDING_BIAS = -9984;  // An additive value of at most this hides a key.

DEVICE u64 bits_below(int end) { return end >= SPAN ? ~u64(0) : (u64(1) << max(end, 0)) - 1; }
DEVICE u64 bits_between(int first, int end) { return bits_below(end) & ~bits_below(first); }

// The keys from `first_key` on that lie in the range at this address.
DEVICE u64 range_word(const int* range, int first_key) {
  return bits_between(load_constant(range) - first_key, load_constant(range + 1) - first_key);
}

// One query's row of a dense attn_mask, from one key on.
template <int DTYPE>
struct TensorRow {
  using Item = conditional_t<DTYPE == MASK_BOOL, u8, conditional_t<DTYPE == MASK_F32, float, u16>>;
  const Item* items;
  int length;  // Past it, every key reads as `filler`, which serves a row that broadcasts.
  Item filler;
  float offset = 0;

  DEVICE TensorRow(const MaskTensor& x, const float* row_offsets, int batch, int head, int query,
                   int sk)
      : items(static_cast<const Item*>(x.data) + batch * x.strides[0] + head * x.strides[1] +
              query * x.strides[2]),
        length(x.strides[3] ? sk : 0), filler(items[max(length - 1, 0)]) {
    const i64 row = batch * x.row_strides[0] + head * x.row_strides[1] + query * x.row_strides[2];
    if (DTYPE != MASK_BOOL && row_offsets) offset = row_offsets[row];
  }

  DEVICE TensorRow from(u32 key) const {
    TensorRow rest = *this;
    rest.items += key, rest.length -= key;
    return rest;
  }

  DEVICE float value(int i) const {
    const Item x = i < length ? load_constant(items + i) : filler;
    if constexpr (DTYPE == MASK_F16) return half_to_float(x);
    else if constexpr (DTYPE == MASK_BF16) return bits_to_float(u32(x) << 16);
    else return x;
  }

  // Less the row's offset, which a softmax ignores. Minus infinity for a hidden key.
  DEVICE float bias(int i) const {
    const float x = value(i);
    if constexpr (DTYPE == MASK_BOOL) return x != 0 ? 0 : minus_infinity();
    else return x <= HIDING_BIAS ? minus_infinity() : x - offset;
  }
};

DEVICE int mask_row(const Geometry& g, int batch, int head, int query) {
  const TokenMask& mask = g.token_mask;
  return batch * mask.batch_stride + head * mask.head_stride +
         u32(min(query, g.sq - 1)) / MASK_ROWS;
}

// A bit for each key, from this one to the end of its span, that the query sees in a block with
// this entry. With a bias, the stored bits are set only for the keys whose bias is 0.
DEVICE u64 visible_word(const Geometry& g, int entry, int batch, u32 query, u32 key) {
  const TokenMask& mask = g.token_mask;
  if (entry < PARTIAL_BLOCK) return entry == FULL_BLOCK ? ~u64(0) : 0;
  u64 word = ~u64(0);
  if (entry >= FIRST_STORED) {
    const u64 block = min<u32>(entry - FIRST_STORED, mask.stored - 1);
    word = load_constant(mask.bits + block * MASK_ROWS + query % MASK_ROWS) >> key % SPAN;
  }
  if (!mask.key_ranges) return word;
  const i64 range = batch * mask.range_stride + min<u32>(query, g.sq - 1);
  return word & range_word(mask.key_ranges + 2 * range, key);
}

}  // namespace sparge
