// The kernels that put like tokens into the same blocks. Config is as for blockmap.hip.
// Compile without FMA contraction, so that the order is the host's wherever the logits are.
#include "select/budget/list.h"
#include "select/budget/split.h"

using namespace sparge;

KERNEL(list_tokens, OrderParams, WAVE) { list_part(p); }
KERNEL(find_features, OrderParams, PRODUCT_THREADS) { describe_tokens<Config>(p); }

// One of these runs for each depth.
KERNEL(split_long_runs, OrderParams, LONG_RUN_THREADS) { split_run<LONG_RUN_THREADS>(p); }
KERNEL(split_short_runs, OrderParams, SHORT_RUN_THREADS) { split_run<SHORT_RUN_THREADS>(p); }
