// The parameters of the indexer: logit = scale of the key * sum_h weight_h * relu(q_h . k).
#pragma once
#include "common/params.h"

namespace sparge {

// A "row" is one query. Strides count bytes, except `logits_stride`, which counts floats.
struct IndexerParams {
  const u8* q;  // [batch, sq, heads, dim]
  i64 q_strides[3];
  const u8* keys;  // [tokens, dim], or pages: each has its keys, and then a float scale for each.
  i64 key_stride;  // Of tokens, or of pages
  const float* scales;     // [tokens], without pages
  const float* weights;    // [rows, heads]
  const int* starts;       // [rows]: the first key of each; null with pages
  const int* ends;         // [rows], or [batch] for the last query of each sequence
  const int* block_table;  // [batch, table_width]
  float* logits;           // [rows, width], from the first row of this launch on
  int* indices;            // [rows, topk]
  u64 first_group;         // A launch takes `groups` groups of Config::QUERIES rows from here.
  i64 logits_stride;
  Divisor page_size;
  int groups;
  int splits;  // Of each group's keys
  int batch;
  int sq;
  int heads;
  int dim;
  int tokens;  // With pages: what a row of the table reaches
  int pages;
  int table_width;
  int width;
  int topk;
  int has_end_for_each;
  int starts_at_first_key;  // Whether column 0 of the logits is the row's first key, or key 0
  int cleans;               // Whether the columns of hidden keys get minus infinity
};

}  // namespace sparge
