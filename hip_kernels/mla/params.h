// The parameters of MLA.
#pragma once
#include "attention/params.h"

namespace sparge {

// One row of MLA's schedule: where a partition starts, and one of the sequences that are split.
struct Partition {
  int sequence;
  int tile;
  int slot;  // For the partial results of the split that starts here, if `tile` is not 0
  int split_sequence;
  int first_slot;
  int splits;  // Of that sequence; 0 in the rows after the last split sequence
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
  Partition* schedule;     // [partitions + 1]; null assigns whole sequences round-robin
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

}  // namespace sparge
