// The kernels that put like tokens into the same blocks. Config is as for blockmap.hip.
// Compile without FMA contraction, so that the order is the host's wherever the logits are.
#include "common/budget/list.h"
#include "common/budget/split.h"

using namespace sparge;

KERNEL(WAVE) list_tokens(const OrderParams p) { list_part(p); }
KERNEL(PRODUCT_THREADS) find_features(const OrderParams p) { describe_tokens<Config>(p); }

// One of these runs for each depth.
KERNEL(1024) split_long_runs(const OrderParams p) { split_run<1024>(p); }
KERNEL(256) split_short_runs(const OrderParams p) { split_run<256>(p); }
