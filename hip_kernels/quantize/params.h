// The parameters of the kernels that change the precision of Q, K and V.
#pragma once
#include "attention/params.h"
#include "select/params.h"

namespace sparge {

struct QuantizeParams {
  Geometry geometry;
  Tensor sources[3];
  ScalarOrArray scales[3];  // Of FP8 inputs, for each head
  Quantized to;
  PooledBlocks pooled[2];  // Of Q and K, if the same pass is to pool them
  // [batch, kv_heads, splits, DIM or V_DIM]: the squares of Q's directions, K's sums, V's absmax
  float* partial_stats[3];
  float* partial_squares;  // Likewise, of K
  float* mean_key;         // [batch, kv_heads, DIM]
  float* balance;          // Likewise: Q is multiplied by it, and K divided.
  int dims[3];
  int splits;
  float scale;
};

struct CopyParams {
  Geometry geometry;
  Tensor sources[3];
  ScalarOrArray scales[3];
  Tensor copies[3];
  int dims[3];
};

}  // namespace sparge
