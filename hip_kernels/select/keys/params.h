// The parameters of the kernels that choose single keys. docs/dev/keys.md describes the method.
#pragma once
#include "select/params.h"

namespace sparge {

// How a Q block draws its keys.
struct Draw {
  float factor;  // chance = min(1, factor * priority). Infinite for a dense Q block
  float residual_scale;
};

struct KeyCounts {
  int computed;
  int visible;
};

struct QBlockSummary;
struct Survey;
struct SampledPair;
struct PairSums;
struct LevelErrors;

// `pitch` means nk * SPAN.
struct KeyParams {
  Geometry geometry;
  Tensor q;
  Tensor k;
  Tensor v;
  const int* q_order;  // Null leaves the order as it is.
  int* k_order;        // Gets the identity; or null
  Ranges dense[2];
  u16* probes;               // [q_blocks, PROBES, Config::DIM]
  float* probe_lses;         // [q_blocks, PROBES, lse_splits]
  u8* value_scores;          // [batch, kv_heads, pitch]
  u8* scores;                // [q_blocks, pitch]
  QBlockSummary* summaries;  // [q_blocks]
  float* curves;             // [q_blocks, GRID]: the keys expected at each scale of the grid
  Survey* surveys;           // [segments]; these four: Within only
  SampledPair* pairs;        // [segments, PAIRS]
  PairSums* pair_sums;       // [segments, PAIRS, estimate_splits]
  LevelErrors* pair_errors;  // [segments, PAIRS]
  Draw* draws;               // [q_blocks]
  u64* drawn;                // [q_blocks, nk]: a bit for each key
  float* residual_sums;      // [q_blocks, draw_splits, Config::V_DIM + 4]
  KeyLists key_lists;
  int* used_entries;  // [rounds]: of key_lists
  int* lut;
  int* valid_block_num;
  u8* block_map;      // [q_blocks, nk]; or null
  KeyCounts* counts;  // [q_blocks]
  u64 round;          // Lists that do not fit wait for the next round.
  double goal;        // The density, or for Within the error
  float scale;
  float softcap;    // 0 is off.
  float shrinkage;  // weight = 1 + shrinkage * (1 / chance - 1)
  int dim;
  int v_dim;
  int dense_last_queries;
  int weighs_values;
  int segments;
  int segment_q_blocks;
  int list_entries;  // The capacity of key_lists
  int rounds;
  int piece_spans;  // A list is padded after the keys of each so many spans.
  int lse_splits;   // Into how many parts four kernels split the keys
  int score_splits;
  int estimate_splits;
  int draw_splits;
};

}  // namespace sparge
