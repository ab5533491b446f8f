// The parameters of the selectors' kernels.
#pragma once
#include "common/params.h"

namespace sparge {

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
  float* mean_key;            // [batch, kv_heads, Config::DIM]
  u8* block_map;              // [q_blocks, nk]
  int* lut;                   // [q_blocks, nk]; holds the scores before the selection
  int* valid_block_num;       // [q_blocks]
  ScalarOrArray simthreshd1;  // NaN stands for None, here and in topk
  ScalarOrArray cdfthreshd;
  ScalarOrArray topk;
  ScalarOrArray scale_q;
  ScalarOrArray scale_k;
  Ranges dense[2];  // Of queries and of keys
  float scale;
  float softcap;  // 0 is off, here and in BudgetParams
  int dim;
  int attention_sink;
  int as_spargeattn;
  int needs_similarity;  // Unless all thresholds are known to be negative
};

// Q or K, while it is being ordered. `list` and `counts` are null if the initial order is as given.
struct OrderSide {
  Tensor tokens;
  int* list;          // [batch, length]: the kept dense tokens, the other kept ones, and the rest
  int* counts;        // [batch]: the kept dense tokens
  int* order;         // [batch, heads, length]: the token at each position
  Vec128* features;   // [batch, heads, length, FEATURE_VECS], in the order of `list`
  Vec128* centroids;  // [batch, heads, labels, FEATURE_VECS]
  u16* sorted;        // [batch, heads, runs, ASSIGNED]: each run's tokens, sorted by their labels
  u16* starts;        // [batch, heads, runs, labels]: a run's tokens with a lower label
  int* total_starts;  // [batch, heads, 2, labels]: the sum over the runs, for even and odd stages
  Ranges dense;
  int heads;
  int length;
  int block_rows;
  int labels;  // More than the highest label of any stage
};

struct OrderParams {
  Geometry geometry;
  OrderSide sides[2];
  int dim;
  int stage;  // It counts down. See stages.h.
  int last_stage;
  int rounds;            // Of 2-means
  int described_tokens;  // By one workgroup of find_features
};

// Q, K or V, and its reordered copy.
struct Arrangement {
  Tensor source;
  Tensor copy;           // Contiguous, in whole blocks. Null for a Q that is not reordered.
  Tensor means;          // The block means. They follow the copy, as more tokens.
  const int* order;      // Null leaves the order as it is
  float* log_deviation;  // [batch, heads, blocks]: log2 of the RMS distance from the mean; or null
  int dim;
};

struct BlockScore;
struct SampledBlock;
struct DensityLevel;
struct LargestRow;
struct WeightedIndex;

struct BudgetParams {
  Geometry geometry;
  Arrangement sides[3];
  Tensor queries;  // In the order of the blocks
  const u64* source_key_bits;
  u64* ordered_key_bits;  // The geometry's, if its keys are ordered
  Ranges dense[2];
  BlockScore* scores;          // [q_blocks, nk]
  u16* priorities;             // [q_blocks, pitch]
  int* last_blocks;            // [q_blocks]: the visible K blocks, if it holds last queries; else 0
  LargestRow* largest_values;  // [batch, kv_heads, nk]. From here to head_errors: Within only
  float* log_excess;           // [batch, kv_heads, nk]
  WeightedIndex* pilot_keys;   // [batch, kv_heads, 2, PILOT_KEYS]
  float* exposures;            // [batch, q_heads, sq]
  WeightedIndex* drawn_columns;  // [batch, kv_heads, GROUPS], in vectors of 8
  WeightedIndex* drawn_queries;  // [batch, q_heads, SAMPLES]
  DensityLevel* density_grid;    // [batch, q_heads, DENSITY_LEVELS]
  Vec128* mean_vectors;          // [batch, kv_heads, v_dim / 8, nk]: V's block means, transposed
  SampledBlock* sampled;         // [batch, q_heads, SAMPLES, nk]
  float* sample_errors;          // [batch, q_heads, SAMPLES, DENSITY_LEVELS]
  float* head_errors;            // [batch, q_heads, DENSITY_LEVELS]
  const u8* given_map;           // [q_blocks, nk], in place of a choice; or null
  u8* block_map;
  int* lut;
  int* valid_block_num;
  u16* log_weights;  // See BlockMeans
  double goal;       // The density, or for Within the error
  float scale;
  float softcap;
  int dense_last_queries;
  int pitch;
  int blocks_per_split;  // The K blocks of one workgroup of score_keys
};

}  // namespace sparge
