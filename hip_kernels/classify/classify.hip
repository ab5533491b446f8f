// Makes a TokenMask. sparge/_classify/plan.py chooses the Config, and launches these in order.
#include "classify/classify.h"

using namespace sparge;

KERNEL(find_row_offsets, ClassifyParams, WAVE) { write_row_offset<Config>(p, group_index()); }

KERNEL(classify_blocks, ClassifyParams, WAVE) { RowPart<Config>(p).classify(); }

KERNEL(list_blocks, ClassifyParams, WAVE) { list_row(p, group_index()); }

KERNEL(store_bits, ClassifyParams, WAVE) { RowPart<Config>(p).store_bits(); }
