// A KvPipeline brings tiles of K and V through shared memory. It owns their layout and barriers.
//
// The main loop holds the current tile and LOOKAHEAD more, each as a KvTile from `describe`.
//   KvPipeline(...)                           starts on the first LOOKAHEAD tiles
//   for_each_key_operand(tiles, multiply)     calls multiply(step, operand) for the current tile,
//   for_each_value_operand(tiles, multiply)   where step = depth * groups + group
//   Mma, V_OPERAND                            the WarpMma that takes those, and V's element in it
//   Columns                                   the output's Layout, for first_column, column_of,
//                                             register_of and CONTIGUOUS
//   key_scales()                              with IN_QUANTIZED_ROWS, after the key operands
//   weigh(scores, tile, scale)                likewise: adds a WEIGHTED_TILE's log weights
//   spare<T, N>()                             more shared memory
// MAIN_LOOP_KERNEL(name, Params) opens the kernel, whose parameters are `p`.
#pragma once
#ifdef __AMDGCN__
#include "attention/warp/amd/pipeline.h"
#else
#include "attention/warp/nvidia/pipeline.h"
#endif
