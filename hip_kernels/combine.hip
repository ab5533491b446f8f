// Joins the parts of split rows. Config gives ELEMENT, MASKED and STAND_INS.
#include "common/combine.h"

using namespace sparge;

KERNEL(combine_parts, AttentionParams, COMBINE_THREADS) { combine_row_parts<Config>(p); }
