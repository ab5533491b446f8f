// The parameters of attention's backward pass.
//
// It has two sides. On the query side a worker owns a block of Q and dO, streams K and V, and sums
// dQ. On the key side it owns a block of K and V, streams Q and dO, and sums dK and dV.
#pragma once
#include "attention/params.h"

namespace sparge {

// [batch, q_heads, pitch], in the order of the Q blocks. A query with no key has an LSE of +inf.
struct QueryStats {
  float* lse;    // In base 2
  float* delta;  // dot(dO, O) - dLSE
  u64* bits;     // One for each query that has a key; null unless the main loops are MASKED
  int pitch;     // nq * blkq
};

struct QueryStatsParams {
  Geometry geometry;
  QueryStats stats;
  Tensor out;
  Tensor d_out;
  Tensor ordered_d_out;  // A copy to write, in the order of the Q blocks; or null
  const float* lse;
  const float* d_lse;  // Or null
  i64 lse_batch_stride;
  i64 lse_head_stride;
  const int* q_order;
  int v_dim;
};

struct ClearParams {
  Vec128* vecs;
  i64 count;
  int groups;
};

struct TransposeLutParams {
  const int* lut;
  const int* valid_block_num;
  u8* transposed_map;  // [map_batch, map_heads, nk, nq], all zeros before
  int nq;
  int nk;
};

// An own block, with `count` of the blocks that it meets from number `first` on.
struct BackwardWork {
  int block;
  int first;
  int count;
  int slot;  // Of its partial sums; -1 if it is the own block's only work
};

// The first slot of a split block has its count of splits, and the others have 0.
struct SplitBlock {
  int block;
  int splits;
};

struct BackwardQueue {
  int* lengths;  // [blocks]: how many blocks each own block meets; -1 if it does not exist
  BackwardWork* work;
  SplitBlock* slots;
  float* partial_sums;     // [slots, rows, dims[0] + dims[1]]
  int* next_work_indices;  // One for each launch of a main loop
  int* work_count;
  int* slot_count;
  int workers;
};

struct BackwardParams {
  Geometry geometry;
  Tensor own[2];
  Tensor streamed[2];
  Tensor gradients[2];       // Those of `own`, in the caller's order. dO has none.
  Tensor mean_gradients[2];  // [batch, kv_heads, nk, dim]: each kept key's share of its mean's
  const int* order;          // The own token at each position; or null
  const int* lut;            // On the key side that of the transposed map. Null keeps every block.
  const int* valid_block_num;
  int map_batch_stride;  // In rows of that LUT; 0 broadcasts
  int map_head_stride;
  BlockMeans block_means;
  QueryStats stats;
  BackwardQueue queue;
  Table tables[8];
  float scale;
  float softcap;
  int dims[2];
  int owns_keys;
  int rows;            // Of an own block. They lie within one block of the map.
  int blocks_in_head;  // Own blocks, with those of the block means
  int blocks;
  int chiplets;
};

struct Sm90BackwardParams {
  TensorMap own[2];
  TensorMap streamed[2];
  BackwardParams common;
};

}  // namespace sparge
