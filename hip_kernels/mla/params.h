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

// A paged cache, and the lists of its tokens that the queries attend to. Its strides count bytes.
struct LatentCache {
  const u8* data;
  i64 page_stride;
  i64 token_stride;
  const int* indices;      // [batch, sq, topk]
  const int* topk_length;  // [batch], or null
  Divisor page_size;
  int pages;
  int topk;  // 0 without indices
};

// A "row" is one head of one query.
struct MlaParams {
  Tensor q;
  Tensor out;
  // Without indices, the first gives every key of a sequence, and the second gives none.
  LatentCache caches[2];
  const int* block_table;  // [batch, table_width], for the first cache; null makes indices slots
  const int* lengths;      // [batch], with a block table
  const float* sinks;      // [heads], or null
  const float* descale_q;  // One factor of q, or null
  const float* descale_k;  // Likewise, of both caches
  float* lse;              // [batch, heads, sq]
  float* max_logits;       // Likewise, or null
  Partition* schedule;     // [partitions + 1]; null assigns whole sequences round-robin
  int* num_splits;         // [batch + 1]
  Split split;             // [slots, sq * heads]
  int batch;
  int sq;
  int heads;
  int table_width;
  int is_causal;
  int partitions;
  int row_groups;  // The workgroups of a partition
  int chiplets;
  float scale;
};

}  // namespace sparge
