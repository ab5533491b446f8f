// The parameters of attention, and of the kernels in support.hip that prepare it.
#pragma once
#include "common/params.h"

namespace sparge {

// Q, K and V in 8 bits, in the layout of `core_matrix_index`. Masked tokens are zeros. V is
// transposed, with its keys in the order of `key_in_operand`, unless it stays in 16 bits.
//
// For key lists, q and k are row-major and in the tokens' own order, and each key has a scale.
struct Quantized {
  Vec128* q;         // [q_blocks]: a matrix of blkq x DIM
  Vec128* k;         // [batch, kv_heads, spans]: one of SPAN x DIM
  Vec128* v;         // Likewise, of V_DIM x SPAN
  float* q_factors;  // [q_blocks, blkq, 2]: the factor and the shift of logits.h
  float* k_scales;   // [batch, kv_heads, spans, SCALES_IN_SPAN]
  float* v_scales;   // [batch, kv_heads, V_DIM]
  int spans;
};

struct EncodeLutParams {
  const u8* block_map;
  int* lut;
  int* valid_block_num;
  int nk;
};

struct StoreParams {
  u64* to;
  u64 values[256];
  int count;
};

struct SequenceParams {
  Geometry geometry;
  Sequence* sequences;
  u64* key_bits;
  ScalarOrArray kv_lens;
  ScalarOrArray cu_seqlens[2];
  const u8* key_mask;  // [batch, sk], or null
  i64 mask_stride;
  int total_tokens[2];
  Tensor out;  // A varlen output, whose tokens between sequences are cleared; or null
  float* lse;
  int v_dim;
};

// Separates the sequences with one query from the others. See sequences.h.
struct DecodingParams {
  Geometry geometry;
  Sequence* decoding;
  Sequence* others;
};

// The order in which workers take Q blocks. See scheduler.h.
struct Queue {
  int* next_work_index;
  int* order;   // [q_blocks]; null assigns them round-robin, in memory order
  int* listed;  // [1 + q_blocks]: a count, and the Q blocks that have queries; null for all
  int workers;
  int sorts_windows;
};

// For a main loop with BLOCK_MEANS. KvLayout says where the means lie.
struct BlockMeans {
  const u16* log_weights;  // [q_blocks, pitch] float16, in base 2; -inf masks a block mean
  int pitch;               // nk, rounded up to whole tiles
  Tensor sides[2];         // With PAGED: the means of K and of V
};

// Split-KV, for too few Q blocks to fill the chip: the partial results. See combine.h.
struct Split {
  float* out;  // [q_blocks, count, queries, v_dim]
  float* lse;  // [q_blocks, count, queries]
  int count;
  int queries;
};

struct AttentionParams {
  Geometry geometry;
  Queue queue;
  const int* lut;  // Null keeps every block
  const int* valid_block_num;
  int map_batch_stride;  // In rows of the map; 0 broadcasts
  int map_head_stride;
  Tensor out;
  float* lse;  // [batch, q_heads, tokens], or null
  i64 lse_batch_stride;
  i64 lse_head_stride;
  int lse_token_stride;
  int packed_heads;  // If above 1, the queries of a head are so many of the caller's heads.
  float scale;
  int v_dim;
  Split split;
  const int* q_order;  // [batch, q_heads, sq]: the query at each position; or null
  BlockMeans block_means;
  KeyLists key_lists;
  Quantized quantized;
  ScalarOrArray pvthreshd;
  ScalarOrArray sinks;
  ScalarOrArray scale_k;  // These two are for an FP8 cache.
  ScalarOrArray scale_v;
  Table tables[8];
  float softcap;
};

struct Sm90AttentionParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  AttentionParams common;
  int q_is_varlen;
  int kv_is_varlen;
};

// For a main loop that computes its own addresses, without TMA. That is any with KEY_LISTS
// or PAGED.
struct Operands {
  int zeros[4];  // What AMD GPUs load in place of a masked key of a page
  Tensor q;
  Tensor k;
  Tensor v;
  int dim;
  int chiplets;  // Dies with an L2 cache each. See arch/chiplets.h.
};

struct StridedAttentionParams {
  Operands operands;
  AttentionParams common;
};

}  // namespace sparge
