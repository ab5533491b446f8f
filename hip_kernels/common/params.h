// The parameters that several operations share.
//
// sparge/_runtime/params.py parses every params.h to lay its structs out, so keep to one field a
// line, of the types that it knows. Strides count 16-bit words. A flag is an int.
#pragma once
#include "arch/platform.h"

namespace sparge {

// [batch, heads, tokens, dim], with the last axis contiguous.
struct Tensor {
  u16* data;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
  i64 start_stride;  // token_stride for a varlen tensor, and otherwise 0
};

// One number for all heads (or sequences), unless `each` holds one for each.
struct ScalarOrArray {
  const double* each;
  double all;
};

// A CUtensorMap, which the driver fills.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

struct Sequence {
  int q_start;  // The first token in a varlen tensor
  int k_start;
  int sq;
  int first_key;  // The first kept key
  int end_key;    // One past the last kept key
  int kept_keys;
  int has_key_bits;  // If not, it keeps all keys from the first to the last.
};

// Below 2**31, x / value = x * multiplier >> shift. See common/divisor.h.
struct Divisor {
  u64 multiplier;
  int shift;
  int value;
};

// In a paged cache, the batch axis of K and V counts pages. See attention/pages.h.
struct Pages {
  const int* table;  // [batch, entries]: the page of every `size` keys; or null
  i64 table_stride;
  Divisor size;
  int count;
};

// A contiguous array that a score_mod or a mask_mod indexes.
struct Table {
  const void* data;
  int sizes[4];
};

// A dense attn_mask. Its strides count elements, and are 0 along an axis that broadcasts.
struct MaskTensor {
  const void* data;
  i64 strides[4];
  i64 row_strides[3];  // Those of its row offsets
};

// Any mask, classed in blocks of MASK_ROWS queries and SPAN keys. See attention/token_mask.h.
struct TokenMask {
  const int* blocks;      // [rows, spans]; null if there is no such mask
  const int* extents;     // [rows, 2]: a row sees no key outside this range.
  const u64* bits;        // [stored, MASK_ROWS]
  const int* key_ranges;  // [batch, sq, 2]; or null
  MaskTensor bias;
  const float* row_offsets;  // The main loop adds bias - row offset.
  u64 stored;
  int batch_stride;  // In rows; 0 broadcasts, here and in the next two
  int head_stride;
  i64 range_stride;  // In queries
};

// The shape of the attention matrix and of its blocks. A launch covers all batch * q_heads * nq Q
// blocks, or a slab of consecutive ones. An array of `[q_blocks]` has an entry for each of those.
struct Geometry {
  u64 first_q_block;
  ScalarOrArray q_offset;
  const Sequence* sequences;  // Null gives each sq queries and sk keys
  const u64* key_bits;        // [batch, spans]: set for a kept key; or null
  Pages pages;
  TokenMask token_mask;
  double window_left;   // Infinite without a bound
  double window_right;  // 0 under a causal mask
  int has_diagonal;     // Whether window_right applies
  int is_causal;
  int is_varlen;
  int keys_are_ordered;  // Then key_bits is [batch, kv_heads, spans], and is the only key mask.
  int batch;
  int q_heads;
  int kv_heads;
  int sq;
  int sk;
  int blkq;
  int blkk;
  int nq;
  int nk;
  int q_blocks;
};

// The single keys that a Q block takes beside its K blocks. Each is visible to all its queries.
struct KeyList {
  int start;         // In the arrays of KeyLists
  int length;        // Negative if the Q block belongs to another launch
  float out_factor;  // out = out_factor * out + residual
};

// A list is ascending. Its last key pads it to a multiple of LIST_TILE, with the lowest finite log
// weight. The same padding keeps the keys of each LIST_TILE entries less than 2 GiB apart on AMD
// GPUs.
struct KeyLists {
  KeyList* lists;  // [q_blocks]
  int* keys;
  u16* log_weights;  // float16, in base 2
  float* residuals;  // [q_blocks, Config::V_DIM]
  int* is_idle;      // Whether all Q blocks belong to other launches
};

constexpr int LIST_TILE = 128;

}  // namespace sparge
