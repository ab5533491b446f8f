// A StreamPipeline brings the streamed operands through shared memory, in the forms and with the
// tiles of the forward pass's KvPipeline: by rows as it has K, and transposed as it has V.
//
// The main loop holds the current BackwardTile and LOOKAHEAD more. For each tile it calls the
// products that it needs, in this order, where `multiply` is as for a KvPipeline:
//   StreamPipeline(p, tiles)                     starts on the first LOOKAHEAD tiles
//   for_each_row_operand<0>(tiles, multiply)     for S, and with <1> for dP
//   for_each_column_operand<1>(tiles, multiply)  for dV, and with <0> for dQ or dK
//   Columns                                      the Layout of the gradients
//   spare<T, N>()                                more shared memory
#pragma once
#ifdef __AMDGCN__
#include "backward/warp/amd.h"
#else
#include "backward/warp/nvidia.h"
#endif
