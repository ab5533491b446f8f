// The ranges of tokens that are kept dense.
#pragma once
#include "attention/block_info.h"
#include "select/params.h"

namespace sparge {

// A bit for each of the SPAN tokens from `first` on that lies in a range.
DEVICE u64 dense_bits(const Ranges& ranges, int first) {
  u64 bits = 0;
  UNROLL_1_FOR (int i = 0; i < ranges.count; ++i)
    bits |= bits_between(ranges.starts[i] - first, ranges.stops[i] - first);
  return bits;
}

DEVICE bool is_dense(const Ranges& ranges, int token) { return dense_bits(ranges, token) & 1; }

// Whether one of a block's kept tokens lies in a range.
DEVICE bool holds_dense(const Ranges& ranges, const KeptTokens& kept, int block, int block_rows) {
  if (!ranges.count) return false;
  u64 bits = 0;
  UNROLL_1_FOR (int row = 0; row < block_rows; row += SPAN)
    bits |= dense_bits(ranges, block * block_rows + row) & kept.from(block * block_rows + row);
  return bits;
}

}  // namespace sparge
