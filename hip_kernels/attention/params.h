// Every kernel's parameters. sparge/_runtime/params.py reads this file to lay them out, so keep to
// one field a line, of the types that it knows. Strides count 16-bit words. A flag is an int.
#pragma once
#include "arch/platform.h"

namespace sparge {

// [batch, heads, tokens, dim], with the last axis contiguous.
struct Tensor {
  u16* data;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
  i64 start_stride;  // token_stride where the sequences follow each other, and otherwise 0
};

// One number for all heads (or sequences), unless `each` holds one for each.
struct ScalarOrArray {
  const double* each;
  double all;
};

// A contiguous array in which a logits hook looks values up.
struct Table {
  const void* data;
  int sizes[4];
};

struct Sequence {
  int q_start;  // Among packed tokens
  int k_start;
  int sq;
  int first_key;  // The first that is kept
  int end_key;    // After the last that is kept
  int kept_keys;
};

// The shape of the attention matrix and of its blocks. A "row" is one Q block of one head.
struct Geometry {
  ScalarOrArray q_offset;
  const Sequence* sequences;  // Null gives each sq queries and sk keys
  const u64* key_bits;        // [batch, spans]: set for a kept key. Null leaves no holes.
  double window_left;         // Infinite without a bound
  double window_right;        // 0 under a causal mask
  int has_diagonal;           // Whether window_right applies
  int is_causal;
  int is_varlen;
  int keys_are_ordered;  // Then key_bits is [batch, kv_heads, spans], and alone says what is kept.
  int batch;
  int q_heads;
  int kv_heads;
  int sq;
  int sk;
  int blkq;
  int blkk;
  int nq;
  int nk;
};

// Ranges of tokens that do not overlap.
struct Ranges {
  int count;
  int starts[32];
  int stops[32];
};

struct PooledBlocks {
  float* rows;        // [batch, heads, blocks, Config::DIM]
  float* similarity;  // [batch, heads, blocks]
};

struct BlockMapParams {
  Geometry geometry;
  Tensor q;
  Tensor k;
  PooledBlocks pooled_q;
  PooledBlocks pooled_k;
  float* mean_key;       // [batch, kv_heads, Config::DIM]
  u8* block_map;         // [rows, nk]
  int* lut;              // [rows, nk]; holds the scores until they are selected from
  int* valid_block_num;  // [rows]
  ScalarOrArray simthreshd1;    // NaN stands for None, here and in topk
  ScalarOrArray cdfthreshd;
  ScalarOrArray topk;
  ScalarOrArray scale_q;
  ScalarOrArray scale_k;
  Ranges dense[2];  // Of queries and of keys
  float scale;
  float softcap;  // 0 is off, here and in BudgetParams
  int dim;
  int attention_sink;
  int cached_blocks;  // The room in select_blocks' shared memory: whole strides
};

// Q, K and V in 8 bits, laid out as quantize/fragments.h says. Hidden tokens are zeros.
struct Quantized {
  Vec128* q;          // [rows]: a matrix of blkq x DIM
  Vec128* k;          // [batch, kv_heads, spans]: one of SPAN x DIM
  Vec128* v;          // Likewise, of V_DIM x SPAN
  float* q_factors;  // [rows, blkq, 2]: logit = dot * first * k_scale + second
  float* k_scales;   // [batch, kv_heads, spans, SCALES_IN_SPAN]
  float* v_scales;   // [batch, kv_heads, V_DIM]
  int spans;
};

struct QuantizeParams {
  Geometry geometry;
  Tensor sources[3];
  ScalarOrArray scales[3];  // Of FP8 inputs, for each head
  Tensor widened[3];
  Quantized to;
  PooledBlocks pooled[2];  // Of Q and K, if the same pass is to pool them
  float* partial_stats[2];      // [batch, kv_heads, parts, DIM or V_DIM]: K's sums, V's magnitudes
  float* mean_key;           // [batch, kv_heads, DIM]
  int dims[3];
  int splits;
  float scale;
};

// Q or K, while it is being ordered.
struct OrderSide {
  Tensor tokens;
  int* list;        // [batch, length]: the kept dense tokens, the other kept ones, and the rest
  int* counts;      // [batch, 2]: the kept dense tokens, and all kept ones
  int* order;       // [batch, heads, length]: the token at each position
  Vec128* features;  // [batch, heads, length, FEATURE_CHUNKS]
  int* old_order;   // [batch, heads, padded_length]
  u16* places;      // Likewise
  Ranges dense;
  int heads;
  int length;
  int padded_length;
  int block_rows;
  int blocks;
};

struct OrderParams {
  Geometry geometry;
  OrderSide sides[2];
  int dim;
  int depth;  // How often the free blocks have been halved
};

// Q, K or V, and where it goes.
struct Arrangement {
  Tensor source;
  Tensor copy;        // Packed, in whole blocks. Null for a Q that stays where it is.
  Tensor means;       // Of its blocks. They lie right behind the copy, as more tokens.
  const int* order;   // Null leaves the order as it is
  float* log_spread;  // [batch, heads, blocks], or null
  int dim;
};

struct BlockScore;
struct SampledBlock;
struct DensityLevel;

struct BudgetParams {
  Geometry geometry;
  Arrangement sides[3];
  Tensor queries;  // In the order of the blocks
  const u64* source_key_bits;
  u64* ordered_key_bits;  // The geometry's, if its keys are ordered
  Ranges dense[2];
  BlockScore* scores;          // [rows, nk]
  u16* priorities;                 // [rows, pitch]
  DensityLevel* density_grid;                 // [batch, q_heads, DENSITY_LEVELS]; null but for Within, like the next four
  Vec128* mean_vectors;          // [batch, kv_heads, chunks, nk]: V's means, as a sample reads them
  SampledBlock* sampled;       // [batch, q_heads, SAMPLES, nk]
  float* sample_errors;        // [batch, q_heads, SAMPLES, DENSITY_LEVELS]
  float* head_errors;          // [batch, q_heads, DENSITY_LEVELS]
  const u8* given_map;         // [rows, nk], in place of a choice; or null
  u8* block_map;
  int* lut;
  int* valid_block_num;
  u16* log_weights;  // See BlockMeans
  double goal;       // The density, or for Within the error
  float scale;
  float softcap;
  int pitch;
  int blocks_per_split;  // The K blocks that one workgroup sweeps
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
  Tensor out;  // Of packed sequences, or null: the tokens between them are cleared.
  float* lse;
  int v_dim;
};

// The order in which rows are handed out. See schedule.h.
struct Queue {
  int* next_work_index;
  int* order;  // [rows]; null deals the rows out in turn, in memory order
  int workers;
  int sorts_windows;
};

// What a main loop with BLOCK_MEANS needs. In K and V, the nk blocks are followed by their nk means.
struct BlockMeans {
  const u16* log_weights;  // [rows, pitch] float16, in base 2; minus infinity hides a stand-in
  const int* q_order;      // [batch, q_heads, sq]: where each query's results go; or null
  int pitch;               // nk, rounded up to whole tiles
};

// Where there are too few rows to fill the chip, each is cut into parts. See combine.h.
struct Split {
  float* out;  // [rows, parts, queries, v_dim]
  float* lse;  // [rows, parts, queries]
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
  float scale;
  int v_dim;
  Split split;
  BlockMeans block_means;
  Quantized quantized;
  ScalarOrArray pvthreshd;
  Table tables[8];
  float softcap;
};

// A CUtensorMap, which the driver fills.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

struct Sm90AttentionParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  AttentionParams common;
  int q_is_varlen;
  int kv_is_varlen;
};

