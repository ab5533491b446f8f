// Joins the parts of split rows. Config gives ELEMENT, MASKED and STAND_INS.
#include "common/combine.h"

using namespace sparge;

KERNEL(COMBINE_THREADS) combine_parts(const AttentionParams p) { combine_row_parts<Config>(p); }
