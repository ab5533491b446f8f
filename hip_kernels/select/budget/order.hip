// The kernels that put similar tokens into the same blocks. Config is as for blockmap.hip.
// Compile without FMA contraction, so that equal logits give the same order as on the host.
#include "select/budget/bisect.h"
#include "select/budget/initial_order.h"

using namespace sparge;

KERNEL(list_tokens, OrderParams, WAVE) { list_split(p); }
KERNEL(find_features, OrderParams, MMA_THREADS) { describe_tokens<Config>(p); }

// One of these runs for each depth.
KERNEL(bisect_long_runs, OrderParams, LONG_RUN_THREADS) { bisect_run<LONG_RUN_THREADS>(p); }
KERNEL(bisect_short_runs, OrderParams, SHORT_RUN_THREADS) { bisect_run<SHORT_RUN_THREADS>(p); }
