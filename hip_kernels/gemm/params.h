// The parameters of the segment GEMM.
#pragma once
#include "common/params.h"

namespace sparge {

struct Integers {
  const void* data;  // Or null
  i64 bytes;         // Per integer: 4 or 8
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
  Matrices x_scales;       // Floats, with Config::BLOCK_SCALES: one for each row and step
  Matrices weight_scales;  // One for each SCALE_BLOCK rows and step
  Integers bounds;         // seg_indptr or seg_lens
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
