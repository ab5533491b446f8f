// The kernels that take the place of `choose_for_density` for Within. Config is as for keys.hip.
#include "select/keys/levels.h"

using namespace sparge;

KERNEL(survey_segments, KeyParams, SEGMENT_THREADS, 1) { survey_segment<Config>(p); }
KERNEL(estimate_errors, KeyParams, MMA_THREADS, 2) { compute_pairs<Config>(p); }
KERNEL(sum_pair_errors, KeyParams, ERROR_THREADS) { write_pair_errors(p); }
KERNEL(choose_for_error, KeyParams, SEGMENT_THREADS, 1) { meet_error<Config>(p); }
