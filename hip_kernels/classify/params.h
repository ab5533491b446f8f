// The parameters of the kernels that make a TokenMask. `rows` means batch * heads * Q blocks.
#pragma once
#include "common/params.h"

namespace sparge {

struct ClassifyParams {
  int* blocks;  // These are as in TokenMask.
  int* extents;
  u64* bits;
  float* row_offsets;
  int* lut;            // [rows, spans]: of the blocks that are not empty
  int* counts;         // [rows]
  int* stored_counts;  // [rows]
  MaskTensor attn_mask;
  const int* key_ranges;
  i64 range_stride;
  const u8* known;  // [rows, spans]: an entry, or PARTIAL_BLOCK where the function decides; or null
  Table tables[8];  // Of the function
  int heads;
  int sq;
  int sk;
  int blocks_in_group;
};

}  // namespace sparge
