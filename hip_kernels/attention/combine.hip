// Joins the parts of split rows. Config gives ELEMENT, MASKED and BLOCK_MEANS.
#include "attention/combine.h"

using namespace sparge;

KERNEL(combine_splits, AttentionParams, COMBINE_THREADS) { combine_row_parts<Config>(p); }
