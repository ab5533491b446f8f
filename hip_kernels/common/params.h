// Every kernel's parameters. sparge/runtime/params.py reads this file to lay them out, so keep to
// one field a line, of the types that it knows. Strides count elements. A flag is an int.
#pragma once
#include "common/platform.h"

namespace sparge {

// 16-bit [batch, heads, tokens, dim], with the last axis contiguous.
struct Tensor {
  u16* data;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
};

// One number for all heads (or sequences), unless `each` holds one for each.
struct Series {
  const double* each;
  double all;
};

// A contiguous array in which a logits hook looks values up.
struct Table {
  const void* data;
  int sizes[4];
};

// The shape of the attention matrix and of its blocks. A "row" is one Q block of one head.
struct Geometry {
  Series q_offset;
  int is_causal;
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
  Series simthreshd1;    // NaN stands for None, here and in topk
  Series cdfthreshd;
  Series topk;
  Ranges dense[2];  // Of queries and of keys
  float scale;
  int dim;
  int attention_sink;
  int cached_blocks;  // The room in select_blocks' shared memory: whole strides
};

// Q or K, while it is being ordered.
struct OrderSide {
  Tensor tokens;
  int* order;       // [batch, heads, length]: the token at each position
  Chunk* features;  // [batch, heads, length, FEATURE_CHUNKS]
  int* old_order;   // [batch, heads, padded_length]
  u16* places;      // Likewise
  Ranges dense;
  int heads;
  int length;
  int padded_length;
  int block_rows;
  int fixed_blocks;  // The first, which hold the dense tokens
  int free_blocks;
};

struct OrderParams {
  OrderSide sides[2];
  int batch;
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
struct SampleScore;
struct Rung;

struct BudgetParams {
  Geometry geometry;
  Arrangement sides[3];
  Tensor queries;  // In the order of the blocks
  Ranges dense[2];
  BlockScore* scores;          // [rows, nk]
  u16* levels;                 // [rows, pitch]
  Rung* rungs;                 // [batch, q_heads, RUNGS]; null but for Within, like the next four
  SampleScore* sample_scores;  // [batch, q_heads, SAMPLES, nk]
  Chunk* sample_values;        // Likewise
  float* sample_errors;        // [batch, q_heads, SAMPLES, RUNGS]
  float* head_errors;          // [batch, q_heads, RUNGS]
  const u8* given_map;         // [rows, nk], in place of a choice; or null
  u8* block_map;
  int* lut;
  int* valid_block_num;
  u16* log_weights;  // See StandIns
  double goal;       // The density, or for Within the error
  float scale;
  int pitch;
  int scored_blocks;  // The K blocks that one workgroup sweeps
  int sampled_blocks;
};

struct EncodeLutParams {
  const u8* block_map;
  int* lut;
  int* valid_block_num;
  int nk;
};

struct StoreParams {
  double* to;
  double values[256];
  int count;
};

// The order in which rows are handed out. See schedule.h.
struct Queue {
  int* next_ticket;
  int* order;  // [rows]; null deals the rows out in turn, in memory order
  int workers;
  int sorts_windows;
};

// What a main loop with STAND_INS needs. In K and V, the nk blocks are followed by their nk means.
struct StandIns {
  const u16* log_weights;  // [rows, pitch] float16, in base 2; minus infinity hides a stand-in
  const int* q_order;      // [batch, q_heads, sq]: where each query's results go; or null
  int pitch;               // nk, rounded up to whole tiles
};

struct AttentionParams {
  Geometry geometry;
  Queue queue;
  const int* lut;  // Null keeps every block
  const int* valid_block_num;
  int map_batch_stride;  // In rows of the map; 0 broadcasts
  int map_head_stride;
  Tensor out;
  float* lse;  // [batch, q_heads, sq], or null
  float scale;
  int v_dim;
  StandIns stand_ins;
};

// A CUtensorMap, which the driver fills.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

struct HopperAttentionParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  AttentionParams common;
};

struct CdnaOperands {
  Tensor q;
  Tensor k;
  Tensor v;
  int dim;
  int chiplets;  // Dies with an L2 cache each, to which the hardware deals workgroups in turn
};

struct CdnaAttentionParams {
  CdnaOperands operands;
  AttentionParams common;
};

}  // namespace sparge