// For a main loop that works out its own addresses.
struct Operands {
  Tensor q;
  Tensor k;
  Tensor v;
  int dim;
  int chiplets;  // Dies with an L2 cache each, to which the hardware deals workgroups in turn
};

struct StridedAttentionParams {
  Operands operands;
  AttentionParams common;
};

// One row of MLA's schedule: where a partition starts, and one of the sequences that are split.
struct Partition {
  int sequence;
  int tile;
  int slot;  // Of the partial results of the piece that starts here, if `tile` is not 0
  int split_sequence;
  int first_slot;
  int parts;  // 0 in the rows after the last split sequence
};

// A "row" is one head of one query. The cache's strides count bytes.
struct MlaParams {
  Tensor q;
  const u8* cache;
  i64 page_stride;
  i64 token_stride;
  const int* indices;      // [batch, sq, topk]; null takes every key of the sequence
  const int* block_table;  // [batch, table_width]; null makes the indices slots of the cache
  const int* lengths;      // [batch], with a block table
  const int* topk_length;  // [batch], or null
  const float* sinks;      // [heads], or null
  u16* out;                // [batch, sq, heads, 512]
  float* lse;              // [batch, heads, sq]
  float* max_logits;       // Likewise, or null
  Partition* schedule;     // [partitions + 1]; null deals whole sequences out in turn
  int* num_splits;         // [batch + 1]
  Split split;             // [slots, sq * heads]
  int batch;
  int sq;
  int heads;
  int pages;
  int page_size;
  int table_width;
  int topk;  // 0 without indices
  int is_causal;
  int partitions;
  int row_groups;  // The workgroups of a partition
  int chiplets;
  float scale;
};

struct Integers {
  const void* data;  // Or null
  i64 bytes;         // Of one: 4 or 8
};

// An operand of a product, [matrices, rows, depth], or its result. These strides count bytes.
struct Matrices {
  u8* data;
  i64 matrix_stride;
  i64 row_stride;
  i64 depth_stride;
};

struct GemmParams {
  Matrices x;
  Matrices weights;  // A row for each column of the result
  Matrices out;
  Integers bounds;  // seg_indptr or seg_lens
  Integers weight_indices;
  int bounds_are_lengths;
  int clears_gaps;  // Whether the rows outside all segments get zeros
  int segments;
  int weight_count;
  int rows;
  int columns;
  int depth;
  int workers;
  int chiplets;
};

struct Sm90GemmParams {
  TensorMap x;
  TensorMap weights;
  GemmParams common;
};

}  // namespace sparge
