// The ranges of tokens that are kept dense.
#pragma once
#include "common/params.h"

namespace sparge {

// How many of the tokens from `first` up to `end` lie in a range.
DEVICE int count_dense(const Ranges& ranges, int first, int end) {
  int count = 0;
  UNROLL_BY(1) for (int i = 0; i < ranges.count; ++i)
    count += greater(lesser(end, ranges.stops[i]) - greater(first, ranges.starts[i]), 0);
  return count;
}

DEVICE bool is_dense(const Ranges& ranges, int block, int block_rows = 1) {
  return count_dense(ranges, block * block_rows, (block + 1) * block_rows) > 0;
}

}  // namespace sparge
